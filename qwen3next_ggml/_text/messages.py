"""Messages as clients send them, to the one shape that chat templates are written for.

In that shape `content` and `reasoning_content` are strings, no field is None, and a tool call is
{"type": "function", "function": {"name": ..., "arguments": {...}}}. Other fields pass through.
"""

import dataclasses
import enum
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

_ROLES = {"developer": "system", "function": "tool"}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
_MEDIA = {
    name: kind
    for kind, names in {
        "images": ("image", "images", "image_url", "input_image"),
        "recordings": ("audio", "audio_url", "input_audio"),
        "videos": ("video", "video_url", "input_video"),
        "files": ("file", "input_file", "document"),
    }.items()
    for name in names
}


def is_message(value: object) -> bool:
    """A dict, or an SDK's object."""
    return isinstance(value, Mapping) or hasattr(value, "role") or hasattr(value, "model_dump")


def check_messages(messages: object) -> Sequence[Message]:
    """Raises unless this is a conversation, as opposed to a text or token ids."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError('messages must be a list such as [{"role": "user", "content": "Hi"}]')
    if not messages:
        raise ValueError("messages is empty")
    for index, message in enumerate(messages):
        if not is_message(message):
            raise TypeError(f"message {index} must be a dict, not {type(message).__name__}")
    return messages


def normalise(messages: object) -> list[Message]:
    """A copy in the templates' shape, message for message."""
    normal: list[Message] = []
    for index, message in enumerate(check_messages(messages)):
        try:
            normal.append(_message(plain(_fields(message))))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"message {index} {error}") from None
    return normal


def plain(value: Any) -> Any:
    """`value` with an SDK's objects and other containers as dicts and lists."""
    try:
        return _plain(value)
    except RecursionError:
        raise ValueError("is nested too deeply, or holds itself") from None


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes) or callable(value):
        return value
    record = isinstance(value, Mapping) or hasattr(value, "model_dump")
    if isinstance(value, Iterable) and not record:
        return [_plain(item) for item in value]
    if record or dataclasses.is_dataclass(value) or hasattr(value, "__dict__"):
        return {key: _plain(item) for key, item in _fields(value).items()}
    return value


def _fields(record: Any) -> Mapping[str, Any]:
    if isinstance(record, Mapping):
        return record
    if hasattr(record, "model_dump"):  # pydantic, which most SDKs are built on
        return dict(record.model_dump())
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return dict(record._asdict() if hasattr(record, "_asdict") else vars(record))


def _message(given: dict[str, Any]) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise ValueError("has no role")
    role = message["role"] = _ROLES.get(message["role"], message["role"])
    if "content" not in given and role not in ("assistant", "tool"):
        raise ValueError("has no content")
    _refuse_media(name for name, value in message.items() if value)

    text, thought = _content(message.get("content", ""), role)
    message["content"] = text or _string("refusal", message.pop("refusal", ""))
    thoughts = [_string(name, message.pop(name)) for name in _REASONING_FIELDS if name in message]
    if thoughts or thought:
        message["reasoning_content"] = next(filter(None, thoughts), thought)

    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise TypeError(f"needs a list as its tool_calls, not {type(calls).__name__}")
    if single := message.pop("function_call", None):  # as OpenAI first spelled it
        calls = calls or [single]
    if calls and role != "assistant":
        raise ValueError(f"has tool calls, so its role must be 'assistant', not {role!r}")
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _content(content: Any, role: str) -> tuple[str, str]:
    """The text and the reasoning. Parts are joined as they are, as Qwen3.5's template does it."""
    if isinstance(content, str):
        return content, ""
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and parts and not any(map(_is_part, parts)):
        return _json("content", content), ""  # what the function returned
    text, reasoning = [], []
    for part in parts:
        if isinstance(part, str):
            text.append(part)
            continue
        if not isinstance(part, dict):
            raise TypeError(f"needs text or a list of parts as content, not {type(part).__name__}")
        kind = str(part.get("type") or ("text" if "text" in part else next(iter(part), "")))
        _refuse_media([kind])
        if kind in _TEXT_PARTS:
            text.append(_part_text(part, kind))
        elif kind in _REASONING_PARTS and role == "assistant":
            reasoning.append(_part_text(part, kind))
        else:
            raise ValueError(f"has a part of the type {kind!r}, which is not supported")
    return "".join(text), "".join(reasoning)


def _is_part(value: Any) -> bool:
    """Tells a part from a tool's data, such as {"type": "file", "name": "a.txt"}."""
    if not isinstance(value, dict) or not isinstance(kind := value.get("type"), str):
        return False
    payloads = {kind, "text", "data", "source", "url", "image_url", "file_id", "file_data"}
    return (kind in _TEXT_PARTS or kind in _MEDIA) and not payloads.isdisjoint(value)


def _part_text(part: dict[str, Any], kind: str) -> str:
    field = "text" if "text" in part else kind
    if field not in part:
        raise ValueError(f"has a part of the type {kind!r} without text")
    return "" if part[field] is None else _string("part's text", part[field])


def _refuse_media(names: Iterable[str]) -> None:
    for name in names:
        if name in _MEDIA:
            raise ValueError(f"has {name!r}, but {_MEDIA[name]} are not supported, only text")


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not function or not isinstance(name, str):
        raise ValueError("has a tool call without a function's name")
    given = function.get("arguments", function.get("args"))
    normal = {"type": "function", "function": {"name": name, "arguments": _arguments(name, given)}}
    return {"id": call["id"], **normal} if call.get("id") is not None else normal


def _arguments(name: str, arguments: Any) -> dict[str, Any]:
    what = f"has a call to {name!r} whose arguments"
    try:
        while isinstance(arguments, str):  # some clients encode them twice
            arguments = json.loads(arguments.strip() or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} are not JSON: {error}") from None
    if arguments is None or arguments == []:  # PHP and Lua write an empty object as []
        return {}
    if not isinstance(arguments, dict):
        raise ValueError(f"{what} must be a JSON object, not {type(arguments).__name__}")
    return dict(json.loads(_json("arguments", arguments)))


def _json(name: str, value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise TypeError(f"has {name} that JSON cannot hold: {error}") from None


def _string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"needs a string as its {name}, not {type(value).__name__}")
    return value
