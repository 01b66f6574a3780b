"""What the scheduler runs: tokens for a branch to hold, and what becomes of their logits.

The thread that steps may be interrupted at any line, and serves other callers too. So `land` only
assigns, and can be repeated. What cannot is left to `digest`, which the request's owner calls.
"""

import abc
from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from .._native import ALL_LOGITS, NO_LOGITS, Context, Span, SpanResult
from .branch import Branch, Limits
from .streak import Streak
from .turns import Caller

Progress = Callable[[str, int, int], None]


class Request(abc.ABC):
    """It has work while its branch holds fewer than `end` tokens."""

    # A step reads these for every request, from cold caches.
    __slots__ = (
        "_reported", "awaited", "branch", "caller", "digested", "end", "error", "expert_hits",
        "expert_uses", "forks", "is_cut_short", "is_done", "is_over", "last_mark", "last_step",
        "limits", "marks", "pinned", "position", "progress", "prompt_end", "seconds", "start",
        "streak", "width",
    )  # fmt: skip

    branch: Branch  # from its admission on
    caller: Caller  # from its submission on

    def __init__(
        self, end: int, limits: Limits, pinned: Branch | None, progress: Progress | None
    ) -> None:
        self.end = self.prompt_end = end
        self.limits = limits
        self.pinned = pinned
        self.width = 0  # how many may run beside it, if more than the model allows
        self.marks: Collection[int] = ()  # where it takes checkpoints
        self.forks: Collection[int] = ()  # those that other prompts are known to need
        self.last_mark = 0  # where it last took one, or found no room to
        self.streak: Streak | None = None  # during one, `end`, `position` and the branch may lag
        self.start: int | None = None  # the tokens that it found evaluated
        self.position = 0  # as its owner may read it: the branch passes to others
        self.seconds = 0.0  # of its admission and its steps, and not of its waits
        self.expert_uses = self.expert_hits = 0  # of an expert cache, in those steps
        self.last_step = 0.0  # when that ended
        self.digested = self.awaited = 0  # the `end` that its owner has seen, and must see to go on
        self.is_over = False  # for the scheduler
        self.is_done = False  # for the owner, who has digested all of it
        self.is_cut_short = False  # its branch may hold fewer tokens than it lists
        self.error: Exception | None = None
        self.progress = progress
        self._reported: int | None = None

    def cancel(self, error: Exception | None = None) -> None:
        """Any thread may call it, at any time."""
        if not self.is_over:
            self.error, self.is_cut_short, self.is_over = error, True, True

    def next_stop(self) -> int:
        """Where its next span must end, as a checkpoint is taken on leaving its position."""
        position, limits = len(self.branch.tokens), self.limits
        stop = position + limits.n_ubatch
        if not limits.n_checkpoints:
            return stop
        due = max(self.branch.last_checkpoint, self.last_mark) + limits.interval
        stop = min(stop, due if due > position else position + limits.interval)
        if position < self.prompt_end:
            return min([stop, *(mark for mark in self.marks if mark > position)])
        return stop

    @property
    def has_report(self) -> bool:
        """Whether `report` must come before its next step. A prompt of one step has none."""
        if not self.progress or self.start is None:
            return False
        if self.position >= self.prompt_end:
            return self._reported is not None
        # A replay has none, or another request could take its memory again during each.
        is_new = self._reported is None or self.position > self._reported
        return is_new and not self.is_over and self.next_stop() < self.prompt_end

    def report(self) -> None:
        progress, start = self.progress, self.start or 0
        position = min(self.position, self.prompt_end)
        if position == self.prompt_end:
            self.progress = None
        if progress:
            progress("prompt", max(position - start, 0), self.prompt_end - start)
        self._reported = position

    @abc.abstractmethod
    def span(self, end: int, room: int, n_decoding: int, is_owners_step: bool) -> Span:
        """Its tokens up to `end`, and at most `room` drafts or further steps of a new streak."""

    @abc.abstractmethod
    def land(self, position: int, span: Span, result: SpanResult, context: Context) -> bool:
        """Records a step whose span began at `position`. Returns whether that is news."""

    def catch_up(self, tokens: list[int]) -> None:
        """Records that the steps so far have evaluated all of these but the last."""
        if (end := len(tokens)) != self.end:
            self.branch.tokens += tokens[len(self.branch.tokens) : -1]
            self.position, self.end = end - 1, end

    def end_streak(self) -> None:
        if streak := self.streak:
            self.catch_up(streak.tokens)
            self.streak = None

    def digest(self, context: Context) -> None:
        self.is_done = self.is_over


class Evaluation(Request):
    """Appends tokens to a session. `out` takes the logits that it asks for."""

    def __init__(
        self,
        branch: Branch,
        tokens: list[int],
        logits: int,
        out: NDArray[np.float32] | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._first = len(branch.tokens)
        super().__init__(self._first + len(tokens), branch.limits, branch, progress)
        self._tokens = tokens
        self._logits = logits
        self._out = out

    def span(self, end: int, room: int, n_decoding: int, is_owners_step: bool) -> Span:
        logits = self._logits if self._logits == ALL_LOGITS or end == self.end else NO_LOGITS
        tokens = self._tokens[len(self.branch.tokens) - self._first : end - self._first]
        return Span(self.branch.sequence, tokens, logits)

    def land(self, position: int, span: Span, result: SpanResult, context: Context) -> bool:
        self.branch.tokens[position:] = span.tokens
        out, end = self._out, position + len(span.tokens)
        if out is not None and span.logits:
            rows = out[position - self._first : end - self._first] if out.ndim > 1 else out
            context.read_logits(rows, result.first_row)
        self.position = end
        if end == self.end:
            self.is_over = True
        return True
