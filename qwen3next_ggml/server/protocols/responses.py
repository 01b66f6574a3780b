"""OpenAI's Responses API, without stored state."""

import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from ..._engine.events import ContentText, Event, ReasoningText, TokenLogprobs, ToolCall
from ..._engine.reply import Reply, Timings
from ..errors import ApiError, unsupported
from . import base
from .base import Answer, Count, Fields, Json, Sampling, Served, Task, new_id
from .openai import error_body, token_logprobs
from .tools import Tool, Toolbox, ToolChoice, qualified

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_STATELESS = "this server stores nothing, so send the whole conversation as input"


class _Part(Fields):
    type: str = "text"
    text: str = ""
    refusal: str = ""


class _Item(Fields):
    """An input item of any type."""

    type: str = "message"
    role: str = ""
    content: str | list[_Part] = []
    summary: list[_Part] = []
    encrypted_content: str = ""
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: Any = "{}"
    input: str = ""
    output: str | list[_Part] | Json = ""
    tools: list[Tool] = []


class _Reasoning(Fields):
    effort: str | None = None


class _Text(Fields):
    format: Json = {"type": "text"}


class _Request(Sampling):
    refused: ClassVar[Mapping[str, Sequence[object]]] = {
        **Sampling.refused,
        "background": [False],
        "prompt": [],
    }

    input: str | list[_Item]
    instructions: str | None = None
    tools: list[Tool] = []
    tool_choice: str | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: Count | None = None
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()
    include: list[str] = []
    top_logprobs: Count = 0


def translate(body: Json, served: Served) -> tuple[Task, Answer]:
    request = _Request.of(body)
    for name in ("previous_response_id", "conversation"):
        if body.get(name):
            raise unsupported(name, _STATELESS)
    items = request.input
    if isinstance(items, str):
        items = [_Item(role="user", content=items)]
    messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
    for item in items:
        _append(messages, item)
    toolbox = Toolbox([*request.tools, *(tool for item in items for tool in item.tools)])
    form = request.text.format
    if form.get("type") == "json_schema":
        form = {"type": "json_schema", "json_schema": {k: form[k] for k in form if k != "type"}}
    wants_logprobs = request.top_logprobs or "message.output_text.logprobs" in request.include
    options = request.sampling() | toolbox.options(request.tool_choice, request.parallel_tool_calls)
    options |= {
        "max_tokens": request.max_output_tokens,
        "response_format": None if form == {"type": "text"} else form,
        "template_args": request.chat_template_kwargs,
        "logprobs": request.top_logprobs if wants_logprobs else None,
    }
    effort = request.reasoning.effort
    task = Task(messages=messages, options=options, effort=effort, stream=request.stream)
    return task, _Response(request, body, served, toolbox)


def _append(messages: list[Json], item: _Item) -> None:
    """Adds an item to the conversation. One turn of the assistant's is several items."""

    def turn(*after: str) -> Json:
        """The assistant's message so far, unless it has parts that this item cannot follow."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, after)):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    match item.type:
        case "message" if item.role == "assistant":
            turn()["content"] += _parts(item.content)
        case "message":
            messages.append({"role": item.role or None, "content": _parts(item.content)})
        case "reasoning":
            text = _joined(item.content) or base.unseal(item.encrypted_content)
            if text := text or _joined(item.summary):
                message = turn("content", "tool_calls")
                message["reasoning_content"] = message.get("reasoning_content", "") + text
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            call = base.call_of(item.call_id, qualified(item.namespace, item.name), arguments)
            turn().setdefault("tool_calls", []).append(call)
        case "function_call_output" | "custom_tool_call_output":
            output = json.dumps(item.output) if isinstance(item.output, dict) else item.output
            messages.append(
                {"role": "tool", "tool_call_id": item.call_id, "content": _parts(output)}
            )
        case "item_reference" | "compaction":
            raise unsupported("input", f"an item is a {item.type}, but {_STATELESS}")
        case _ if item.content:
            raise unsupported("input", f"an item has the type {item.type}")
        # The rest record what hosted tools did on another server.


def _parts(content: str | list[_Part]) -> list[Json]:
    if isinstance(content, str):
        return [base.text_part(content)]
    for part in content:
        if part.type not in _TEXT_PARTS:
            raise unsupported(part.type, "the models read only text, so no images, sound or files")
    return [base.text_part(part.text or part.refusal) for part in content]


def _joined(content: str | list[_Part]) -> str:
    return "\n\n".join(part["text"] for part in _parts(content))


class _Response(Answer):
    names_events = True

    def __init__(self, request: _Request, body: Json, served: Served, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._seals = "reasoning.encrypted_content" in request.include
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._open: Json | None = None  # the item whose text is growing
        self._texts: list[str] = []
        self._logprobs: list[Json] = []  # of that text
        self._pending: list[Json] = []  # of tokens whose text has yet to come
        defaults = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
        echoed = ("instructions", "max_output_tokens", "reasoning", "temperature", "text", "top_p")
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": served.names[0],
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": False,
            **{name: body.get(name) for name in echoed},
            **defaults,
            **base.present({name: body.get(name) for name in defaults}),
        }

    def begin(self, timings: Timings) -> Iterator[Json]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def add(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        for event in base.coalesced(events):
            if isinstance(event, TokenLogprobs):
                self._pending.append(token_logprobs(event))
                continue
            logprobs, self._pending = self._pending, []
            if isinstance(event, ToolCall):
                yield from self._close("completed")
                yield from self._call(event)
            elif isinstance(event, ReasoningText):
                yield from self._grow("reasoning", event.text)
            elif isinstance(event, ContentText):
                yield from self._grow("message", event.text, logprobs=logprobs)
                self._logprobs += logprobs

    def finish(self, index: int, reply: Reply) -> Iterator[Json]:
        status = "completed" if reply.finish_reason == "stop" else "incomplete"
        yield from self._close(status)
        self._response |= {"status": status, "usage": _usage(reply)}
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield self._event(status, response=self._response)

    def keep_alive(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self._response)

    def fail(self, error: ApiError) -> Iterator[Json]:
        body = error_body(error)["error"]
        cause = {"code": body["code"] or "invalid_prompt", "message": body["message"]}
        yield self._event("failed", response=self._response | {"status": "failed", "error": cause})

    def whole(self, replies: Sequence[Reply]) -> Json:
        return self._response

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, name: str, item: Json, **fields: object) -> Json:
        """About the item that is being made, which joins the output when it is done."""
        about = {"item": item} if name.startswith("output_item") else {"item_id": item["id"]}
        return self._event(name, output_index=len(self._output), **about, **fields)

    def _grow(self, kind: str, text: str, **fields: object) -> Iterator[Json]:
        if not self._open or self._open["type"] != kind:
            yield from self._close("completed")
            reasoning = kind == "reasoning"
            self._open = {
                "id": new_id("rs_" if reasoning else "msg_"),
                "type": kind,
                "status": "in_progress",
                "content": [],
                **({"summary": []} if reasoning else {"role": "assistant"}),
            }
            yield self._item_event("output_item.added", self._open)
            part = self._part(kind)
            yield self._item_event("content_part.added", self._open, content_index=0, part=part)
        self._texts.append(text)
        name = "reasoning_text.delta" if kind == "reasoning" else "output_text.delta"
        yield self._item_event(name, self._open, content_index=0, delta=text, **fields)

    def _part(self, kind: str) -> Json:
        text = "".join(self._texts)
        if kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _close(self, status: str) -> Iterator[Json]:
        if not (item := self._open):
            return
        part = self._part(item["type"])
        self._open, self._texts, self._logprobs = None, [], []
        fields = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._item_event(f"{part['type']}.done", item, content_index=0, **fields)
        yield self._item_event("content_part.done", item, content_index=0, part=part)
        item |= {"status": status, "content": [part]}
        if self._seals and item["type"] == "reasoning":
            item["encrypted_content"] = base.seal(part["text"])
        yield self._item_event("output_item.done", item)
        self._output.append(item)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        tool = self._toolbox.find(call.name)
        if tool.type == "custom":
            kind, key, prefix = "custom_tool_call", "input", "ctc_"
            value = Toolbox.custom_input(call)
        else:
            kind, key, prefix = "function_call", "arguments", "fc_"
            value = json.dumps(call.arguments, ensure_ascii=False)
        item = {"id": new_id(prefix), "type": kind, "call_id": call.id, "name": tool.name}
        item |= base.present({"namespace": tool.namespace})
        yield self._item_event("output_item.added", item | {"status": "in_progress", key: ""})
        yield self._item_event(f"{kind}_{key}.delta", item, delta=value)
        yield self._item_event(f"{kind}_{key}.done", item, **{key: value}) | {"name": tool.name}
        item |= {"status": "completed", key: value}
        yield self._item_event("output_item.done", item)
        self._output.append(item)


def _usage(reply: Reply) -> Json:
    timings = reply.timings
    return {
        "input_tokens": timings.prompt_tokens,
        "input_tokens_details": {"cached_tokens": timings.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": timings.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": timings.reasoning_tokens},
        "total_tokens": timings.prompt_tokens + timings.generated_tokens,
    }
