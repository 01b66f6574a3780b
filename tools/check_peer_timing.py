#!/usr/bin/env python3
"""Checks that `bench --peer` times llama.cpp on the CPU as llama.cpp's own programs do.

It runs the installed library and a llama-bench of the same build in ABBA order, and exits with 1
if they differ by more than noise.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

from qwen3next_ggml._base.cores import default_threads
from qwen3next_ggml.bench.cases import Case, Effort, Engine
from qwen3next_ggml.bench.engines import PeerTimer, library_engine
from qwen3next_ggml.bench.executable import ExecutableEngine
from qwen3next_ggml.bench.fields import PEER
from qwen3next_ggml.bench.rows import speed_of_runs
from qwen3next_ggml.bench.runner import measure
from qwen3next_ggml.bench.stats import speed_up
from qwen3next_ggml.bench.synthetic import synthetic_model
from qwen3next_ggml.bench.writers import markdown_table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("-m", "--model", help="default: the synthetic slice")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    model = args.model or str(synthetic_model())
    cases = [
        Case(model, default_threads(), *test, devices=("CPU",), n_cpu_moe=0, repack=False)
        for test in ((64, 0, 0, 1), (0, 24, 0, 1), (0, 8, 0, 4))
    ]
    runs = defaultdict(list)
    with library_engine(PEER, PeerTimer) as library:
        program = ExecutableEngine(args.llama_bench, cases, ["repack"])
        engines: list[Engine] = [library, program, program, library]
        for seed, engine in enumerate(engines * args.rounds):
            for case, run in measure(engine, cases, Effort(repetitions=2, seed=seed)):
                runs[engine, case].append(run)
            engine.release()

    rows, agree = [], True
    for case in cases:
        ours, theirs = (speed_of_runs(case, runs[engine, case]) for engine in engines[:2])
        ratio = speed_up(ours, theirs)
        agree &= ratio.within_noise
        cells = {"test": case, "library t/s": ours, "program t/s": theirs, "ratio": ratio}
        rows.append({heading: str(cell) for heading, cell in cells.items()})
    print(markdown_table(rows), end="")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
