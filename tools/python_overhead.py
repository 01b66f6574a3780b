"""Times what Python adds to each step of decoding, for one sequence and for a batch."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import qwen3next_ggml as qn
from qwen3next_ggml._native import binding
from qwen3next_ggml.bench.synthetic import synthetic_model

BATCH = 64
TARGET_SECONDS = {"stream": 50e-6, "evaluate": 50e-6, "batch": 300e-6}


class TimedLibrary:
    """Stands in for the native library, and notes the time spent outside it between two steps."""

    def __init__(self, library: Any) -> None:
        self.gaps: list[float] = []
        self._gap = self._returned = 0.0
        vars(self).update({name: getattr(library, name) for name in dir(library)})
        for name in ("qn_eval", "qn_sample", "qn_logits"):
            setattr(self, name, self._timed(getattr(library, name), ends_gap=name == "qn_eval"))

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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", help="default: a synthetic model")
    parser.add_argument("-n", "--tokens", type=int, default=256)
    parser.add_argument("-dev", "--device", default="auto")
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()

    library = binding._loaded[-1] = TimedLibrary(binding.lib())
    path = args.model or synthetic_model()
    with qn.Model(path, args.device, n_threads=args.threads, draft="none") as model:
        session = model.session()

        def stream() -> None:
            for _ in session.stream([1], max_tokens=args.tokens, ignore_eos=True, stop="\0\0\0"):
                pass

        def evaluate() -> None:
            for token in range(args.tokens):
                session.eval([token % 256])

        def batch() -> None:
            prompts = [[token] for token in range(BATCH)]
            model.generate_batch(prompts, n_parallel=BATCH, max_tokens=args.tokens, ignore_eos=True)

        is_slow = False
        for work in (stream, evaluate, batch):
            session.reset()
            library.gaps.clear()
            work()
            cost, target = statistics.median(library.gaps), TARGET_SECONDS[work.__name__]
            print(
                f"{work.__name__}: {cost * 1e6:.1f} µs a step (median; target {target * 1e6:.0f})"
            )
            is_slow |= cost > target
    return int(is_slow)


if __name__ == "__main__":
    sys.exit(main())
