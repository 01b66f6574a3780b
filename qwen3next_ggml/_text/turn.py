"""Where a prompt leaves the assistant's turn."""

from collections.abc import Callable
from dataclasses import dataclass

from .._native import TokenInfo
from .replies import END_THINK, THINK

_HEADER = "assistant\n"


@dataclass(frozen=True)
class Turn:
    in_reasoning: bool
    has_reasoning: bool  # open or closed
    written: str  # of the open reasoning or else the content, without the space before it

    @staticmethod
    def of(prompt: list[int], describe: Callable[[int], TokenInfo]) -> "Turn":
        pieces = []
        for info in map(describe, reversed(prompt)):
            if info.control:
                break
            pieces.append(info.data)
        text = b"".join(reversed(pieces)).decode(errors="replace")
        if not text.startswith(_HEADER):  # plain text, or a template of another kind
            is_open = text.rstrip().endswith(THINK)
            return Turn(is_open, is_open, "")
        text = text.removeprefix(_HEADER).lstrip()
        if not text.startswith(THINK):
            return Turn(False, False, text)
        reasoning, closed, content = text.removeprefix(THINK).partition(END_THINK)
        return Turn(not closed, True, (content if closed else reasoning).lstrip())
