#!/usr/bin/env python3
"""Rewrites the tables and plots of README.md and docs/ from the results in docs/results/.

    <!-- results: cuda.jsonl n_depth=0 -->      a table of the files' rows that have these values
    <!-- end results -->

    <!-- plot: cuda.jsonl -->                   redraws the picture that the next line shows
    ![Speed on one GPU](docs/cuda.png)

`brief` among the words leaves out a table's settings, commands and hardware. A table's rows come
from one kind of `bench -o jsonl`: plain, `--spec-type`, `--serve`, `--op` or `--backward`.
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from qwen3next_ggml.bench import delta_rule, plot, serving, speculation, training
from qwen3next_ggml.bench.comparison import Series
from qwen3next_ggml.bench.fields import HEADINGS, OURS, PEER, Row, size_text
from qwen3next_ggml.bench.readers import speed_of
from qwen3next_ggml.bench.records import json_rows
from qwen3next_ggml.bench.tables import peer_cells, percentage, setting_text, test_of, traffic_text
from qwen3next_ggml.bench.writers import markdown_table
from qwen3next_ggml.errors import Error

TABLE = re.compile(r"^(<!-- results: (.*?) -->\n).*?^(<!-- end results -->)", re.M | re.S)
PLOT = re.compile(r"^<!-- plot: (.*) -->\n!\[(.*)\]\((.*)\)", re.M)
SETTINGS = ("devices", "kernels", "n_threads", "n_cpu_moe", "n_ctx", "type_k", "locality")

Cells = dict[str, str]


def read(path: Path) -> list[Row]:
    return list(json_rows(path.read_text(encoding="utf-8"), str(path)))


def select(folder: Path, words: Sequence[str]) -> list[Row]:
    rows = [row for word in words if word.endswith(".jsonl") for row in read(folder / word)]
    for name, values in (word.split("=", 1) for word in words if "=" in word):
        rows = [row for row in rows if setting_text(name, row.get(name)) in values.split(",")]
    if not rows:
        raise Error(f"no rows for '{' '.join(words)}'")
    return rows


def speed_cells(rows: Sequence[Row], brief: bool) -> list[Cells]:
    varied = [name for name in SETTINGS if len({row.get(name) for row in rows}) > 1]
    varied += ["n_seqs"] * any(row["n_seqs"] > 1 for row in rows)
    table = []
    for row in rows:
        cells = {HEADINGS.get(name, name): setting_text(name, row[name]) for name in varied}
        cells |= {"test": test_of(row), "t/s": str(speed_of(row)), **peer_cells(row)}
        if brief:
            del cells["llama.cpp's settings"]
        else:
            cells["our -ub"] = str(row["n_ubatch"]) if row["n_prompt"] else ""
            cells["our GB/s"] = traffic_text(row)
        if row.get("hit_rate"):
            cells |= {
                "hits": percentage(row["hit_rate"]),
                "LRU hits": percentage(row["lru_hit_rate"]),
            }
        table.append(cells)
    return table


def with_models(rows: Sequence[Row], table: list[Cells]) -> list[Cells]:
    """Adds a column that names them, if there are several."""
    files = [row.get("model_filename") or row["model"] for row in rows]
    names = [re.sub(r"(-mtp)?(-\d+-of-\d+)?\.gguf$", "", file) for file in files]
    if len(set(names)) == 1:
        return table
    return [{"model": name} | cells for name, cells in zip(names, table, strict=True)]


def cells_of(rows: Sequence[Row], brief: bool) -> list[Cells]:
    if "engine" in rows[0]:
        ours = [row for row in rows if row["engine"] == OURS]
        return with_models(ours, speed_cells(ours, brief))
    if "draft" in rows[0]:
        return with_models(rows, [speculation.cells(row) for row in rows])
    if "server" in rows[0]:
        return with_models(rows, [serving.cells(row) for row in rows])
    if "backward_ms" in rows[0]:
        return [training.training_cells(row) for row in rows]
    return [delta_rule.op_cells(row) for row in rows]


def provenance(rows: Sequence[Row]) -> str:
    """The hardware, the models and the commands."""
    facts = []
    for row in rows:
        gpu = row.get("gpu_info") if row.get("devices") != "none" else ""
        facts += [gpu, row.get("cpu_info"), row.get("device_info")]
    for row in rows:
        if "model_size" in row:
            kind = "synthetic " if row["synthetic"] else ""
            facts.append(f"{kind}{row['model_type']} ({size_text(row['model_size'])})")
    commands = "\n".join(dict.fromkeys(row["command"] for row in rows))
    caption = "; ".join(filter(None, dict.fromkeys(facts)))  # a server's client knows none
    return (f"\n{caption}:\n" if caption else "") + f"\n```sh\n{commands}\n```\n"


def render(rows: Sequence[Row], brief: bool) -> str:
    table = cells_of(rows, brief)
    columns = dict.fromkeys(name for cells in table for name in cells)
    used = [name for name in columns if any(cells.get(name) for cells in table)]
    text = markdown_table([{name: cells.get(name, "") for name in used} for cells in table])
    return text if brief else text + provenance(rows)


def update(page: Path, results: Path, check: bool) -> bool:
    """Whether the page's tables were out of date."""

    def table(block: re.Match[str]) -> str:
        words = block[2].split()
        return f"{block[1]}{render(select(results, words), 'brief' in words)}{block[3]}"

    old = page.read_text(encoding="utf-8")
    new = TABLE.sub(table, old)
    if not check:
        if new != old:
            page.write_text(new, encoding="utf-8", newline="\n")
        for words, title, picture in PLOT.findall(new):
            # One line for each engine, even if its points come from several commits.
            rows = [row | {"build_commit": ""} for row in select(results, words.split())]
            series = [
                Series.of(engine, (row for row in rows if row["engine"] == engine))
                for engine in (PEER, OURS)
            ]
            plot.draw(series, page.parent / picture, title)
    return new != old


def add(source: Path, results: Path) -> None:
    """Copies a result file, without the folders of the machine that made it."""
    rows = read(source)
    for row in rows:
        if "model_filename" in row:
            row["model_filename"] = setting_text("model_filename", row["model_filename"])
    results.mkdir(parents=True, exist_ok=True)
    text = "".join(json.dumps(row) + "\n" for row in rows)
    (results / source.with_suffix(".jsonl").name).write_text(text, encoding="utf-8", newline="\n")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("new", nargs="*", type=Path, help="results to copy into docs/results first")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a table is stale")
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parents[1])
    args = parser.parse_args()
    results = args.root / "docs" / "results"
    for source in args.new:
        add(source, results)
    pages = [args.root / "README.md", *sorted(args.root.glob("docs/**/*.md"))]
    stale = [page for page in pages if update(page, results, args.check)]
    for page in stale:
        print(f"{page.name} {'is out of date' if args.check else 'was updated'}", file=sys.stderr)
    return int(args.check and bool(stale))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
