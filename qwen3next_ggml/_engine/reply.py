"""What generation returns, and how its text is put together."""

import codecs
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .events import TokenLogprobs, ToolCall

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Timings:
    """`prompt_seconds` runs to the first token, and `decode_seconds` covers the others."""

    prompt_tokens: int
    cached_tokens: int
    evaluated_tokens: int
    generated_tokens: int
    prompt_seconds: float
    decode_seconds: float
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    reasoning_tokens: int = 0  # of the generated ones
    expert_uses: int = 0  # of an expert cache, by all requests in this one's steps
    expert_hits: int = 0

    @property
    def expert_hit_rate(self) -> float | None:
        return self.expert_hits / self.expert_uses if self.expert_uses else None

    @property
    def prompt_tokens_per_second(self) -> float:
        return self.evaluated_tokens / self.prompt_seconds if self.prompt_seconds else 0.0

    @property
    def tokens_per_second(self) -> float:
        return (self.generated_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True)
class Reply:
    """`tokens` includes those that ended it; `text` has no control token and no stop string."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    timings: Timings
    content: str = ""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    stop_string: str | None = None

    @property
    def message(self) -> dict[str, Any]:
        """In OpenAI's shape, ready to append to the messages."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["content"] = self.content or None
            message["tool_calls"] = list(map(_call_message, self.tool_calls))
        return message


def _call_message(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


class TextBuilder:
    """Turns tokens' bytes into text, holding back what may begin a character or a stop string."""

    def __init__(self, stop: str | Sequence[str] = ()) -> None:
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(word, str) for word in stops):
            raise TypeError(f"stop must be a string or a list of strings, not {stop!r}")
        if "" in stops:
            raise ValueError("a stop string is empty")
        self.stop_string: str | None = None  # the one that has ended the text
        # Only bytes that have one of these can complete a stop string.
        self.last_bytes = frozenset(byte for word in stops for byte in _completing(word[-1]))
        self._stops = tuple(stops)
        self._longest = max(map(len, stops), default=0)
        self._initials = {word[0] for word in stops}
        self._undecoded = b""
        self._held = ""
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def is_holding(self) -> bool:
        """Whether its end may be the start of a stop string."""
        return bool(self._held)

    def add(self, data: bytes, final: bool = False) -> str:
        """Returns the text that has become certain."""
        data = self._undecoded + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._undecoded = data[used:]
        if self._stops and (self._held or not self._initials.isdisjoint(text)):
            text = self._held + text
            certain = self._certain(text, final)
            text, self._held = text[:certain], text[certain:]
        self._pieces.append(text)
        return text

    def _certain(self, text: str, final: bool) -> int:
        """How much of `text` comes before a stop string, or what may become one."""
        if found := [(text.find(word), word) for word in self._stops if word in text]:
            # The one that is complete first, so that the cut does not depend on the tokens.
            start, self.stop_string = min(found, key=lambda hit: (hit[0] + len(hit[1]), hit[0]))
            return start
        if not final:
            for start in range(max(len(text) - self._longest, 0), len(text)):
                if text[start] in self._initials and self._begins_a_stop(text[start:]):
                    return start
        return len(text)

    def _begins_a_stop(self, text: str) -> bool:
        return any(word.startswith(text) for word in self._stops)


def _completing(character: str) -> Iterable[int]:
    """The bytes that can complete it. Any byte may show that those before it were no character."""
    return range(256) if character == "\ufffd" else character.encode(errors="replace")[-1:]
