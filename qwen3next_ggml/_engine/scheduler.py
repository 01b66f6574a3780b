"""Admits requests, and decides what goes into each step."""

import copy
import time
from collections.abc import Callable, Collection
from typing import TypeVar

from .._native import MAX_DRAFTS, Context, OutOfMemoryError, Span, SpanResult
from ..errors import Error
from .admission import Admission
from .branch import Branch, Limits
from .cache import PrefixCache
from .drafts import MAX_SEQUENCES
from .requests import Request
from .turns import Caller, Turns

_T = TypeVar("_T")

SHORT_SPAN = MAX_DRAFTS + 1  # takes the kernels of decoding
MAX_ROWS = 1 << 15  # in a native step
OLDEST_FIRST = 4  # in one step of so many, or a flow of short prompts would starve a long one

_Member = tuple[Request, int, Span]  # with the position at which the span begins


class Scheduler:
    """`piece_tokens` is as much of a prompt as a step reads while other requests are decoding."""

    def __init__(
        self, context: Context, cache: PrefixCache, n_parallel: int, piece_tokens: int
    ) -> None:
        self.context = context
        self.cache = cache
        self.queue = Admission(context, cache, n_parallel)
        self.n_steps = 0
        self._piece_tokens = piece_tokens
        self._n_prompt_steps = 0
        self._n_short = 0  # spans in the last step
        self._turns = Turns()
        self._in_flight: tuple[list[_Member], list[SpanResult]] | None = None

    def submit(self, request: Request, caller: Caller) -> None:
        request.caller = caller
        self.queue.waiting.append(request)
        caller.news.append(request)

    def run(
        self, caller: Caller, until: Callable[[Collection[Request]], bool]
    ) -> Collection[Request]:
        """Advances the caller's requests, with everyone else's, until it is content with those that
        have had news since it was last asked. Returns them.
        """
        heard: dict[Request, None] = {}
        reports: list[Request] = []

        def is_done() -> bool:
            if self.context.closed:
                raise ValueError("the model is closed")
            self._hear(caller, heard)
            reports[:] = [request for request in heard if request.has_report]
            if reports or until(heard):
                return True
            heard.clear()
            return False

        while True:
            self._turns.attend(caller, is_done, lambda: self._step(caller, heard))
            if not reports:
                return heard
            for request in reports:
                request.report()

    def finish(self, *requests: Request) -> None:
        """Runs them to their ends."""
        caller = Caller()
        try:
            for request in requests:
                self.submit(request, caller)
            self.run(caller, lambda _: all(each.is_done or each.error for each in requests))
        except BaseException:
            for request in requests:
                request.cancel()
            raise
        for request in requests:
            if request.error:
                raise request.error

    def alone(self, work: Callable[[], _T]) -> _T:
        """Runs `work` between two steps, making room as often as it runs out of memory."""

        def tidily() -> _T:
            if self.context.closed:
                raise ValueError("the model is closed")
            self._tidy()
            self._catch_up()
            result = self.queue.with_room(work)
            self.context.collect()
            return result

        if not self._turns.is_mine():
            return self._turns.alone(tidily)
        # A finalizer or a signal handler has broken into this thread's turn, which will go on.
        if self._in_flight and self._in_flight[1][0].evaluated:
            self._land()
        self._catch_up()
        return work()

    def settle(self) -> None:
        """Waits for the step under way, and retires the requests that are over."""
        self.alone(lambda: None)

    def pin(self, limits: Limits) -> Branch:
        """A branch for a session, outside the cache. It lasts as long as anything refers to it."""

        def pin() -> Branch:
            self.cache.pinned.add(branch := Branch(self.context, limits))
            return branch

        return self.alone(pin)

    def close(self) -> None:
        def close() -> None:
            self.cache.clear()
            self.context.close()

        self._turns.alone(close)

    def _hear(self, caller: Caller, heard: dict[Request, None]) -> None:
        while caller.news:
            request = caller.news.popleft()
            request.digest(self.context)
            heard[request] = None

    def _catch_up(self) -> None:
        for request in self.queue.running:
            if streak := request.streak:
                request.catch_up(streak.tokens)

    def _tidy(self) -> bool:
        """Finishes a step whose thread was interrupted, and retires the requests that are over."""
        if self._in_flight:
            self._land()
        return self.queue.retire()

    def _step(self, caller: Caller, heard: dict[Request, None]) -> bool:
        """Returns whether anything changed."""
        if self.context.closed:
            return True
        has_changed = self._tidy()
        if self.queue.waiting:
            has_changed |= self.queue.admit()
        ready = self.queue.ready()
        if not ready:
            return has_changed
        began = time.perf_counter()
        members = self._plan(ready, caller)
        try:
            self._evaluate(members, began)
            if members[0][0].streak and not caller.news:
                self._repeat(members, caller)
        except OutOfMemoryError as error:
            self._in_flight = None
            self.queue.relieve([request for request, _, _ in members], error)
        except (Error, ValueError) as error:
            for request, _, _ in members:
                self.queue.fail(request, copy.copy(error))
            self._in_flight = None
        self._hear(caller, heard)
        self.queue.retire()
        return True

    def _plan(self, ready: list[Request], caller: Caller) -> list[_Member]:
        """Every short span, and of the prompts, those nearest to their ends."""
        short = [r for r in ready if r.streak or r.end - len(r.branch.tokens) <= SHORT_SPAN]
        if len(short) <= MAX_SEQUENCES < self._n_short:  # drafts may pay again
            for request in self.queue.running:
                request.end_streak()
        self._n_short = len(short)
        members = [self._member(request, MAX_ROWS, len(short), caller) for request in short]
        if len(short) == len(ready):
            return members
        prompts = [request for request in ready if request not in short]
        self._n_prompt_steps += 1
        if self._n_prompt_steps % OLDEST_FIRST:
            prompts.sort(key=lambda request: request.end - len(request.branch.tokens))
        budget = min(prompts[0].limits.n_ubatch, MAX_ROWS)
        if any(request.end > request.prompt_end for request in short):
            budget = min(budget, self._piece_tokens)
        # Products work in tiles of rows, so those of the short spans count too.
        budget = max(budget - sum(len(span.tokens) for _, _, span in members), budget // 2, 1)
        for request in prompts:
            _, _, span = member = self._member(request, budget, len(short), caller)
            members.append(member)
            if (budget := budget - len(span.tokens)) <= SHORT_SPAN:
                break
        return members

    def _member(self, request: Request, budget: int, n_decoding: int, caller: Caller) -> _Member:
        if streak := request.streak:
            return request, streak.advance(), streak.span
        branch, limits = request.branch, request.limits
        position = len(branch.tokens)
        last = max(branch.last_checkpoint, request.last_mark)
        is_due = position - last >= limits.interval or position in request.marks
        if is_due and position > last and limits.n_checkpoints:
            self.cache.add_checkpoint(branch, self.queue.busy(), position in request.forks)
            request.last_mark = position
        stop = min(request.next_stop(), position + budget)
        end = min(stop, request.end)
        span = request.span(end, stop - end, n_decoding, request.caller is caller)
        return request, position, span

    def _evaluate(self, members: list[_Member], began: float) -> None:
        results = self.context.new_results(len(members))
        self._in_flight = (members, results)
        self.context.eval([span for _, _, span in members], results)
        now = time.perf_counter()
        self.n_steps += 1
        for request, _, _ in members:
            request.seconds += now - began
            request.last_step = now
        if results[0].n_expert_uses:
            for request, _, _ in members:
                request.expert_uses += results[0].n_expert_uses
                request.expert_hits += results[0].n_expert_hits
        self._land()

    def _repeat(self, members: list[_Member], caller: Caller) -> None:
        """Runs the same step again, for as long as all are in streaks and nothing else happens."""
        if len(members) < len(self.queue.running):
            return
        while not (caller.news or self.queue.waiting or self._turns.is_wanted or caller.looks_up()):
            began = time.perf_counter()
            for index, (request, _, span) in enumerate(members):
                streak = request.streak
                if not streak or request.is_over or request.caller is not caller:
                    return
                members[index] = request, streak.advance(), span
            self._evaluate(members, began)

    def _land(self) -> None:
        for (request, position, span), result in zip(*self._in_flight or (), strict=True):
            try:
                if request.streak and request.streak.take(position, result):
                    continue
                if not result.evaluated:
                    request.end_streak()
                    request.branch.sync()
                elif not request.land(position, span, result, self.context):
                    continue
            except (Error, ValueError) as error:
                request.cancel(error)
            request.caller.news.append(request)
        self._in_flight = None
