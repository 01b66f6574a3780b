"""Copies of a sequence at earlier lengths, as a recurrent state cannot be cut back."""

import bisect
from collections.abc import Collection
from typing import NamedTuple

from .._native import Sequence

# Most edits touch the last message, which has a checkpoint at each end, as has the reply's header.
RECENT = 4


class Checkpoint(NamedTuple):
    position: int
    sequence: Sequence  # it never changes, so branches share it
    is_fork: bool = False  # prompts have been seen to part ways here


Checkpoints = tuple[Checkpoint, ...]  # in order of position


def up_to(checkpoints: Checkpoints, position: int) -> Checkpoints:
    return checkpoints[: bisect.bisect_right(checkpoints, position, key=lambda c: c.position)]


def with_room(
    checkpoints: Checkpoints, capacity: int, newest: int, needed: Collection[int] = ()
) -> Checkpoints:
    """Fewer than `capacity`: the recent, then forks and the `needed`, then an even spread."""
    kept = list(checkpoints)
    while len(kept) >= capacity:
        positions = [0, *(checkpoint.position for checkpoint in kept), newest]
        losses = [
            (each.is_fork or each.position in needed, positions[i + 2] - positions[i])
            for i, each in enumerate(kept)
        ]
        candidates = losses[: len(kept) - min(RECENT - 1, capacity // 2)]
        del kept[candidates.index(min(candidates))]
    return tuple(kept)


def thinned(
    checkpoints: Checkpoints, marks: Collection[int], length: int, interval: int
) -> Checkpoints:
    """Those at `marks`, and only as many others as keep every gap within `interval`."""
    kept: list[Checkpoint] = []
    positions = [*(checkpoint.position for checkpoint in checkpoints), length]
    for checkpoint, following in zip(checkpoints, positions[1:], strict=True):
        previous = kept[-1].position if kept else 0
        if checkpoint.position in marks or following - previous > interval:
            kept.append(checkpoint)
    return tuple(kept)
