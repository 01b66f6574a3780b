"""OpenAI's Chat Completions API, whose messages and tools are the library's own."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import pydantic

from ..._engine.events import ContentText, Event, ReasoningText, TokenLogprobs, ToolCall
from ..._engine.reply import Reply, Timings
from ..errors import ApiError
from .base import Answer, Count, Fields, Json, Served, Task, call_of, logprobs_of, present
from .openai import Completion, CompletionFields, token_logprobs
from .tools import Tool, Toolbox, ToolChoice


class _Reasoning(Fields):
    """OpenRouter's `reasoning` and DeepSeek's `thinking`, which agents send to any server."""

    effort: str | None = None
    enabled: bool | None = None
    type: str | None = None
    max_tokens: int | None = None


class _Request(CompletionFields):
    refused: ClassVar[Mapping[str, Sequence[object]]] = {
        **CompletionFields.refused,
        "audio": [],
        "modalities": [["text"], []],
        "web_search_options": [],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "reasoning_format": ["auto", "deepseek"],
    }

    messages: list[Json]
    tools: list[Json] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    reasoning: bool | _Reasoning = pydantic.Field(
        _Reasoning(), validation_alias=pydantic.AliasChoices("reasoning", "thinking")
    )
    reasoning_budget: int | None = pydantic.Field(
        None,
        validation_alias=pydantic.AliasChoices(
            "reasoning_budget",
            "reasoning_budget_tokens",
            "thinking_budget_tokens",
            "thinking_budget",
        ),
    )


def translate(body: Json, served: Served) -> tuple[Task, Answer]:
    request = _Request.of(body)
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    reasoning = request.reasoning
    if isinstance(reasoning, bool):
        reasoning = _Reasoning(enabled=reasoning)
    thinking = reasoning.enabled if reasoning.type is None else reasoning.type != "disabled"
    toolbox = Toolbox([Tool.of(_flat(tool)) for tool in request.tools])
    given = request.tool_choice
    choice = ToolChoice.of(_flat(given)) if isinstance(given, dict) else given
    options = request.options() | toolbox.options(choice, request.parallel_tool_calls)
    options |= {"enable_thinking": thinking, "reasoning_budget": reasoning.max_tokens}
    options |= present(
        {
            "enable_thinking": request.enable_thinking,
            "reasoning_budget": request.reasoning_budget,
            "template_args": request.chat_template_kwargs,
            "continue_final_message": request.continue_final_message,
            "logprobs": request.top_logprobs if request.logprobs else None,
        }
    )
    task = Task(
        messages=[_with_function_calls(message) for message in request.messages],
        options=options,
        effort=request.reasoning_effort or reasoning.effort,
        n=request.n,
        stream=request.stream,
    )
    return task, _ChatCompletion(request, served, toolbox)


def _flat(tool: Json) -> Json:
    """This API nests a tool's fields under the name of its type, where Responses does not."""
    kind = tool.get("type", "function")
    fields = tool.get(kind) if isinstance(kind, str) else None
    flat = tool | fields | {"type": kind} if isinstance(fields, dict) else tool
    if isinstance(members := flat.get("tools"), list):
        return flat | {"tools": [_flat(m) if isinstance(m, dict) else m for m in members]}
    return flat


def _with_function_calls(message: Json) -> Json:
    """Turns the calls of custom tools into those of the functions that stand for them."""

    def convert(call: object) -> object:
        match call:
            case {"id": str(call_id), "custom": {"name": str(name), "input": text}}:
                return call_of(call_id, name, {"input": text})
        return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": [*map(convert, calls)]} if isinstance(calls, list) else message


class _ChatCompletion(Completion):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, request: _Request, served: Served, toolbox: Toolbox) -> None:
        super().__init__(request, served)
        self._toolbox = toolbox
        self._n_calls: dict[int, int] = {}

    def begin(self, timings: Timings) -> Iterator[Json]:
        for index in range(self._n):
            yield self._chunk(_delta(index, {"role": "assistant", "content": ""}))

    def add(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        # Clients take a chunk for one of reasoning, content and calls, never for two.
        deltas: list[Json] = []
        for event in events:
            if isinstance(event, ToolCall):
                position = self._n_calls[index] = self._n_calls.get(index, -1) + 1
                deltas.append({"tool_calls": [{"index": position, **self._call(event)}]})
            elif isinstance(event, ContentText | ReasoningText):
                key = "content" if isinstance(event, ContentText) else "reasoning_content"
                if deltas and key in deltas[-1]:
                    deltas[-1][key] += event.text
                else:
                    deltas.append({key: event.text})
        logprobs = _logprobs(logprobs_of(events) or None)
        for delta in deltas or ([{}] if logprobs else []):
            yield self._chunk(_delta(index, delta, logprobs))
            logprobs = None

    def finish(self, index: int, reply: Reply) -> Iterator[Json]:
        yield self._last_chunk(_delta(index, {}) | {"finish_reason": _reason(reply)}, reply)

    def keep_alive(self) -> Iterator[Json]:
        yield self._chunk(_delta(0, {}))

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            {
                "index": index,
                "message": self._message(reply),
                "logprobs": _logprobs(reply.logprobs),
                "finish_reason": _reason(reply),
            }
            for index, reply in enumerate(replies)
        ]
        return self._whole(choices, replies)

    def _message(self, reply: Reply) -> Json:
        calls = [self._call(call) for call in reply.tool_calls]
        message = {"role": "assistant", "content": reply.content or (None if calls else "")}
        extras = {"reasoning_content": reply.reasoning or None, "tool_calls": calls or None}
        return message | present(extras)

    def _call(self, call: ToolCall) -> Json:
        if self._toolbox.find(call.name).type == "custom":
            custom = {"name": call.name, "input": Toolbox.custom_input(call)}
            return {"id": call.id, "type": "custom", "custom": custom}
        return call_of(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))


def _delta(index: int, delta: Json, logprobs: Json | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


def _logprobs(entries: Sequence[TokenLogprobs] | None) -> Json | None:
    return None if entries is None else {"content": [*map(token_logprobs, entries)]}


def _reason(reply: Reply) -> str:
    called = reply.tool_calls and reply.finish_reason == "stop"
    return "tool_calls" if called else reply.finish_reason
