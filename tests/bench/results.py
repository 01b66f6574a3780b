"""Result rows for tests.

llama_bench/ holds five runs of llama-bench, one in each format, and released.jsonl a run of
`bench --peer` in release 0.1.0.
"""

import json
from pathlib import Path

LLAMA_BENCH = Path(__file__).parent / "llama_bench"


def llama_bench_row(**changes):
    """A real row (pp16, one thread, five repetitions), changed."""
    first = (LLAMA_BENCH / "results.jsonl").read_text(encoding="utf-8").splitlines()[0]
    return json.loads(first) | {"avg_ts": 100.0, "stddev_ts": 1.0} | changes


def write_jsonl(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def table_rows(text):
    """The first Markdown table in the text, as dictionaries."""
    table = text[text.index("| ") :].split("\n\n")[0]
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    return [dict(zip(lines[0], cells, strict=True)) for cells in lines[2:]]
