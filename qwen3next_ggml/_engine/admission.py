"""Which requests run: those for which there is a place and memory, in the order of their coming."""

import collections
import functools
import time
from collections.abc import Callable, Collection
from typing import TypeVar

from .._native import Context, OutOfMemoryError, OutOfRamError
from ..errors import Error
from .branch import Branch, common_prefix
from .cache import Match, PrefixCache
from .checkpoints import thinned
from .completion import Completion
from .marks import WORTH_A_CHECKPOINT
from .requests import Request

_T = TypeVar("_T")


class Admission:
    """Any thread may append to `waiting`. All else belongs to the one whose turn it is."""

    def __init__(self, context: Context, cache: PrefixCache, n_parallel: int) -> None:
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[Request, None] = {}  # the oldest first
        self._context = context
        self._cache = cache
        self._n_parallel = n_parallel
        self._full_at: int | None = None  # so many running left no memory for another

    def busy(self) -> dict[Branch, None]:
        """The branches of running requests, and of those that have been set aside."""
        requests = [*self.running, *self.waiting.copy()]
        return {request.branch: None for request in requests if request.start is not None}

    def ready(self) -> list[Request]:
        """The next step's. It waits for owners that are about to digest, or it would lose them."""
        ready = []
        for request in self.running:
            # First, as an owner that ends it lets go afterwards.
            is_held = request.digested < request.awaited
            if request.is_over or not request.caller.is_present:
                continue
            if is_held:
                return []
            if not (request.progress and request.has_report):
                ready.append(request)
        if len(ready) > 1:
            if len({request.limits.types for request in ready}) > 1:
                # A step has one pair of KV types. The request that ran least recently chooses it.
                types = min(ready, key=lambda request: request.last_step).limits.types
                ready = [request for request in ready if request.limits.types == types]
            if len(ready) > self._n_parallel:
                del ready[max(self._n_parallel, *(request.width for request in ready)) :]
        return ready

    def admit(self) -> bool:
        """Returns whether anything changed."""
        active = [request for request in self.running if request.caller.is_present]
        deferred: list[Request] = []
        has_changed = False
        if self._full_at is not None and len(active) < self._full_at:
            self._full_at = None
        for request in self.waiting.copy():
            if request.is_over or request in self.running:
                self._drop(request)
            elif request.caller.is_present:
                width = max(request.width, self._n_parallel)
                if self._full_at is not None or len(active) + len(deferred) >= width:
                    break
                if self._try_to_start(request, active, deferred):
                    has_changed = True
        return has_changed

    def retire(self) -> bool:
        over = [request for request in self.running if request.is_over]
        if not over:
            return False
        for request in over:
            self._release(request)
            del self.running[request]
        if any(not request.pinned for request in over):
            self._cache.trim(self.busy())
        return True

    def fail(self, request: Request, error: Exception) -> None:
        request.cancel(error)
        request.caller.news.append(request)

    def relieve(self, members: list[Request], error: OutOfMemoryError) -> None:
        """After a step of these found too little memory. Only one that is alone can fail."""
        rivals = [each for each in self.running if each in members or each.caller.is_present]
        if self._make_room(error, [request.branch for request in rivals], may_wait=False):
            return
        if len(rivals) == 1:
            self.fail(members[0], error)
            return
        self._set_aside(youngest := rivals[-1])
        self._requeue(youngest)
        self._full_at = len(rivals) - 1

    def with_room(
        self, work: Callable[[], _T], needed: Collection[Branch] = (), may_wait: bool = False
    ) -> _T:
        """Work that may wait for running requests to end costs no reply its state."""
        while True:
            try:
                return work()
            except OutOfMemoryError as error:
                if not self._make_room(error, needed, may_wait):
                    raise

    def _make_room(
        self, error: OutOfMemoryError, needed: Collection[Branch], may_wait: bool
    ) -> bool:
        def last_resort() -> bool:
            return not may_wait and self._clear_a_reply(needed)

        is_ram_full = isinstance(error, OutOfRamError)
        return self._cache.make_room(self.busy(), needed, is_ram_full, last_resort)

    def _clear_a_reply(self, needed: Collection[Branch]) -> bool:
        """It will wait for room, and then evaluate its tokens again."""
        for request in reversed([*self.running, *self.waiting.copy()]):
            if request.start is None or request.pinned or request.branch in needed:
                continue
            if any(self._context.usage([request.branch.sequence])):
                request.end_streak()
                request.branch.clear()
                if request in self.running:
                    self._requeue(request)
                return True
        return False

    def _requeue(self, request: Request) -> None:
        self.waiting.appendleft(request)
        del self.running[request]

    def _try_to_start(
        self, request: Request, active: list[Request], deferred: list[Request]
    ) -> bool:
        began = time.perf_counter()
        try:
            if request.start is None and not self._attach(request, [*active, *deferred]):
                deferred.append(request)
                return False
            branch = request.branch
            if (n_tokens := request.end - len(branch.tokens)) > 1 or not request.pinned:
                needed = [branch, *(other.branch for other in active)]
                reserve = functools.partial(self._context.reserve, branch.sequence, n_tokens)
                self.with_room(reserve, needed, may_wait=bool(active))
        except (Error, ValueError) as error:
            if isinstance(error, OutOfMemoryError) and active:
                if request.start is not None:
                    self._set_aside(request)
                self._full_at = len(active)
                return False
            self.fail(request, error)
            self._drop(request)
            return True
        request.seconds += time.perf_counter() - began
        request.caller.news.append(request)
        self.running[request] = None
        self.waiting.remove(request)
        active.append(request)
        return True

    def _attach(self, request: Request, others: list[Request]) -> bool:
        """Gives it a branch, unless another request is about to evaluate more of its prompt."""
        if not isinstance(request, Completion):
            assert request.pinned
            start = len(request.pinned.tokens)
            request.branch, request.position, request.start = request.pinned, start, start
            return True
        prompt, landmarks, fork = request.tokens, request.generation.landmarks, 0
        if request.pinned:
            branch = request.pinned
            common = min(common_prefix(branch.tokens, prompt), len(prompt) - 1)
            self.with_room(lambda: branch.resume(branch, common), may_wait=bool(others))
        else:
            match = self._cache.find(prompt, landmarks, self.busy())
            if any(_will_serve(other, request, match) for other in others):
                return False
            check_out = functools.partial(self._cache.check_out, match, request.limits)
            branch = self.with_room(check_out, may_wait=bool(others))
            if not match.continues and match.common - match.position > WORTH_A_CHECKPOINT:
                fork = match.common
        forks = [checkpoint.position for checkpoint in branch.checkpoints if checkpoint.is_fork]
        start, fork = len(branch.tokens), fork or max(forks, default=0)
        request.forks = {*request.forks, fork}
        request.marks = {*landmarks.marks(fork, start), *request.forks}
        branch.checkpoints = thinned(
            branch.checkpoints, request.marks, start, branch.limits.interval
        )
        branch.landmarks = landmarks
        request.branch, request.position, request.start = branch, start, start
        return True

    def _set_aside(self, request: Request) -> None:
        """Moves it to RAM. If that is full too, it will evaluate its tokens again."""
        request.end_streak()
        branch = request.branch
        try:
            self._context.park(branch.sequence)
        except OutOfMemoryError:
            if not request.pinned:
                branch.resume(branch, 0)

    def _drop(self, request: Request) -> None:
        if request.start is not None and request not in self.running:
            self._release(request)
        self.waiting.remove(request)

    def _release(self, request: Request) -> None:
        request.end_streak()
        if request.is_cut_short:
            request.branch.sync()
        if not request.pinned:
            self._cache.touch(request.branch)


def _will_serve(other: Request, request: Completion, match: Match) -> bool:
    """Whether `other` will leave a better checkpoint for the request. It may be asked to."""
    position = len(other.branch.tokens) if other.start is not None else 0
    if not isinstance(other, Completion) or other.pinned or not other.limits.n_checkpoints:
        return False
    if position >= other.prompt_end:
        return False
    common = min(common_prefix(other.tokens, request.tokens), request.prompt_end - 1)
    common = min(common, other.prompt_end - 1)
    ahead = [mark for mark in {*other.marks, *other.forks} if position <= mark <= common]
    best = max([match.position, *(mark for mark in ahead if mark > other.last_mark)])
    if common - best > WORTH_A_CHECKPOINT and common > max(position, other.last_mark):
        other.marks, other.forks = {*other.marks, common}, {*other.forks, common}
        best = common
    return best > match.position
