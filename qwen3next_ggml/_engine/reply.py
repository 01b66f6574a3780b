"""What generation returns, and how its text is put together."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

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


class TextBuilder:
    """Turns tokens' bytes into text, holding back what may begin a character or a stop string."""

    def __init__(self, stop: str | Sequence[str] = ()) -> None:
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(word, str) for word in stops):
            raise TypeError(f"stop must be a string or a list of strings, not {stop!r}")
        if "" in stops:
            raise ValueError("a stop string is empty")
        self.stopped = False
        self._stops = tuple(stops)
        self._beginnings = {word[:n] for word in stops for n in range(1, len(word))}
        self._initials = {word[0] for word in stops}
        self._undecoded = b""
        self._held = ""
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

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
        if found := [(text.find(word), len(word)) for word in self._stops if word in text]:
            self.stopped = True
            # The one that is complete first, so that the cut does not depend on the tokens.
            return min(found, key=lambda match: (sum(match), match[0]))[0]
        starts = (i for i in range(len(text)) if not final and text[i:] in self._beginnings)
        return next(starts, len(text))
