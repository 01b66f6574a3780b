"""`compare`: result files side by side."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from ..bench import plot
from ..bench.comparison import (
    STRICT,
    Comparison,
    Entry,
    compare,
    differences,
    split_series,
    varying,
)
from ..bench.fields import FLAGS, HEADINGS
from ..bench.readers import LLAMA_BENCH_REPETITIONS, read_results
from ..bench.stats import CONFIDENCE
from ..bench.tables import setting_text
from ..bench.writers import escape_markdown, markdown_table
from .text import use_utf8

_MACHINE = ("cpu_info", "gpu_info")
_SINGLE_RUN = (
    "A single run shows only the noise within itself. To include the noise between runs, run the "
    "two in turn, appending to each file.\n"
)
_SPELLINGS = {
    spelling: [name]
    for name in STRICT
    for spelling in (name, HEADINGS.get(name, name), FLAGS.get(name, name).lstrip("-"))
} | {"model": ["model_type", "model_size"]}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="results of bench or llama-bench in any format, or - for standard input. The first is "
        "the baseline. A single file must hold several engines or builds.",
    )
    add(
        "--fail-below",
        type=_ratio,
        metavar="RATIO",
        help="exit with 1 if a speed-up is under this, such as 0.95, and not within noise",
    )
    add("--plot", type=Path, metavar="FILE", help="draw speed against prompt length or depth")
    add(
        "--ignore",
        type=_settings,
        action="extend",
        default=[],
        metavar="SETTING,...",
        help="match rows even if they differ in these, such as model,threads,ub,fa",
    )
    add(
        "-r",
        "--repetitions",
        type=int,
        default=LLAMA_BENCH_REPETITIONS,
        metavar="N",
        help="llama-bench's -r, where a file does not record it (default: 5)",
    )


def run(args: argparse.Namespace) -> int:
    use_utf8()
    names = [path.name for path in args.files]
    if len(set(names)) < len(names):
        names = [str(path) for path in args.files]
    if len(set(names)) < len(names):
        names = [f"{name} ({index})" for index, name in enumerate(names, 1)]
    results = [read_results(path, args.repetitions) for path in args.files]
    base, *others = split_series(list(zip(names, results, strict=True)))
    if not others and (not args.plot or args.fail_below):
        raise ValueError(f"{base.name} holds one build's results: give a file to compare it with")

    comparisons = [compare(base, other, args.ignore) for other in others]
    print("\n".join(map(_markdown, comparisons)), end="")
    if args.plot:
        plot.draw([base, *others], args.plot)
    for comparison in comparisons:
        if not comparison.matches:
            raise ValueError(_why_none_match(comparison))
    failed = [
        f"{escape_markdown(comparison.new.name)}: {match.new.name} at {match.ratio}"
        for comparison in comparisons
        for match in comparison.regressions(args.fail_below or 0)
    ]
    for line in failed:
        print(f"regression in {line}", file=sys.stderr)
    return 1 if failed else 0


def _markdown(comparison: Comparison) -> str:
    base, new, matches = comparison.base, comparison.new, comparison.matches
    shown = _columns(comparison)
    parts = []
    if matches:
        rows = [
            {
                **_cells([match.base, match.new], shown),
                f"{base.name} t/s": str(match.base.speed),
                f"{new.name} t/s": str(match.new.speed),
                f"speed-up ({CONFIDENCE:.0%} interval)": str(match.ratio),
            }
            for match in matches
        ]
        parts.append(markdown_table(rows))
    if any(differences(match.base, match.new, _MACHINE) for match in matches):
        parts.append("The results come from different machines.\n")
    if any(entry.speed.runs.count < 2 for match in matches for entry in (match.base, match.new)):
        parts.append(_SINGLE_RUN)
    if unmatched := comparison.unmatched():
        rows = [
            {"only in": side.name, **_cells([entry], shown), "t/s": str(entry.speed)}
            for side, entry in unmatched
        ]
        parts.append(f"Unmatched rows:\n\n{markdown_table(rows)}")
    return "\n".join(parts)


def _columns(comparison: Comparison) -> list[str]:
    sides = comparison.base.entries, comparison.new.entries
    within = {name for side in sides for name in varying(side)}
    # That two sets differ in these goes without saying.
    plain = {"build_commit", "model_filename", *_MACHINE} - within
    names = [name for name in varying([*sides[0], *sides[1]]) if name not in plain]
    if {"model_type", "model_size"} & set(names) and "model_filename" in names:
        names.remove("model_filename")
    return list(dict.fromkeys(["model_type", *names]))


def _cells(entries: Sequence[Entry], names: Sequence[str]) -> dict[str, str]:
    cells = {}
    for name in names:
        values = (setting_text(name, e.settings[name]) for e in entries if name in e.settings)
        cells[HEADINGS.get(name, name)] = " / ".join(dict.fromkeys(values))
    return cells | {"test": entries[0].name}


def _why_none_match(comparison: Comparison) -> str:
    base, new = comparison.base, comparison.new
    gaps = [
        differences(a, b, STRICT) for a in base.entries for b in new.entries if a.test == b.test
    ]
    if not gaps:
        return f"{base.name} and {new.name} have no test in common"
    fewest = min(gaps, key=len)
    names = ",".join(fewest)
    return f"no rows of {base.name} and {new.name} match; --ignore {names} would match some"


def _ratio(text: str) -> float:
    try:
        if 0 < (ratio := float(text)) < math.inf:
            return ratio
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a ratio, such as 0.95")


def _settings(text: str) -> list[str]:
    try:
        return [name for word in text.split(",") for name in _SPELLINGS[word.strip(" -")]]
    except KeyError as error:
        raise argparse.ArgumentTypeError(f"{error} is not one of {', '.join(STRICT)}") from None
