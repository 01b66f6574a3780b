"""Requests that advance whether or not anyone reads them, for a server's one worker thread."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from .completion import Completion
from .generation import Generation
from .requests import Request
from .scheduler import Scheduler
from .turns import Caller


class Load(NamedTuple):
    running: int
    waiting: int
    cache_bytes: int


class Service:
    """One thread calls `step`. The other methods are quick, and any thread may call them."""

    def __init__(
        self, scheduler: Scheduler, completion: Callable[[Generation], Completion]
    ) -> None:
        self._scheduler = scheduler
        self._completion = completion
        self._caller = Caller()
        self._requests: dict[Generation, Completion] = {}

    @property
    def is_idle(self) -> bool:
        return not self._requests and not self._caller.news

    def submit(self, generation: Generation) -> None:
        self._requests[generation] = request = self._completion(generation)
        self._scheduler.submit(request, self._caller)

    def cancel(self, generation: Generation) -> None:
        if request := self._requests.pop(generation, None):
            request.cancel()
            request.count_unread()
            self._caller.news.append(request)

    def read(self, generation: Generation) -> None:
        """Brings the text of one that is not watched up to date, while the next step runs."""
        if request := self._requests.get(generation):
            request.read_unread()

    def step(self, looks_up: Callable[[], bool] = lambda: True) -> list[Generation]:
        """Runs until there is news, or `looks_up`, which is called after steps without any.

        Returns those with news that have events, a `finish_reason` or an `error`.
        """
        changed, n_steps = [], self._scheduler.n_steps
        self._caller.looks_up = looks_up

        def has_moved(news: Collection[Request]) -> bool:
            return bool(news) or self.is_idle or (self._scheduler.n_steps > n_steps and looks_up())

        for request in self._scheduler.run(self._caller, has_moved):
            assert isinstance(request, Completion)
            generation = request.generation
            if request.is_done:
                generation.error = request.error
                if self._requests.pop(generation, None):
                    changed.append(generation)
            elif generation.events:
                changed.append(generation)
        if self.is_idle:
            self._scheduler.settle()
        return changed

    def usage(self) -> Load:
        requests = list(self._requests.values())
        n_running = sum(request in self._scheduler.queue.running for request in requests)
        return Load(n_running, len(requests) - n_running, self._scheduler.cache.held_bytes)
