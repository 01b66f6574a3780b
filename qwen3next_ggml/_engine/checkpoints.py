"""Copies of the recurrent state, which unlike a KV cache cannot be cut back."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native import allocate

State = NDArray[np.uint8]

# Most edits touch the last message, which has a checkpoint at each end, as has the reply's header.
RECENT = 4


class Checkpoint(NamedTuple):
    position: int
    state: State


class Checkpoints:
    """Checkpoints in order of position, in at most `budget` bytes."""

    def __init__(self, state_bytes: int, budget: int) -> None:
        self.capacity = budget // max(state_bytes, 1)
        self.kept: list[Checkpoint] = []
        self._state_bytes = state_bytes
        self._spare: list[State] = []  # filling fresh pages takes longer than the copy itself

    @property
    def last_position(self) -> int:
        return self.kept[-1].position if self.kept else 0

    def add(self, position: int, fill: Callable[[State], object]) -> None:
        """Adds one after all the others; `fill` writes its state."""
        if not self.capacity or position <= self.last_position:
            return
        if len(self.kept) == self.capacity:
            self._spare.append(self.kept.pop(self._least_missed(position)).state)
        state = self._spare.pop() if self._spare else allocate(self._state_bytes, np.uint8)
        fill(state)
        self.kept.append(Checkpoint(position, state))

    def nearest(self, position: int) -> Checkpoint | None:
        """The last one at or before `position`."""
        index = bisect.bisect_right(self.kept, position, key=lambda kept: kept.position)
        return self.kept[index - 1] if index else None

    def drop_after(self, position: int) -> None:
        while self.last_position > position:
            self._spare.append(self.kept.pop().state)

    def clear(self) -> None:
        """Drops them all and frees their memory."""
        self.kept.clear()
        self._spare.clear()

    def _least_missed(self, newest: int) -> int:
        """The index of the one whose loss opens the smallest gap, the recent ones apart."""
        positions = [0, *(kept.position for kept in self.kept), newest]
        candidates = range(self.capacity - min(RECENT - 1, self.capacity // 2))
        return min(candidates, key=lambda index: positions[index + 2] - positions[index])
