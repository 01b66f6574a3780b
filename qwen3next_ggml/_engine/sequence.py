"""One slot of a context, with the tokens that it holds and its checkpoints."""

import functools
from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from .._native import Context
from ..errors import ContextFullError
from .checkpoints import Checkpoints

Progress = Callable[[str, int, int], None]


class TokenSequence:
    """Advances a slot a micro-batch at a time, and takes it back through checkpoints.

    Ctrl-C can land between any two lines, so no invariant spans two of them. The slot's length is
    the truth: tokens are noted before they are evaluated, and `tokens` drops those that never were.
    """

    def __init__(
        self,
        context: Context,
        slot: int,
        checkpoint_bytes: int,
        checkpoint_interval: int,
        progress: Progress | None = None,
    ) -> None:
        self.context = context
        self.slot = slot
        self.checkpoints = Checkpoints(context.info.state_bytes, checkpoint_bytes)
        self.interval = checkpoint_interval
        self._progress = progress
        self._tokens: list[int] = []
        self._repeat_until = 0  # the length up to which `append` has nothing to check

    @property
    def tokens(self) -> list[int]:
        """The live list, not a copy."""
        self._repeat_until = 0
        length = self.context.length(self.slot)
        self.checkpoints.drop_after(length)
        del self._tokens[length:]
        return self._tokens

    def extend(
        self,
        tokens: list[int],
        *,
        marks: Collection[int] = (),
        logits: str = "last",
        out: NDArray[np.float32] | None = None,
        n_candidates: int = 0,
    ) -> None:
        """Evaluates `tokens`, with checkpoints at the positions in `marks` and at intervals.

        A checkpoint is taken only on leaving its position, since until then the slot is one.
        """
        held = self.tokens
        start = position = len(held)
        end = start + len(tokens)
        check_room(end, self.context.options.n_ctx)
        while position < end:
            stop = min(end, position + self.context.options.n_ubatch)
            if self.checkpoints.capacity:
                stop = min(stop, self._checkpoint(position, marks))
            mode = logits if stop == end or logits == "all" else "none"
            if self._progress and stop < end:
                self._progress("prompt", position - start, len(tokens))
            held[position:] = step = tokens[position - start : stop - start]
            self.context.eval(step, slot=self.slot, logits=mode, n_candidates=n_candidates)
            if out is not None and mode != "none":
                self.context.read_logits(
                    out[position - start : stop - start] if mode == "all" else out
                )
            if self._progress and stop == end and position > start:
                self._progress("prompt", len(tokens), len(tokens))
            position = stop

    def append(self, token: int, out: NDArray[np.float32] | None, n_candidates: int = 0) -> None:
        """As `extend` for one token. Calls in a row must have the same `n_candidates`.

        A step's weights flush the processor's caches, so each line here costs ten times the usual.
        """
        until, self._repeat_until = self._repeat_until, 0
        if len(self._tokens) < until:
            self._tokens.append(token)
            self.context.repeat(token, out)
        else:
            self.extend([token], out=out, n_candidates=n_candidates)
            until = self.context.options.n_ctx
            if self.checkpoints.capacity:
                until = min(until, self.checkpoints.last_position + self.interval)
        self._repeat_until = until

    def rewind(self, n: int) -> None:
        """Keeps the first `n` tokens."""
        kept = self.tokens[:n]
        self.extend(kept[self._restore(n) :], logits="none")

    def become(self, prompt: list[int], marks: Collection[int], n_candidates: int) -> int:
        """Holds `prompt`, with its last logits ready. Returns how many tokens were reused."""
        check_room(len(prompt), self.context.options.n_ctx)
        # Only evaluating a token yields logits, so the last is never reused.
        cached = self._restore(min(common_prefix(self.tokens, prompt), len(prompt) - 1))
        self.extend(prompt[cached:], marks=marks, n_candidates=n_candidates)
        return cached

    def clear(self) -> None:
        self._repeat_until = 0
        self.context.reset(self.slot)
        self.checkpoints.clear()

    def _checkpoint(self, position: int, marks: Collection[int]) -> int:
        """Takes a checkpoint if one is due here, and returns where the next one is."""
        if position in marks or position - self.checkpoints.last_position >= self.interval:
            self.checkpoints.add(position, functools.partial(self.context.read_state, self.slot))
        due = self.checkpoints.last_position + self.interval
        return min([due, *(mark for mark in marks if mark > position)])

    def _restore(self, limit: int) -> int:
        """Goes back to the last position at or before `limit` that needs no evaluation."""
        if limit < len(self.tokens):
            if checkpoint := self.checkpoints.nearest(limit):
                self.context.write_state(self.slot, *checkpoint)
            else:
                self.context.reset(self.slot)
        return len(self.tokens)


def check_room(n_tokens: int, n_ctx: int) -> None:
    if n_tokens > n_ctx:
        raise ContextFullError(
            f"The context is full: {n_tokens:,} tokens do not fit in {n_ctx:,}. "
            "Raise n_ctx (-c), or shorten the text."
        )


def common_prefix(a: list[int], b: list[int]) -> int:
    differences = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
