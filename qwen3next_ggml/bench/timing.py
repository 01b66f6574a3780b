"""The timed loop. It does llama-bench's work, and is the same code for both engines."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from . import locality, memory
from .cases import Case, Effort, Run

Tokens = NDArray[np.int32]

_WARM_UP_STEPS = 4  # llama.cpp captures its CUDA graph only once a step has repeated


class Sequences(Protocol):
    """The sequences of one context."""

    def decode(self, tokens: Tokens) -> None:
        """Append a batch to the first sequence, and bring its last logits to the host."""

    def generate(self, steps: Tokens, stepped: Callable[[], object]) -> None:
        """Append each row's tokens to the sequences, and report when their logits arrive."""

    def wait(self) -> None: ...
    def clear(self) -> None: ...
    def snapshot(self) -> NDArray[np.uint8]: ...
    def restore(self, state: NDArray[np.uint8]) -> None: ...
    def close(self) -> None: ...


S = TypeVar("S", bound=Sequences)


class Timer(Generic[S]):
    """One loaded model, in the process that measures it."""

    n_vocab: int

    def __init__(self, case: Case, snapshots: Path):
        self._snapshots = snapshots
        self._free_at_start = self.free_gpu_bytes()
        start = time.perf_counter_ns()
        self.load(case)
        self._load_time = time.perf_counter_ns() - start
        self._cold = True

    def load(self, case: Case) -> None:
        raise NotImplementedError

    def open(self, case: Case) -> S:
        raise NotImplementedError

    def free_gpu_bytes(self) -> int:
        raise NotImplementedError

    def settled(self, sequences: S) -> None:
        """The warm-up is over."""

    def annotate(self, run: Run, case: Case, sequences: S) -> None:
        """Add what only this engine knows."""

    def measure(self, case: Case, effort: Effort) -> Run:
        run = Run(load_time=self._load_time)
        memory.reset_peak()
        with self.prepared(case, effort) as (sequences, repeat):
            while len(run.samples) < effort.repetitions:
                repeat(run, case.n_gen)
                # The first pass over a mapped model is too slow to stand alone.
                cold, self._cold = self._cold, False
                if not cold and sum(run.samples) > effort.enough_seconds * 1e9:
                    break
            run.peak_bytes = memory.peak_bytes()
            run.gpu_bytes = max(self._free_at_start - self.free_gpu_bytes(), 0)
            self.annotate(run, case, sequences)
        return run

    @contextlib.contextmanager
    def prepared(
        self, case: Case, effort: Effort
    ) -> Iterator[tuple[S, Callable[[Run, int], None]]]:
        """A warm context, and a function that adds a repetition with so many steps to a run."""
        random = np.random.default_rng(effort.seed)

        def draw(*shape: int) -> Tokens:
            return locality.draw(random, self.n_vocab, case.locality, *shape)

        with contextlib.closing(self.open(case)) as sequences:
            state = self._reach_depth(sequences, case) if case.n_depth else None

            def repeat(run: Run, n_gen: int) -> None:
                sequences.clear()
                if state is not None:
                    sequences.restore(state)
                _time(run, sequences, draw(case.n_prompt), draw(n_gen, case.n_seqs), case.batch)

            time.sleep(effort.delay)
            if effort.warm_up:
                repeat(Run(), min(case.n_gen, _WARM_UP_STEPS))
            if locality.EXPONENTS.get(case.locality) and case.n_gen:
                for _ in range(0, locality.SETTLING_TOKENS, case.n_gen):
                    repeat(Run(), case.n_gen)
            self.settled(sequences)
            yield sequences, repeat

    def _reach_depth(self, sequences: S, case: Case) -> NDArray[np.uint8]:
        """The state after `n_depth` tokens. It goes through a file, so later loads reuse it."""
        layout = case.type_k, case.type_v, case.flash_attn == "off", case.n_seqs
        key = repr((type(self).__name__, case.model, case.n_depth, layout))
        path = self._snapshots / hashlib.sha256(key.encode()).hexdigest()
        if path.exists():
            return np.fromfile(path, np.uint8)
        random = np.random.default_rng([case.n_depth, 1])
        _feed(
            sequences, random.integers(self.n_vocab, size=case.n_depth, dtype=np.int32), case.batch
        )
        state = sequences.snapshot()
        partial = path.with_suffix(".partial")
        try:
            state.tofile(partial)
            partial.rename(path)
        except OSError:  # a full disk only costs time
            partial.unlink(missing_ok=True)
        return state


def _feed(sequences: Sequences, prompt: Tokens, batch: int) -> None:
    for start in range(0, len(prompt), batch):
        sequences.decode(prompt[start : start + batch])
    sequences.wait()


def _time(run: Run, sequences: Sequences, prompt: Tokens, steps: Tokens, batch: int) -> None:
    start = time.perf_counter_ns()
    _feed(sequences, prompt, batch)
    ends = [time.perf_counter_ns()]
    sequences.generate(steps, lambda: ends.append(time.perf_counter_ns()))
    run.samples.append(ends[-1] - start)
    run.first_tokens.append(ends[0 if len(prompt) else 1] - start)
    run.steps.extend(np.diff(ends).tolist())
