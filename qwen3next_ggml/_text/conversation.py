"""A whole conversation through a template, which may not have been written for all of it.

Templates raise on what they do not expect, or leave it out in silence, and fine-tunes edit them. So
what one can do is found by rendering a small conversation, never by reading its source.
"""

import bisect
import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from . import templates
from .messages import Message
from .templates import RefusalError

_MARK = str(secrets.randbits(96))  # digits survive any filter
_HELLO: Message = {"role": "user", "content": "Hi"}
_ANSWER: Message = {"role": "assistant", "content": "Hello"}
_OTHER_TEMPLATE = "Give another template with chat_template (--chat-template-file)."

# Qwen's templates drop the reasoning that precedes the last query. A user's message in these tags
# is no query, so one can hold a system message's place without changing how the others render.
_NO_QUERY = ("<tool_response>", "</tool_response>")
_STAND_IN = re.compile(rf"(user\n)?{_NO_QUERY[0]}{_MARK}:(\d+){_NO_QUERY[1]}")


def render(
    template: str,
    system: str | None,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    continue_final_message: bool,
) -> str:
    """The prompt for normalised `messages`, or a ValueError that names what it would lack."""
    renderer = _Renderer(template, system, variables)
    renderer.check(messages)
    try:
        text = renderer.continued(messages) if continue_final_message else renderer.whole(messages)
    except RefusalError as refusal:
        culprit = renderer.culprit(messages, refusal)
        raise ValueError(f"the chat template refuses {culprit}: {refusal}") from None
    # JavaScript and Java cut strings between the halves of a surrogate pair.
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class _Renderer:
    def __init__(self, template: str, system: str | None, variables: Mapping[str, Any]) -> None:
        self._template = template
        self._opening: list[Message] = [] if system is None else [_system(system)]
        self._variables = variables

    def check(self, messages: Sequence[Message]) -> None:
        """Raises if the template would leave out the tools, their calls or a role's messages."""
        if self._try([_HELLO]) is None:
            return  # it refuses for a reason of its own, which rendering will give
        if self._variables.get("tools") and self._try([_HELLO]) == self._try([_HELLO], tools=None):
            raise ValueError(f"the chat template has no place for tools. {_OTHER_TEMPLATE}")
        call = {"id": "1", "type": "function", "function": {"name": _MARK, "arguments": {}}}
        seen = {"user", "assistant"}
        for index, message in enumerate([*self._opening, *messages], -len(self._opening)):
            role, lacking = message["role"], None
            if "tool_calls" in message and "tool_calls" not in seen:
                seen.add("tool_calls")
                if not self._shows([_HELLO, {**_ANSWER, "tool_calls": [call]}]):
                    lacking = "tool calls"
            elif message["content"] and role not in seen:
                seen.add(role)
                probe = {**message, "content": _MARK}
                if not self._shows([probe, _HELLO] if role == "system" else [_HELLO, probe]):
                    lacking = f"the role {role!r}"
            if lacking:
                name = f"message {index}" if index >= 0 else "system"
                raise ValueError(
                    f"{name} has {lacking}, for which the chat template has no place. "
                    f"{_OTHER_TEMPLATE}"
                )

    def whole(self, messages: Sequence[Message], **overrides: Any) -> str:
        messages = _results_in_call_order([*self._opening, *messages])
        leading = list(itertools.takewhile(_is_system, messages))
        rest = messages[len(leading) :]
        if self._needs_a_query(rest):
            rest.insert(0, {"role": "user", "content": ""})

        late: list[str] = []
        if any(map(_is_system, [*leading[1:], *rest])) and not self._keeps_late_system():
            if leading:
                leading = [_system("\n\n".join(m["content"] for m in leading if m["content"]))]
            for index, message in enumerate(rest):
                if _is_system(message):
                    stand_in = f"{_MARK}:{len(late)}".join(_NO_QUERY)
                    rest[index] = {"role": "user", "content": stand_in}
                    late.append(message["content"])

        text = templates.render(self._template, leading + rest, {**self._variables, **overrides})
        # In ChatML the turn becomes the system's again; in another format it stays the user's.
        return _STAND_IN.sub(lambda m: ("system\n" if m[1] else "") + late[int(m[2])], text)

    def continued(self, messages: Sequence[Message]) -> str:
        """The prompt up to the last character of the last message."""
        *before, last = messages
        name = f"continue_final_message cannot continue message {len(before)}"
        if last["role"] != "assistant":
            raise ValueError(f"{name}: its role is {last['role']!r}, not 'assistant'")
        if "tool_calls" in last:
            raise ValueError(f"{name}: it ends in a tool call")
        content, reasoning = last["content"], last.get("reasoning_content")
        endings = [{"content": content + _MARK}]
        if reasoning and not content:
            endings = [{"reasoning_content": reasoning + _MARK}]
        elif content.startswith("<think>") and "</think>" not in content and not reasoning:
            thought = content.removeprefix("<think>")
            endings.insert(0, {"content": "", "reasoning_content": thought + _MARK})
        for ending in endings:
            text = self.whole([*before, {**last, **ending}], add_generation_prompt=False)
            if _MARK in text:
                return text.rpartition(_MARK)[0]
        raise ValueError(f"{name}: the chat template leaves its end out")

    def culprit(self, messages: Sequence[Message], refusal: RefusalError) -> str:
        """Names the message with which the conversation starts to be refused in this way."""

        def refused(some: Sequence[Message]) -> bool:
            try:
                self.whole(some)
            except RefusalError as error:
                return error.args == refusal.args
            return False

        if refused([_HELLO]):
            return "these messages"
        last = range(len(messages) - 1)
        return f"message {bisect.bisect(last, False, key=lambda i: refused(messages[: i + 1]))}"

    def _needs_a_query(self, turns: Sequence[Message]) -> bool:
        """Agents that trim their history drop the user's message, and even a result's call."""
        if turns and turns[0]["role"] == "tool":  # templates open no turn for it
            return True
        if any(map(_is_query, turns)):
            return False
        return self._try([_ANSWER]) is None and self._try([_HELLO, _ANSWER]) is not None

    def _keeps_late_system(self) -> bool:
        """Some templates raise, some drop the message, and some move it to the front."""
        roles = ("system", "user", "assistant", "system", "user")
        probe = [{"role": role, "content": f"{_MARK}{i}"} for i, role in enumerate(roles)]
        return re.findall(rf"{_MARK}(\d)", self._try(probe) or "") == list("01234")

    def _shows(self, probe: Sequence[Message]) -> bool:
        return _MARK in (self._try(probe) or "")

    def _try(self, probe: Sequence[Message], **overrides: Any) -> str | None:
        try:
            return templates.render(self._template, probe, {**self._variables, **overrides})
        except RefusalError:
            return None


def _results_in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Templates show no ids, so the model pairs results with calls by their order alone."""
    ordered: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda m: m["role"] == "tool"):
        run = list(group)
        if are_results and ordered:
            calls = ordered[-1].get("tool_calls", ())
            places = {str(call["id"]): i for i, call in enumerate(calls) if "id" in call}
            if all(str(result.get("tool_call_id")) in places for result in run):
                run.sort(key=lambda result: places[str(result["tool_call_id"])])
        ordered += run
    return ordered


def _system(content: str) -> Message:
    return {"role": "system", "content": content}


def _is_system(message: Message) -> bool:
    return bool(message["role"] == "system")


def _is_query(message: Message) -> bool:
    text = message["content"].strip()
    wrapped = text.startswith(_NO_QUERY[0]) and text.endswith(_NO_QUERY[1])
    return message["role"] == "user" and not wrapped
