"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import pydantic

from ..._engine.events import ContentText, Event, ReasoningText, ToolCall
from ..._engine.reply import Reply, Timings
from ..errors import ApiError, PromptTooLongError, unsupported
from . import base
from .base import Answer, Count, Fields, Json, Sampling, Served, Task

# Claude Code starts its system prompt with this. It differs in every request, so no prefix of the
# prompt would ever be found in the cache.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\s]*;?)+|.*)\s*")
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class _Block(Fields):
    """A content block of any type."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str | None = None
    name: str = ""
    input: Json = {}
    tool_use_id: str | None = None
    tool_name: str = ""
    content: "str | list[_Block] | Json" = ""
    source: Any = None


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: str | None = None
    budget_tokens: Count | None = None
    display: str | None = None


class _Format(Fields):
    type: Literal["json_schema"]
    schema_: Json = pydantic.Field(alias="schema")


class _OutputConfig(Fields):
    effort: str | None = None
    format: _Format | None = None


class _Request(Sampling):
    refused: ClassVar[Mapping[str, Sequence[object]]] = {
        **Sampling.refused,
        "mcp_servers": [[]],
        "container": [],
    }

    messages: list[_Message]
    system: str | list[_Block] = ""
    max_tokens: Count | None = None
    stop_sequences: list[str] = []
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # where the beta had it


def error_body(error: ApiError) -> Json:
    message = str(error)
    if isinstance(error, PromptTooLongError):
        message = f"prompt is too long: {error.n_tokens} tokens > {error.n_ctx} maximum"
    kind = _ERRORS.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def translate(body: Json, served: Served) -> tuple[Task, Answer]:
    request = _Request.of(body)
    if not request.messages:
        raise ApiError("messages is empty.", param="messages")
    texts = (_BILLING_HEADER.sub("", text) for text in _texts(request.system))
    system = "\n\n".join(filter(None, texts))
    messages = [{"role": "system", "content": system}] if system else []
    for message in request.messages:
        messages += _converted(message)
    thinking = request.thinking
    form = request.output_config.format or request.output_format
    options = request.sampling() | _tool_options(request)
    options |= {
        "max_tokens": request.max_tokens,
        "stop": request.stop_sequences or None,
        "enable_thinking": None if thinking.type is None else thinking.type != "disabled",
        "reasoning_budget": thinking.budget_tokens,
        "response_format": base.schema_format(form.schema_) if form else None,
        "template_args": request.chat_template_kwargs,
    }
    effort = request.output_config.effort
    task = Task(messages=messages, options=options, effort=effort, stream=request.stream)
    return task, _Answer(served, hides_thinking=thinking.display == "omitted")


def _tool_options(request: _Request) -> Json:
    """Anthropic's own tools, such as web search, are left out: they come with no schema."""
    tools = [
        base.function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
        for tool in request.tools
        if tool.type == "custom" or tool.input_schema
    ]
    choice = request.tool_choice
    if not tools and choice.type in ("auto", "none"):
        return {}
    chosen = {"any": "required", "tool": base.named_tool(choice.name)}.get(choice.type, choice.type)
    parallel = not choice.disable_parallel_tool_use
    return {"tools": tools, "tool_choice": chosen, "parallel_tool_calls": parallel}


def _converted(message: _Message) -> Iterator[Json]:
    """The results of tools are messages of their own, ahead of what else the user says."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    reasoning, calls, others, has_results = "", [], [], False
    for block in message.content:
        if block.type == "thinking":
            reasoning += block.thinking or base.unseal(block.signature)
        elif block.type == "tool_use":
            calls.append(base.call_of(block.id, block.name, block.input))
        elif block.type == "tool_result":
            has_results = True
            text = "\n".join(_texts(block.content))
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
        else:
            others.append(block)
    texts = list(_texts(others))
    if texts or reasoning or calls or not has_results:
        content = ("" if message.role == "assistant" else "\n").join(texts)
        extras = {"reasoning_content": reasoning or None, "tool_calls": calls or None}
        yield {"role": message.role, "content": content} | base.present(extras)


def _texts(content: str | Sequence[_Block] | Json) -> Iterator[str]:
    if isinstance(content, str | dict):
        yield content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return
    for block in content:
        match block.type, block.source:
            case "text", _:
                yield block.text
            case "document", {"type": "text", "data": str(text)}:
                yield text
            case "search_result", _:
                yield from _texts(block.content)
            case "tool_reference", _:
                yield block.tool_name
            case kind, _ if not kind.endswith(("_tool_use", "_tool_result", "redacted_thinking")):
                raise unsupported(kind, "the models read only text, so no images or files")
            # The rest record what Anthropic's servers did.


class _Answer(Answer):
    names_events = True

    def __init__(self, served: Served, hides_thinking: bool) -> None:
        self._n_ctx = served.n_ctx
        self._hides_thinking = hides_thinking
        self._content: list[Json] = []
        self._open: str | None = None  # the type of the block whose text is growing
        self._texts: list[str] = []
        self._message: Json = {
            "id": base.new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": served.names[0],
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def begin(self, timings: Timings) -> Iterator[Json]:
        usage = _usage(timings) | {"output_tokens": 0}
        yield {"type": "message_start", "message": self._message | {"usage": usage}}

    def add(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        for event in base.coalesced(events):
            if isinstance(event, ToolCall):
                yield from self._close()
                block = {"type": "tool_use", "id": event.id, "name": event.name}
                yield self._event("start", content_block=block | {"input": {}})
                arguments = json.dumps(event.arguments, ensure_ascii=False)
                yield self._delta("input_json", partial_json=arguments)
                yield self._event("stop")
                self._content.append(block | {"input": event.arguments})
            elif isinstance(event, ReasoningText | ContentText):
                kind = "thinking" if isinstance(event, ReasoningText) else "text"
                yield from self._grow(kind, event.text)

    def finish(self, index: int, reply: Reply) -> Iterator[Json]:
        yield from self._close()
        stop = {"stop_reason": self._reason(reply), "stop_sequence": reply.stop_string}
        self._message |= stop | {"usage": _usage(reply.timings)}
        yield {"type": "message_delta", "delta": stop, "usage": self._message["usage"]}
        yield {"type": "message_stop"}

    def keep_alive(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def whole(self, replies: Sequence[Reply]) -> Json:
        return self._message

    def _event(self, name: str, **fields: object) -> Json:
        """About the block that is being made, which joins the content when it is done."""
        return {"type": f"content_block_{name}", "index": len(self._content), **fields}

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._event("delta", delta={"type": f"{kind}_delta", **fields})

    def _grow(self, kind: str, text: str) -> Iterator[Json]:
        if self._open != kind:
            yield from self._close()
            self._open = kind
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield self._event("start", content_block={"type": kind, kind: ""} | unsigned)
        self._texts.append(text)
        if kind == "text" or not self._hides_thinking:
            yield self._delta(kind, **{kind: text})

    def _close(self) -> Iterator[Json]:
        if not (kind := self._open):
            return
        text = "".join(self._texts)
        self._open, self._texts = None, []
        block = {"type": kind, kind: text}
        if kind == "thinking":
            # Clients drop a block with no signature. Hidden thinking comes back to us inside it.
            shown, hidden = ("", text) if self._hides_thinking else (text, "")
            block |= {"thinking": shown, "signature": base.seal(hidden)}
            yield self._delta("signature", signature=block["signature"])
        yield self._event("stop")
        self._content.append(block)

    def _reason(self, reply: Reply) -> str:
        if reply.finish_reason == "length":
            full = reply.timings.prompt_tokens + reply.timings.generated_tokens >= self._n_ctx
            return "model_context_window_exceeded" if full else "max_tokens"
        if reply.stop_string:
            return "stop_sequence"
        return "tool_use" if reply.tool_calls else "end_turn"


def _usage(timings: Timings) -> Json:
    """Here the input tokens leave out the cached ones."""
    return {
        "input_tokens": timings.prompt_tokens - timings.cached_tokens,
        "cache_read_input_tokens": timings.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": timings.generated_tokens,
    }
