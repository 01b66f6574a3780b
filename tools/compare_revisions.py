#!/usr/bin/env python3
"""Builds two git revisions of this project and compares their speed, in ABBA order.

    tools/compare_revisions.py main HEAD --fail-below 0.95 -- -p 512 -n 128

What follows `--` goes to `bench`. The builds use this environment's llama-cpp-python and
scikit-build-core.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from qwen3next_ggml.cli import main as command

ROOT = Path(__file__).resolve().parents[1]

# Unlike `python -m`, this keeps the current folder's package from shadowing the one just built.
BENCH = "import sys; sys.path[0] = sys.argv.pop(1); import qwen3next_ggml.bench.__main__"


def install(revision: str, folder: Path) -> Path:
    source, target = folder / "source", folder / "package"
    git = ["git", "-C", str(ROOT), "rev-parse", "--verify", "--end-of-options", revision]
    commit = subprocess.check_output(git, text=True).strip()
    subprocess.check_call(["git", "clone", "-q", "--shared", "--no-checkout", ROOT, source])
    subprocess.check_call(["git", "-C", source, "checkout", "-q", commit])
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.check_call([*pip, "--target", target, source], stdout=sys.stderr)
    return target


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("base")
    parser.add_argument("new")
    parser.add_argument("--rounds", type=int, default=2, help="ABBA rounds (default: 2)")
    parser.add_argument("--fail-below", metavar="RATIO", help="as for `compare`")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, bench_flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    environment = {k: v for k, v in os.environ.items() if k != "QWEN3NEXT_LIBRARY_DIR"}

    with tempfile.TemporaryDirectory() as scratch:
        packages, results = [], [Path(scratch, "base"), Path(scratch, "new")]
        for revision, result in zip((args.base, args.new), results, strict=True):
            print(f"building {revision}", file=sys.stderr)
            packages.append(install(revision, result.with_suffix(".build")))
        for side in [0, 1, 1, 0] * args.rounds:
            bench = [sys.executable, "-c", BENCH, str(packages[side]), *bench_flags]
            with results[side].open("a") as rows:
                subprocess.check_call([*bench, "-o", "jsonl"], stdout=rows, env=environment)
        limit = ["--fail-below", args.fail_below] if args.fail_below else []
        return command(["compare", *map(str, results), *limit])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.CalledProcessError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
