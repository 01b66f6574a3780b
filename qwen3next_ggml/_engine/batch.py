"""Many replies for one caller, a window of them at a time."""

import collections
import itertools
from collections.abc import Callable, Generator, Mapping

from .branch import common_prefix
from .completion import Completion
from .generation import Generation
from .reply import Reply
from .requests import Request
from .scheduler import Scheduler
from .turns import Caller


def run_batch(
    scheduler: Scheduler,
    generations: Mapping[int, Generation],
    completion: Callable[[Generation], Completion],
    width: int,
) -> Generator[tuple[int, Reply | Exception], None, None]:
    """Yields each index with its reply or its error, as they finish."""
    waiting, caller = _with_forks(generations), Caller()
    running: dict[Request, int] = {}
    try:
        while waiting or running:
            while waiting and len(running) < width:
                index, forks = waiting.popleft()
                generations[index].is_watched = False
                request = completion(generations[index])
                request.forks, request.width = forks, width
                running[request] = index
                scheduler.submit(request, caller)
            heard = scheduler.run(caller, lambda news: any(request.is_done for request in news))
            for done in [request for request in heard if request.is_done and request in running]:
                index = running.pop(done)
                generations[index].events.clear()
                yield index, done.error or generations[index].reply()
    finally:
        for unfinished in running:
            unfinished.cancel()


def finished_replies(generations: Mapping[int, Generation], count: int) -> list[Reply | None]:
    done = {index: each.reply() for index, each in generations.items() if each.finish_reason}
    return [done.get(index) for index in range(count)]


def of_prompt(index: int, error: Exception) -> Exception:
    """The same error, saying whose it is."""
    error.args = (f"Prompt {index}: {error}",)
    error.index = index  # type: ignore[attr-defined]
    return error


def _with_forks(generations: Mapping[int, Generation]) -> collections.deque[tuple[int, list[int]]]:
    """The indices in order, each with the positions at which later prompts leave its own.

    In sorted order the prompts are a depth-first walk of their prefix tree, so checkpoints at its
    forks let every shared prefix be evaluated once.
    """
    order = sorted(generations, key=lambda index: generations[index].prompt)
    forks: list[list[int]] = [[]] if order else []
    for later, earlier in itertools.pairwise(generations[i].prompt for i in reversed(order)):
        shared = common_prefix(earlier, later[:-1])
        forks.append([*(fork for fork in forks[-1] if fork < shared), shared])
    return collections.deque(zip(order, reversed(forks), strict=True))
