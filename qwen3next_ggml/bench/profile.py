"""Where a test's time goes, op by op."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TextIO

from .cases import Case, Effort, Run
from .fields import Row
from .rows import description, measured_bandwidth
from .runner import Report, our_engine
from .tables import SYNTHETIC_NOTE, number
from .writers import Writer, escape_markdown, markdown_table

FIELDS: dict[str, type[Any]] = {
    **dict.fromkeys(["model_filename", "test", "kernels"], str),
    "synthetic": bool,
    **dict.fromkeys(["n_threads", "n_ubatch", "ops_in_test"], int),
    **dict.fromkeys(["op", "tier", "device", "cpu_info", "gpu_info"], str),
    **dict.fromkeys(["calls", "launches", "launches_per_token", "us", "share"], float),
    **dict.fromkeys(["gb_per_s", "bandwidth_share", "gflop_per_s", "unprofiled_ts"], float),
    "hit_rate": float,
}
"""A row for each op. Counts and times are those of an average step."""

_SUMMED = ("calls", "launches", "bytes", "flops", "seconds")
_MOST_STEPS = 32  # each brings a report of the whole graph


def run_profiles(cases: Sequence[Case], effort: Effort, report: Report) -> None:
    with our_engine(cases) as engine:
        for case in cases:
            short = replace(case, n_gen=min(case.n_gen, _MOST_STEPS), n_ctx=case.context)
            run = engine.call("measure", short, effort)
            steps = engine.call("profile", short, replace(effort, warm_up=False))
            for row in _rows(case, short.tokens, run, steps):
                report(row)


def _rows(case: Case, tokens: int, run: Run, steps: Sequence[Sequence[Row]]) -> list[Row]:
    totals: dict[tuple[str, str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for op in (op for step in steps for op in step):
        for name in _SUMMED:
            totals[op["name"], op["tier"], op["device"]][name] += op[name]
    seconds = sum(total["seconds"] for total in totals.values())
    machine, rows = description(case.model), []
    for (name, tier, device), total in sorted(totals.items(), key=lambda item: -item[1]["seconds"]):
        giga_per_second = 1e-9 / total["seconds"] if total["seconds"] else 0.0
        limit = measured_bandwidth(device, case.n_threads)
        rows.append(
            {
                "model_filename": case.model,
                "test": str(case),
                "kernels": case.kernels,
                "synthetic": bool(run.loaded and run.loaded.synthetic),
                "n_threads": case.n_threads,
                "n_ubatch": case.n_ubatch,
                "ops_in_test": len(totals),
                "op": name,
                "tier": tier,
                "device": device,
                "cpu_info": machine["cpu_info"],
                "gpu_info": machine["gpu_info"],
                "calls": total["calls"] / len(steps),
                "launches": total["launches"] / len(steps),
                "launches_per_token": total["launches"] / (tokens * len(run.samples)),
                "us": total["seconds"] * 1e6 / len(steps),
                "share": total["seconds"] / seconds if seconds else 0.0,
                "gb_per_s": total["bytes"] * giga_per_second,
                "bandwidth_share": limit and total["bytes"] * giga_per_second / limit,
                "gflop_per_s": total["flops"] * giga_per_second,
                "unprofiled_ts": tokens * 1e9 * len(run.samples) / sum(run.samples),
                "hit_rate": run.hit_rate,
            }
        )
    return rows


class ProfileTable(Writer):
    """A table for each test, printed when the test's rows are complete."""

    def __init__(self, stream: TextIO):
        super().__init__(stream)
        self._rows: list[Row] = []

    def format(self, row: Row) -> str:
        self._rows.append(row)
        if len(self._rows) < row["ops_in_test"]:
            return ""
        rows, self._rows = self._rows, []
        return profile_markdown(rows) + "\n"


def profile_markdown(rows: Sequence[Row]) -> str:
    """One test's profile."""
    cells = [
        {
            "op": row["op"],
            "tier": row["tier"],
            "device": row["device"],
            "calls": f"{row['calls']:.4g}",
            "launches": f"{row['launches']:.5g}",
            "us": number(row["us"], 1),
            "share": f"{row['share']:.1%}",
            "GB/s": number(row["gb_per_s"] or None, 1),
            "of bandwidth": f"{row['bandwidth_share']:.0%}" if row["bandwidth_share"] else "",
            "GFLOP/s": number(row["gflop_per_s"] or None, 1),
        }
        for row in rows
    ]

    def total(name: str) -> float:
        return float(sum(row[name] for row in rows))

    sums = {"op": "a step", "launches": f"{total('launches'):.5g}", "us": number(total("us"), 1)}
    first = rows[0]
    title = (
        f"{first['test']}, kernels {first['kernels']}, -t {first['n_threads']} "
        f"-ub {first['n_ubatch']}: {first['unprofiled_ts']:.2f} t/s when not profiled, "
        f"{total('launches_per_token'):.4g} launches or barriers per token."
    )
    if first.get("hit_rate") is not None:
        title += f" The expert cache has {first['hit_rate']:.0%} hits."
    note = f" {SYNTHETIC_NOTE}" if first["synthetic"] else ""
    table = markdown_table([*cells, dict.fromkeys(cells[0], "") | sums])
    return f"{escape_markdown(title)}{note}\n\n{table}"
