"""Many replies at once, a token of each in every step."""

import itertools
import time
from collections.abc import Iterator, Sequence

from .generation import Generation
from .sequence import TokenSequence, common_prefix


def run_batch(generations: Sequence[Generation], prompts: TokenSequence) -> None:
    """Runs them all to their ends.

    `prompts` is the last slot of a context. It evaluates each prompt, which is then copied to an
    earlier slot. A step takes adjacent slots, so those in use are always the first ones.
    """
    context, width = prompts.context, prompts.slot
    waiting = _start_each(generations, prompts)
    active: list[Generation] = []
    for generation in itertools.islice(waiting, width):
        context.copy(prompts.slot, len(active))
        active.append(generation)

    while active:
        began = time.perf_counter()
        tokens = [generation.tokens[-1] for generation in active]
        context.eval(tokens, n_seqs=len(active), n_candidates=active[0].n_candidates)
        for row, generation in enumerate(active):
            generation.sample(context, row)
        seconds = time.perf_counter() - began

        # From the end, so that the sequence which fills a hole is never a finished one.
        for slot in reversed(range(len(active))):
            active[slot].decode_seconds += seconds
            if not active[slot].finish_reason:
                continue
            if admitted := next(waiting, None):
                context.copy(prompts.slot, slot)
                active[slot] = admitted
                continue
            last = active.pop()
            if slot < len(active):
                context.copy(len(active), slot)
                active[slot] = last


def _start_each(generations: Sequence[Generation], prompts: TokenSequence) -> Iterator[Generation]:
    """Yields each one that needs more than its first token, while `prompts` holds its prompt.

    In sorted order the prompts are a depth-first walk of their prefix tree, so checkpoints at its
    forks let every shared prefix be evaluated once.
    """
    ordered = sorted(generations, key=lambda generation: generation.prompt)
    # The forks on a prompt's path that later prompts leave by; it shares less with each of them.
    forks: list[list[int]] = [[]]
    for later, earlier in itertools.pairwise(reversed(ordered)):
        shared = common_prefix(earlier.prompt, later.prompt[:-1])
        forks.append([*(fork for fork in forks[-1] if fork < shared), shared])
    for generation, marks in zip(ordered, reversed(forks), strict=True):
        generation.start(prompts, marks)
        if not generation.finish_reason:
            yield generation
