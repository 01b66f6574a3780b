"""What a generation reports as it goes. No text is empty."""

from dataclasses import dataclass

from .._text.calls import ToolCall
from .._text.replies import ContentText, ReasoningText

__all__ = ["ContentText", "Event", "Logprob", "Piece", "ReasoningText", "TokenLogprobs", "ToolCall"]


@dataclass(frozen=True, slots=True)
class Piece:
    """Of the raw text, which the reasoning, the content and the calls repeat in parsed form."""

    text: str


@dataclass(frozen=True, slots=True)
class Logprob:
    token: int
    data: bytes
    logprob: float


@dataclass(frozen=True, slots=True)
class TokenLogprobs(Logprob):
    """A chosen token, and the likeliest in its place, best first. It comes before its text."""

    top: tuple[Logprob, ...]


Event = Piece | ReasoningText | ContentText | ToolCall | TokenLogprobs
