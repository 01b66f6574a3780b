#!/usr/bin/env python3
"""Compares this project with a llama.cpp build, and keeps the results and a plot.

    tools/compare_llama_cpp.py ../llama.cpp/build -o results.jsonl -- -p 128-4096*2 -n 128

What follows `--` goes to `bench`.
"""

import argparse
import contextlib
import sys
from pathlib import Path

from qwen3next_ggml.cli import main as command


def find_llama_bench(build: Path) -> Path | None:
    """The newest one, in a checkout, a build folder or an unpacked release."""
    if build.is_file():
        return build
    found = (path for name in ("llama-bench", "llama-bench.exe") for path in build.rglob(name))
    return max(filter(Path.is_file, found), key=lambda path: path.stat().st_mtime, default=None)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("build", type=Path, help="llama-bench, or a folder that holds it")
    parser.add_argument("-o", "--output", type=Path, required=True, help="jsonl file to append to")
    parser.add_argument("--plot", type=Path, help="picture to draw")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, bench_flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    if not (peer := find_llama_bench(args.build)):
        parser.error(f"there is no llama-bench under {args.build}; build that target first")

    with args.output.open("a") as rows, contextlib.redirect_stdout(rows):
        status = command(["bench", *bench_flags, "--peer", str(peer), "-o", "jsonl"])
    picture = ["--plot", str(args.plot)] if args.plot else []
    return status or command(["compare", str(args.output), *picture])


if __name__ == "__main__":
    sys.exit(main())
