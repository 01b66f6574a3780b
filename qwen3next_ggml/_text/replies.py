"""Parts a reply, as it arrives, into reasoning, content and tool calls."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .calls import NAME, WRAPPED, CallReader, ToolCall, find_opener
from .tools import Tool, read_tools

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, slots=True)
class ReasoningText:
    text: str


@dataclass(frozen=True, slots=True)
class ContentText:
    text: str


Part = ReasoningText | ContentText | ToolCall


@dataclass(frozen=True)
class ParsedReply:
    """`reasoning` is None if the reply has no such block."""

    content: str
    reasoning: str | None
    tool_calls: list[ToolCall]


@dataclass(frozen=True)
class Expectations:
    """What the prompt and the request say of a reply's form."""

    tools: Mapping[str, Tool]
    in_reasoning: bool = False  # the prompt left it open
    resumed: bool = False  # the reasoning or content has begun, so its start means nothing special
    single_call: bool = False
    exact_calls: bool = False  # a grammar writes them, and only after the reasoning
    fixed_content: bool = False  # a grammar writes it, so whatever it quotes is no call


def _beginnings(*tags: str) -> str:
    return "|".join(re.escape(tag[:n]) for tag in tags for n in range(1, len(tag) + 1))


_WRAPPED_SO_FAR = rf"{_beginnings('<tool_call>')}|<tool_call>\s*(?:{_beginnings('<function')})?"
_BARE_SO_FAR = (
    rf"{_beginnings('<function=')}"
    rf"|<function={NAME}(?:>\s*(?:{_beginnings('<parameter', '</function')})?)?"
)
_END_CALL = "\n</tool_call>"
_REASONING_TAG = re.compile(rf"{END_THINK}|{WRAPPED}|{_END_CALL}")
_REASONING_UNDECIDED = re.compile(
    rf"(?=[<\n])(?:{_beginnings(END_THINK, _END_CALL)}|{_WRAPPED_SO_FAR})\Z"
)
_CONTENT_UNDECIDED = re.compile(rf"(?=<)(?:{_WRAPPED_SO_FAR}|{_BARE_SO_FAR})\Z")
_GAP = re.compile(r"\A(?:\s*\n|\s*)")  # the content's first line keeps its indentation


class ReplyParser:
    """The parts that it emits add up to the same reply, however the text is cut into pieces.

    Everything from the first call on waits for the end of the reply, as a value may quote any tag.
    A call in the reasoning waits until more reasoning or content shows that it was only discussed.
    """

    def __init__(self, expected: Expectations, emit: Callable[[Part], None]) -> None:
        self.has_its_call = False  # only with `single_call`: the reply should end here
        self._expected = expected
        self._emit = emit
        self._reasoning: list[str] | None = [] if expected.in_reasoning else None
        self._content: list[str] = []
        self._calls: list[ToolCall] = []
        self._undecided = ""
        self._space = ""  # it is dropped at the end of the reasoning, and before a last call
        self._held: list[str] = []  # calls, or what may be
        self._open_calls = 0
        # A state takes text and whether that is the last, and returns what it cannot decide yet.
        self._state: Callable[[ReplyParser, str, bool], str] = ReplyParser._start
        if expected.in_reasoning:
            self._state = ReplyParser._in_reasoning
        elif expected.resumed:
            self._state = ReplyParser._in_content

    @property
    def in_reasoning(self) -> bool:
        return self._state is ReplyParser._in_reasoning

    def feed(self, text: str) -> None:
        self._undecided = self._state(self, self._undecided + text, False)

    def finish(self, cut_off: bool) -> None:
        self._undecided = self._state(self, self._undecided, True)
        if self._state is ReplyParser._in_calls:
            self._finish_calls(cut_off)
        elif self._state is ReplyParser._in_content:
            self._add_content(self._space)
        else:
            self._finish_reasoning(cut_off)

    def result(self) -> ParsedReply:
        """What has been emitted so far."""
        reasoning = None if self._reasoning is None else "".join(self._reasoning)
        return ParsedReply("".join(self._content), reasoning, self._calls.copy())

    def _enter(
        self, state: Callable[["ReplyParser", str, bool], str], text: str, last: bool
    ) -> str:
        self._state = state
        return state(self, text, last)

    # ---- Reasoning ----

    def _start(self, text: str, last: bool) -> str:
        first = text.lstrip()
        if first.startswith(THINK):
            self._reasoning = []
            return self._enter(ReplyParser._in_reasoning, first[len(THINK) :], last)
        if THINK.startswith(first) and not last:
            return text
        return self._enter(ReplyParser._in_content, text, last)

    def _in_reasoning(self, text: str, last: bool) -> str:
        done = 0
        for tag in _REASONING_TAG.finditer(text):
            self._think(text[done : tag.start()])
            done = tag.end()
            if tag[0] == END_THINK:
                return self._enter(ReplyParser._after_reasoning, text[done:], last)
            if tag[0] == _END_CALL:
                self._think(tag[0])
                self._open_calls = max(self._open_calls - 1, 0)
            else:
                self._open_calls += bool(self._expected.tools and not self._expected.exact_calls)
                self._think(tag[0])
        undecided = None if last else _REASONING_UNDECIDED.search(text, done)
        end = undecided.start() if undecided else len(text)
        self._think(text[done:end])
        return text[end:]

    def _think(self, text: str) -> None:
        if self._open_calls or (self._held and not text.strip()):
            self._held.append(text)
        else:
            self._add_reasoning(self._take_held() + text if self._held else text)

    def _after_reasoning(self, text: str, last: bool) -> str:
        if not text.strip():
            return text
        self._add_reasoning(self._take_held())
        self._space = ""
        return self._enter(ReplyParser._in_content, _GAP.sub("", text), last)

    def _finish_reasoning(self, cut_off: bool) -> None:
        """Calls that nothing follows were meant."""
        held = self._take_held()
        parts = [] if cut_off else list(self._reader(held, cut_off).parts())
        if cut_off or any(isinstance(part, str) and part.strip() for part in parts):
            self._add_reasoning(held)
            return
        for part in parts:
            if isinstance(part, ToolCall):
                self._add_call(part)

    def _add_reasoning(self, text: str) -> None:
        assert self._reasoning is not None
        if not self._reasoning and not self._expected.resumed:
            text = text.lstrip()
        if text := self._without_last_space(text):
            self._reasoning.append(text)
            self._emit(ReasoningText(text))

    # ---- Content and calls ----

    def _in_content(self, text: str, last: bool) -> str:
        tools, is_fixed = self._expected.tools, self._expected.fixed_content
        if not tools or (is_fixed and self._content):
            self._add_content(text)
            return ""
        opener = undecided = None
        if "<" in text:
            opener = find_opener(text, tools)
            undecided = None if opener or last else _CONTENT_UNDECIDED.search(text)
        end = stop.start() if (stop := opener or undecided) else len(text)
        if is_fixed and end:
            self._add_content(text)
            return ""
        self._add_content(self._without_last_space(text[:end]))
        return self._enter(ReplyParser._in_calls, text[end:], last) if opener else text[end:]

    def _in_calls(self, text: str, last: bool) -> str:
        self._held.append(text)
        if not self._expected.single_call or self._expected.exact_calls or ">" not in text:
            return ""
        # Every piece has a character, so these hold any closing tag that has just been completed.
        recent = "".join(self._held[-len(_END_CALL) :])
        if "</tool_call>" in recent[-len(text) - len("</tool_call") :]:
            parts = self._reader("".join(self._held), cut_off=True).parts()
            self.has_its_call = any(isinstance(part, ToolCall) for part in parts)
        return ""

    def _finish_calls(self, cut_off: bool) -> None:
        for part in self._reader(self._take_held(), cut_off).parts():
            if isinstance(part, ToolCall):
                self._add_call(part)
            elif not self._calls:
                self._add_content(self._without_last_space(part))
            elif part.strip():
                self._add_content(("\n\n" if self._content else "") + part.strip())
        if not self._calls:
            self._add_content(self._space)

    def _add_content(self, text: str) -> None:
        if text:
            self._content.append(text)
            self._emit(ContentText(text))

    def _add_call(self, call: ToolCall) -> None:
        if not (self._expected.single_call and self._calls):
            self._calls.append(call)
            self._emit(call)

    def _without_last_space(self, text: str) -> str:
        """With the space that was kept back before it, unless it is all space itself."""
        if not (solid := text.rstrip()):
            self._space += text
            return ""
        before, self._space = self._space, text[len(solid) :]
        return before + solid

    def _take_held(self) -> str:
        held, self._held = "".join(self._held), []
        return held

    def _reader(self, text: str, cut_off: bool) -> CallReader:
        return CallReader(text, self._expected.tools, cut_off, self._expected.exact_calls)


def parse_reply(
    text: str,
    tools: Sequence[Mapping[str, Any]] | None = None,
    reasoning: bool = False,
    *,
    cut_off: bool = False,
) -> ParsedReply:
    """The content, reasoning and tool calls in a reply's raw text.

    Without `tools` nothing is a call. `reasoning` says that the prompt ended in <think>, and
    `cut_off` that the text ends before the model did.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {type(text).__name__}")
    parser = ReplyParser(Expectations(read_tools(tools), reasoning), lambda _part: None)
    parser.feed(text)
    parser.finish(cut_off)
    return parser.result()
