"""How a reply's events are shown."""

import json
import sys
from typing import Protocol

from .._engine.events import ContentText, Event, Piece, ReasoningText, ToolCall
from .text import note


class Printer(Protocol):
    def add(self, event: Event) -> None: ...

    def close(self) -> None: ...


class RawText:
    """The text as the model wrote it, and nothing else unless a terminal needs a new line."""

    def add(self, event: Event) -> None:
        if isinstance(event, Piece):
            print(event.text, end="", flush=True)

    def close(self) -> None:
        print(end="\n" if sys.stdout.isatty() else "", flush=True)


class Transcript:
    """The content, and each call on a line. Reasoning goes to stderr: a pipe gets the answer."""

    def __init__(self) -> None:
        self._last: type | None = None

    def add(self, event: Event) -> None:
        match event:
            case ReasoningText(text):
                self._begin(ReasoningText, "[thinking] ")
                note(text, end="")
            case ContentText(text):
                self._begin(ContentText)
                print(text, end="", flush=True)
            case ToolCall():
                self._begin(ToolCall)
                arguments = json.dumps(event.arguments, ensure_ascii=False)
                print(f"[tool call] {event.name} {arguments}", flush=True)

    def close(self) -> None:
        if self._last is not ToolCall:
            self._begin(ContentText)
            print(flush=True)

    def _begin(self, kind: type, label: str = "") -> None:
        if kind is self._last:
            return
        if self._last is ReasoningText:
            note("")
        elif self._last is ContentText:
            print(flush=True)
        if label:
            note(label, end="")
        self._last = kind
