"""One conversation's sequence, with the tokens that it holds and its checkpoints."""

from dataclasses import dataclass

from .._native import Context, KvTypes, OutOfMemoryError, Sequence
from ..errors import ContextFullError
from .checkpoints import Checkpoint, Checkpoints, up_to, with_room
from .marks import Landmarks


@dataclass(frozen=True)
class Limits:
    """What a model or a session allows each of its requests."""

    n_ctx: int
    n_ubatch: int
    types: KvTypes
    n_checkpoints: int
    interval: int


class Branch:
    """Ctrl-C can land between any two lines, so what belongs together changes in one statement."""

    def __init__(self, context: Context, limits: Limits) -> None:
        self.limits = limits
        self.sequence = context.open(limits.types)
        self.tokens: list[int] = []
        self.checkpoints: Checkpoints = ()
        self.landmarks = Landmarks()  # of its last prompt
        self._context = context

    @property
    def last_checkpoint(self) -> int:
        return self.checkpoints[-1].position if self.checkpoints else 0

    def sequences(self) -> list[Sequence]:
        return [*(checkpoint.sequence for checkpoint in self.checkpoints), self.sequence]

    def reachable(self, limit: int) -> int:
        """The greatest length up to `limit` that it can have without evaluating anything."""
        if len(self.tokens) <= limit:
            return len(self.tokens)
        earlier = up_to(self.checkpoints, limit)
        return earlier[-1].position if earlier else 0

    def resume(self, source: "Branch", limit: int) -> None:
        """Becomes `source`, which may be itself, at its last checkpoint up to `limit`."""
        if source is self and len(self.tokens) <= limit:
            return
        earlier = up_to(source.checkpoints, limit)
        if earlier:
            sequence = self._fork(earlier[-1].sequence, parked=False)
        else:
            sequence = self._context.open(self.limits.types)
        self.replace(sequence, source.tokens[: earlier[-1].position if earlier else 0], earlier)

    def replace(self, sequence: Sequence, tokens: list[int], checkpoints: Checkpoints) -> None:
        self.sequence, self.tokens, self.checkpoints = sequence, tokens, checkpoints

    def clear(self) -> None:
        self.replace(self._context.open(self.limits.types), [], ())

    def add_checkpoint(self, *, parked: bool, is_fork: bool = False) -> None:
        self.keep_fewer_checkpoints(self.limits.n_checkpoints)
        copy = self._fork(self.sequence, parked=parked)
        self.checkpoints = (*self.checkpoints, Checkpoint(len(self.tokens), copy, is_fork))

    def keep_fewer_checkpoints(self, than: int) -> None:
        needed = (self.landmarks.system, self.landmarks.turn, self.landmarks.reply)
        self.checkpoints = with_room(self.checkpoints, than, len(self.tokens), needed)

    def sync(self) -> None:
        """Forgets the tokens that the sequence has lost, to a failed step or as wrong drafts."""
        length = self._context.length(self.sequence)
        self.replace(self.sequence, self.tokens[:length], up_to(self.checkpoints, length))

    def _fork(self, sequence: Sequence, *, parked: bool) -> Sequence:
        try:
            return self._context.fork(sequence, parked=parked)
        except OutOfMemoryError:
            if parked:
                raise
            return self._context.fork(sequence, parked=True)


def check_room(n_tokens: int, n_ctx: int) -> None:
    if n_tokens > n_ctx:
        error = ContextFullError(
            f"The context is full: {n_tokens:,} tokens do not fit in {n_ctx:,}. "
            "Raise n_ctx (-c), or shorten the text."
        )
        error.n_tokens, error.n_ctx = n_tokens, n_ctx
        raise error


def common_prefix(a: list[int], b: list[int], known: int = 0) -> int:
    """Lists compare faster than a loop runs, so it doubles its stride and then halves it."""
    limit, length, stride = min(len(a), len(b)), known, 16
    while length + stride <= limit and a[length : length + stride] == b[length : length + stride]:
        length += stride
        stride *= 2
    while stride := stride // 2:
        end = length + stride
        if end <= limit and a[length:end] == b[length:end]:
            length = end
    return length
