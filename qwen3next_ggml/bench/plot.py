"""Draws speed against prompt length, depth or the number of sequences."""

import importlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._base.printable import printable
from ..errors import Error
from .cases import name_of_test
from .comparison import Entry, Series, varying
from .fields import HEADINGS
from .tables import setting_text

_PROMPT, _DEPTH, _SEQUENCES = 0, 2, 3  # places in an entry's test
_AXIS_NAMES = {_PROMPT: "prompt tokens", _DEPTH: "tokens of context", _SEQUENCES: "sequences"}
_COLOURS = ("#6b7280", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MOST_COLUMNS = 3


@dataclass(frozen=True)
class Panel:
    """The tests that differ only along `axis`; without an axis, one test."""

    axis: int | None
    tests: list[tuple[int, ...]]

    @property
    def title(self) -> str:
        n_prompt, n_gen, n_depth, n_seqs = self.tests[0]
        n_depth = 0 if self.axis == _DEPTH else n_depth
        if self.axis == _PROMPT and not n_gen:
            return "Prompt processing" + (f" at depth {n_depth:,}" if n_depth else "")
        if self.axis == _PROMPT:
            return "Prompt and " + name_of_test(0, n_gen, n_depth)
        name = name_of_test(n_prompt, n_gen, n_depth, 1 if self.axis == _SEQUENCES else n_seqs)
        kind = "Generation" if not n_prompt else "Both" if n_gen else "Prompt processing"
        return f"{kind} ({name})"


def panels(series: Sequence[Series]) -> list[Panel]:
    """The longest sweeps, until they cover every test."""
    tests = sorted({entry.test for one in series for entry in one.entries})
    sweeps = defaultdict(list)
    for axis in _AXIS_NAMES:
        for test in tests:
            if test[axis] or axis != _PROMPT:
                sweeps[axis, test[:axis] + test[axis + 1 :]].append(test)
    chosen, left = [], set(tests)
    while left:
        (axis, _), sweep = max(sweeps.items(), key=lambda item: len(left.intersection(item[1])))
        chosen.append(Panel(axis if len(sweep) > 1 else None, sweep))
        left -= set(sweep)
    return sorted(chosen, key=lambda panel: (panel.tests[0][1] > 0, panel.axis or 0))


def draw(series: Sequence[Series], path: Path, title: str = "") -> None:
    try:
        matplotlib = importlib.import_module("matplotlib")
    except ImportError:
        raise Error("Plots need matplotlib: pip install 'qwen3next-ggml[plot]'") from None
    shown = panels(series)
    rows = math.ceil(len(shown) / _MOST_COLUMNS)
    columns = math.ceil(len(shown) / rows)
    lines = list(_lines(series))
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 10}):
        figure = importlib.import_module("matplotlib.figure").Figure(
            figsize=(max(4.4 * columns, 6), 3.4 * rows + 0.5), layout="constrained"
        )
        handles: dict[str, Any] = {}
        for index, panel in enumerate(shown, 1):
            handles |= _draw_panel(figure.add_subplot(rows, columns, index), panel, lines)
        labels = list(handles)
        figure.legend(
            [handles[label] for label in labels],
            [f" {label}" for label in labels],  # a leading underscore would hide one
            loc="outside lower center",
            ncols=max(1, min(len(labels), 50 * columns // (max(map(len, labels)) + 6))),
            frameon=False,
        )
        if title:
            figure.suptitle(printable(title))
        figure.savefig(path, dpi=130)


def _lines(series: Sequence[Series]) -> Iterator[tuple[str, list[Entry]]]:
    """A line for each series and, within it, each setting that some test has several values of."""
    for one in series:
        by_test, groups = defaultdict(list), defaultdict(list)
        for entry in one.entries:
            by_test[entry.test].append(entry)
        names = dict.fromkeys(name for alike in by_test.values() for name in varying(alike))
        for entry in one.entries:
            words = (
                f"{HEADINGS.get(name, name)} {setting_text(name, entry.settings.get(name))}"
                for name in names
            )
            groups[printable(", ".join([one.name, *words]))].append(entry)
        yield from groups.items()


def _draw_panel(
    axes: Any, panel: Panel, lines: Sequence[tuple[str, list[Entry]]]
) -> dict[str, Any]:
    handles = {}
    for index, (label, entries) in enumerate(lines):
        points = [(e.test, e.speed.repetitions) for e in entries if e.test in panel.tests]
        points.sort(key=lambda point: point[0])
        if not points:
            continue
        means = [sample.mean for _, sample in points]
        style = {
            "yerr": [sample.deviation for _, sample in points],
            "color": _COLOURS[index % len(_COLOURS)],
            "capsize": 2,
        }
        if panel.axis is None:
            handles[label] = axes.bar(index, means, **style)
            axes.bar_label(handles[label], fmt="{:,.0f}" if means[0] >= 100 else "{:.1f}")
        else:
            places = [test[panel.axis] for test, _ in points]
            marker = "os^D"[index // len(_COLOURS) % 4]
            handles[label] = axes.errorbar(places, means, marker=marker, markersize=4, **style)

    ticks = [] if panel.axis is None else [test[panel.axis] for test in panel.tests]
    if positive := [tick for tick in ticks if tick]:
        if max(positive) >= 8 * min(positive):
            scale = {"linthresh": min(positive), "linscale": 0.5} if 0 in ticks else {}
            axes.set_xscale("symlog" if scale else "log", base=2, **scale)
            axes.minorticks_off()
        ticks = ticks[:: math.ceil(len(ticks) / 8)]
    axes.set_xticks(ticks, [f"{n // 1024}K" if n and n % 1024 == 0 else str(n) for n in ticks])
    xlabel = "" if panel.axis is None else _AXIS_NAMES[panel.axis]
    axes.set(title=panel.title, xlabel=xlabel, ylabel="tokens/s")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.set_axisbelow(True)
    axes.grid(axis="y", color="#e5e7eb")
    axes.spines[["top", "right"]].set_visible(False)
    return handles
