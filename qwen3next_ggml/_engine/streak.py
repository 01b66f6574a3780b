"""Steps of a reply that differ only in their token, and so need no planning."""

from collections.abc import Callable
from dataclasses import dataclass

from .._native import Span, SpanResult


@dataclass(slots=True)
class Streak:
    """Its steps share a span, and only append to `tokens`. The request catches up later."""

    span: Span
    tokens: list[int]  # the request's own list
    last: int  # the position of its last step
    is_notable: Callable[[int], bool]  # whether the request must hear of a token at once

    def advance(self) -> int:
        """Gives the span its next token, and returns that one's position."""
        self.span.tokens[0] = self.tokens[-1]
        return len(self.tokens) - 1

    def take(self, position: int, result: SpanResult) -> bool:
        """Records a step, unless it is one for `Request.land`. It can be repeated."""
        if position == self.last or not result.n_sampled:
            return False
        if self.is_notable(token := result.sampled[0]):
            return False
        self.tokens[position + 1 :] = (token,)
        return True
