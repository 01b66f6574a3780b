"""Times what Python adds to each step of decoding, for one sequence and for a batch.

A run is timed from its first step until it returns. Some text is made once in many steps, so it is
the mean that must meet the target. Only the time between steps counts: a server makes its streams'
text on another thread, during them.
"""

import argparse
import asyncio
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import qwen3next_ggml as qn
from qwen3next_ggml._native import binding
from qwen3next_ggml.bench.synthetic import synthetic_model
from qwen3next_ggml.server.worker import Job, Worker

BATCH = 64
LONE_TARGET, BATCH_TARGET = 50e-6, 300e-6


class TimedLibrary:
    """Stands in for the native library, and notes the time spent outside it between two steps."""

    def __init__(self, library: Any) -> None:
        self.gaps: list[float] = []
        self._gap = self._returned = 0.0
        vars(self).update({name: getattr(library, name) for name in dir(library)})
        for name in ("qn_eval", "qn_sample", "qn_logits"):
            setattr(self, name, self._timed(getattr(library, name), ends_gap=name == "qn_eval"))

    def measure(self, work: Callable[[], None]) -> tuple[float, float]:
        """The mean and the median of its steps' gaps."""
        self.gaps.clear()
        work()
        gaps = [*self.gaps[1:], self._gap + time.perf_counter() - self._returned]
        return statistics.mean(gaps), statistics.median(gaps)

    def _timed(self, function: Callable[..., int], ends_gap: bool) -> Callable[..., int]:
        def call(*arguments: Any) -> int:
            self._gap += time.perf_counter() - self._returned
            if ends_gap:
                self.gaps.append(self._gap)
                self._gap = 0.0
            status = function(*arguments)
            self._returned = time.perf_counter()
            return status

        return call


async def serve(worker: Worker, jobs: list[Job]) -> None:
    """Reads each job's events as the server does, and sends them nowhere."""

    async def follow(job: Job) -> None:
        while not job.ended:
            await job.changed.wait()
            job.changed.clear()
            worker.take_events(job.generations[0])

    for job in jobs:
        worker.submit(job)
    with worker:
        await asyncio.gather(*map(follow, jobs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", help="default: a synthetic model")
    parser.add_argument("-n", "--tokens", type=int, default=256)
    parser.add_argument("-r", "--repetitions", type=int, default=3, help="the best one counts")
    parser.add_argument("-dev", "--device", default="auto")
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()

    library = binding._loaded[-1] = TimedLibrary(binding.lib())
    path = args.model or synthetic_model()
    options: Any = {"max_tokens": args.tokens, "ignore_eos": True}
    prompts = [[token] for token in range(BATCH)]
    with qn.Model(
        path, args.device, n_threads=args.threads, n_parallel=BATCH, draft="none"
    ) as model:
        session = model.session()

        def generate() -> None:
            session.generate([1], **options)

        def stream() -> None:
            for _ in session.stream([1], stop="\0\0\0", **options):
                pass

        def evaluate() -> None:
            for token in range(args.tokens):
                session.eval([token % 256])

        def batch() -> None:
            model.generate_batch(prompts, **options)

        def served_streams() -> None:
            jobs = [Job([model.prepare(prompt, **options)], streamed=True) for prompt in prompts]
            asyncio.run(serve(Worker(model, max_queue=0), jobs))

        is_slow = False
        for work in (generate, stream, evaluate, batch, served_streams):
            runs = []
            for _ in range(args.repetitions):
                session.reset()
                runs.append(library.measure(work))
            mean, median = min(runs)
            target = BATCH_TARGET if work in (batch, served_streams) else LONE_TARGET
            print(
                f"{work.__name__}: {mean * 1e6:.1f} µs a step "
                f"(median {median * 1e6:.1f}; target {target * 1e6:.0f})"
            )
            is_slow |= mean > target
    return int(is_slow)


if __name__ == "__main__":
    sys.exit(main())
