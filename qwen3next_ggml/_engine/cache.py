"""The prefix cache: the branches that requests have left, and the memory that they may take.

Branches share the checkpoints and the KV pages of their common prefixes, which makes them a tree.
"""

import contextlib
import weakref
from collections.abc import Callable, Collection
from typing import NamedTuple

from .._native import Context, OutOfMemoryError, Sequence
from .branch import Branch, Limits, common_prefix
from .checkpoints import up_to
from .marks import Landmarks

MAX_BRANCHES = 256  # bounds a search; a real model's budget holds fewer


class Match(NamedTuple):
    position: int = 0  # at which the prompt can resume
    continues: bool = False  # the branch's conversation, so it may take the branch over
    common: int = 0
    branch: Branch | None = None


class PrefixCache:
    """`busy` are the branches of running requests. Sessions pin theirs, outside the budget.

    Idle state stays on the devices while the pool there is under `spare_device_bytes`.
    """

    def __init__(self, context: Context, budget: int, spare_device_bytes: int) -> None:
        self.budget = budget
        self.held_bytes = 0  # as last counted
        self.pinned: weakref.WeakSet[Branch] = weakref.WeakSet()
        self._context = context
        self._spare_device_bytes = spare_device_bytes
        self._branches: dict[Branch, None] = {}  # the least recently used first

    def find(self, prompt: list[int], marks: Landmarks, busy: Collection[Branch]) -> Match:
        """The best branch to start from, with the longest prefix that any has in common."""
        best, longest = Match(), 0
        on_path: set[Sequence] = set()  # so that a shared prefix is compared once
        for branch in self._branches:
            known = max(
                (c.position for c in branch.checkpoints if c.sequence in on_path), default=0
            )
            common = min(common_prefix(branch.tokens, prompt, known), len(prompt) - 1)
            earlier = up_to(branch.checkpoints, common)
            on_path.update(checkpoint.sequence for checkpoint in earlier)
            longest = max(longest, common)
            is_next = common == len(branch.tokens) or marks.follow(branch.landmarks, common)
            if is_next and branch not in busy:
                match = Match(branch.reachable(common), True, common, branch)
            else:
                match = Match(earlier[-1].position if earlier else 0, False, common, branch)
            if match.position and match[:3] >= best[:3]:
                best = match
        return best if best.continues else best._replace(common=longest)

    def check_out(self, match: Match, limits: Limits) -> Branch:
        source = match.branch
        branch = source if source and match.continues else Branch(self._context, limits)
        if source:
            branch.resume(source, match.position)
        self.touch(branch)
        return branch

    def touch(self, branch: Branch) -> None:
        self._branches[branch] = self._branches.pop(branch, None)

    def clear(self) -> None:
        self._branches.clear()

    def add_checkpoint(self, branch: Branch, busy: Collection[Branch], is_fork: bool) -> None:
        """One for which there is no room is skipped."""
        size = self._context.info.state_bytes
        if branch in self.pinned or self._evict_to(self.budget - size, busy):
            parked = self._context.usage().device_bytes + size > self._spare_device_bytes
            with contextlib.suppress(OutOfMemoryError):
                branch.add_checkpoint(parked=parked, is_fork=is_fork)

    def trim(self, busy: Collection[Branch]) -> None:
        """Returns to its budget, and leaves the devices their room."""
        while len(self._branches) > MAX_BRANCHES + len(busy):
            self._evict(busy)
        self._evict_to(self.budget, busy)
        for branch in self._idle(busy)[:-1]:
            if self._context.usage().device_bytes <= self._spare_device_bytes:
                break
            self._park(branch.sequences())
        self.held_bytes = self._count(busy)

    def make_room(
        self,
        busy: Collection[Branch],
        needed: Collection[Branch],
        is_ram_full: bool,
        last_resort: Callable[[], bool],
    ) -> bool:
        """Frees some memory if it can, but leaves the `needed` branches where they are."""
        before = self._context.usage().device_bytes
        idle_sessions = [branch for branch in self.pinned if branch not in busy]
        for branch in [] if is_ram_full else [*self._idle(busy), *idle_sessions, *busy]:
            is_ram_full |= not self._park(branch.sequences()[: -1 if branch in needed else None])
            if self._context.usage().device_bytes < before:
                return True
        if not is_ram_full:
            # Evicting is unlikely to help. So it is for a lone request, which cannot wait instead.
            return len(needed) <= 1 and self._evict(busy)
        return self._evict(busy) or _drop_a_checkpoint([*idle_sessions, *busy]) or last_resort()

    def _idle(self, busy: Collection[Branch]) -> list[Branch]:
        return [branch for branch in self._branches if branch not in busy]

    def _park(self, sequences: list[Sequence]) -> bool:
        try:
            for sequence in sequences:
                self._context.park(sequence)
        except OutOfMemoryError:
            return False
        return True

    def _count(self, busy: Collection[Branch]) -> int:
        """The bytes that would be freed if it were emptied."""
        theirs = [sequence for branch in self.pinned for sequence in branch.sequences()]
        theirs += [branch.sequence for branch in busy]
        return sum(self._context.usage()) - sum(self._context.usage(theirs))

    def _evict_to(self, budget: int, busy: Collection[Branch]) -> bool:
        while sum(self._context.usage()) > budget and self._count(busy) > budget:
            if not self._evict(busy):
                return False
        return True

    def _evict(self, busy: Collection[Branch]) -> bool:
        """Drops the least recently used idle branch. The last one goes a checkpoint at a time."""
        idle = self._idle(busy)
        if len(idle) > 1 or (idle and not _drop_a_checkpoint(idle)):
            idle[0].clear()  # a finished request may still refer to it
            del self._branches[idle[0]]
        return bool(idle)


def _drop_a_checkpoint(branches: list[Branch]) -> bool:
    """From the branch that has most."""
    richest = max(branches, key=lambda branch: len(branch.checkpoints), default=None)
    if not richest or not richest.checkpoints:
        return False
    richest.keep_fewer_checkpoints(len(richest.checkpoints))
    return True
