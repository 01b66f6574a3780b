"""The one thread that steps the scheduler, and the jobs through which the event loop follows it."""

import asyncio
import collections
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from .._engine.events import Event
from .._engine.generation import Generation
from ..model import Model
from .errors import ApiError

# The event loop makes a chunk's text and writes it while the next step runs. That takes the GIL, so
# the tokens of steps this close together share a chunk. A reply's first and last never wait.
CHUNK_SECONDS = 0.01


class Job:
    """A request's generations. `changed` is set when one ends, or a stream's chunk is due."""

    def __init__(self, generations: Sequence[Generation], streamed: bool) -> None:
        self.generations = generations
        self.streamed = streamed
        self.changed = asyncio.Event()
        self.started = False
        self.ended: collections.deque[Generation] = collections.deque()
        self.error: BaseException | None = None


class Worker:
    """Runs within a `with` block. Only the event loop calls its methods."""

    def __init__(self, model: Model, max_queue: int) -> None:
        self._scheduler = model.scheduler
        self._capacity = model.n_parallel + max_queue
        self._jobs: dict[Generation, Job] = {}
        self._thread = threading.Thread(target=self._run, name="qwen3next-worker")
        self._has_work = threading.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._refusing = False
        self._next_chunk = 0.0

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *exception: object) -> None:
        self._refusing = True
        self._has_work.set()
        self._thread.join()

    def usage(self) -> tuple[int, int, int]:
        """The requests that run and that wait, and the bytes of the prefix cache."""
        return self._scheduler.usage()

    def check_room(self, count: int) -> None:
        if self._refusing:
            raise _stopping()
        if count > self._capacity:
            raise ApiError(f"The request has {count} replies, and the limit is {self._capacity}.")
        if len(self._jobs) + count > self._capacity:
            raise ApiError(
                f"The server is busy: it holds at most {self._capacity} replies, running or "
                "waiting (see -np and --max-queue). Try again shortly.",
                429,
            )

    def submit(self, job: Job) -> None:
        self.check_room(len(job.generations))
        self._loop = asyncio.get_running_loop()
        for generation in job.generations:
            self._jobs[generation], generation.is_watched = job, False
            self._scheduler.submit(generation)
        self._has_work.set()

    def take_events(self, generation: Generation) -> list[Event]:
        self._scheduler.read(generation)
        events = generation.events
        return [events.popleft() for _ in range(len(events))]

    def cancel(self, job: Job) -> None:
        """Frees the places of the generations that have not ended."""
        for generation in job.generations:
            if self._jobs.pop(generation, None):
                self._scheduler.cancel(generation)
                self._has_work.set()

    def refuse_all(self) -> None:
        """Ends every job, and takes no more."""
        self._refusing = True
        _wake(self._fail_all(_stopping()))

    def _run(self) -> None:
        while not self._refusing:
            if self._scheduler.is_idle:
                self._has_work.wait()
                self._has_work.clear()
                continue
            try:
                urgent = self._step()
            except Exception as error:  # the thread must outlive it, or later requests would hang
                urgent = self._fail_all(error)
            if urgent:
                self._on_loop(_wake, urgent)
            self._after_step()

    def _after_step(self) -> bool:
        """Calls for a chunk if one is due. Returns whether to stop."""
        if (now := time.monotonic()) >= self._next_chunk:
            self._next_chunk = now + CHUNK_SECONDS
            self._on_loop(self._wake_streams)
        return self._refusing

    def _on_loop(self, function: Callable[..., None], *arguments: object) -> None:
        if self._loop and not self._refusing:
            self._loop.call_soon_threadsafe(function, *arguments)

    def _wake_streams(self) -> None:
        jobs = self._jobs.copy().items()
        _wake(job for generation, job in jobs if job.streamed and generation.tokens)

    def _step(self) -> set[Job]:
        """Returns the jobs whose news should not wait for the next chunk."""
        urgent = set()
        for generation in self._scheduler.step(self._after_step):
            if not (job := self._jobs.get(generation)):
                continue
            if generation.finish_reason or generation.error:
                self._jobs.pop(generation, None)
                job.error = job.error or generation.error
                job.ended.append(generation)
                urgent.add(job)
            elif job.streamed and not job.started:
                job.started = True
                urgent.add(job)
        return urgent

    def _fail_all(self, error: BaseException) -> set[Job]:
        jobs = set(self._jobs.copy().values())
        for job in jobs:
            job.error = error
            self.cancel(job)
        return jobs


def _wake(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job.changed.set()


def _stopping() -> ApiError:
    return ApiError("The server is shutting down.", 503)
