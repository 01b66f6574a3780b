import contextlib
import csv
import io
import json
import sqlite3

import pytest
from markdown_it import MarkdownIt

from qwen3next_ggml.bench.fields import FIELDS, LLAMA_BENCH
from qwen3next_ggml.bench.readers import read_results
from qwen3next_ggml.bench.writers import machine_writer, markdown_table

from . import results

AWKWARD = [
    "=SUM(A1:A9)",
    "-2+3",
    "@name",
    "it's'); DROP TABLE llama_bench; --",
    'a | b, "c" \\',
    "<b>x</b> [link](y) *z* _w_ `v` &amp;",
]


def written(form, **changes):
    stream = io.StringIO()
    writer = machine_writer(form, stream, "llama_bench", FIELDS)
    writer.write(dict.fromkeys(FIELDS) | results.llama_bench_row(**changes))
    writer.close()
    return stream.getvalue()


def test_fields_are_llama_benchs():
    row = results.llama_bench_row()
    assert [*LLAMA_BENCH, "samples_ns", "samples_ts"] == list(row)
    assert {name: type(row[name]) for name in LLAMA_BENCH} == LLAMA_BENCH


@pytest.mark.parametrize("form", ["csv", "json", "jsonl", "sql"])
@pytest.mark.parametrize("text", AWKWARD)
def test_text_and_extra_fields_are_read_back(tmp_path, form, text):
    path = tmp_path / "results"
    path.write_text(written(form, model_type=text, n_seqs=4, runs=2), encoding="utf-8")
    (row,) = read_results(path)
    assert (row["model_type"], row["n_seqs"], row["runs"], row["avg_ts"]) == (text, 4, 2, 100)


@pytest.mark.parametrize("text", ["=1+1", "+1", "-x", "@x", "\t=1", " =1"])
def test_csv_holds_no_formula(text):
    (row,) = csv.DictReader(io.StringIO(written("csv", model_type=text)))
    assert row["model_type"] == "'" + text
    assert row["n_gpu_layers"] == "-1"


@pytest.mark.parametrize("ours_first", [False, True])
def test_sql_shares_a_database_with_llama_bench(tmp_path, ours_first):
    scripts = [
        (results.LLAMA_BENCH / "results.sql").read_text(encoding="utf-8"),
        written("sql", model_type=AWKWARD[3], kernels="chunked"),
    ]
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database:
        database.executescript("".join(scripts[:: -1 if ours_first else 1]))
    rows = read_results(tmp_path / "db")
    assert len(rows) == 9
    assert [row["model_type"] for row in rows if row.get("kernels") == "chunked"] == [AWKWARD[3]]


@pytest.mark.parametrize("text", [*AWKWARD, "two\nlines\x1b[2J"])
def test_markdown_renders_text_as_text(text):
    tokens = MarkdownIt().enable("table").parse(markdown_table([{"model": text, "n": "1"}]))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [[(part.type, part.content) for part in cell] for cell in cells[2:]] == [
        [("text", text.replace("\n", r"\n").replace("\x1b", r"\x1b"))],
        [("text", "1")],
    ]


def test_json_without_rows_is_valid():
    stream = io.StringIO()
    machine_writer("json", stream, "llama_bench", FIELDS).close()
    assert json.loads(stream.getvalue()) == []
