"""Times what Python adds to each generated token."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import qwen3next_ggml as qn
from qwen3next_ggml import _native
from qwen3next_ggml.bench.synthetic import synthetic_model

TARGET_SECONDS = 50e-6


class TimedLibrary:
    """Stands in for the native library, and adds up the time that its heavy calls take."""

    def __init__(self, library: Any) -> None:
        self.seconds = 0.0
        vars(self).update({name: getattr(library, name) for name in dir(library)})
        for name in ("qn_eval", "qn_sample", "qn_logits", "qn_state_read"):
            setattr(self, name, self._timed(getattr(library, name)))

    def _timed(self, function: Callable[..., int]) -> Callable[..., int]:
        def call(*arguments: Any) -> int:
            began = time.perf_counter()
            status = function(*arguments)
            self.seconds += time.perf_counter() - began
            return status

        return call


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", help="default: a synthetic model")
    parser.add_argument("-n", "--tokens", type=int, default=256)
    parser.add_argument("-dev", "--device", default="auto")
    args = parser.parse_args()

    library = _native._loaded[-1] = TimedLibrary(_native._lib())
    with qn.Model(args.model or synthetic_model(), args.device, n_ctx=args.tokens + 8) as model:
        session = model.session()

        def stream() -> None:
            for _ in session.stream([1], max_tokens=args.tokens, ignore_eos=True, stop="\0\0\0"):
                pass

        def evaluate() -> None:
            for token in range(args.tokens):
                session.eval([token % 256])

        costs = []
        for work in (stream, evaluate):
            session.reset()
            library.seconds, began = 0.0, time.perf_counter()
            work()
            costs.append((time.perf_counter() - began - library.seconds) / args.tokens)
            native = library.seconds / args.tokens
            print(f"{work.__name__}: {costs[-1] * 1e6:.1f} µs a token (native: {native:.4f} s)")
    return int(max(costs) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
