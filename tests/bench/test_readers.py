import contextlib
import csv
import io
import re
import sqlite3

import pytest

from qwen3next_ggml.bench.readers import read_results
from qwen3next_ggml.bench.records import ResultFileError

from .results import LLAMA_BENCH

FORMATS = ["md", "csv", "json", "jsonl", "sql"]
LOG = (
    "ggml_vulkan: 0 = A GPU (driver) | uma: 0 | fp16: 1 | warp size: 32\n"
    f"ggml_vulkan: 1 = with as many cells as the table{' | a: 1' * 7}\n"
    'llama_model_loader: - kv  19: tokenizer.ggml.tokens arr[str,3] = ["!", "{", "#"]\n'
    "\x1b[33mwarning: asserts enabled, performance may be affected\x1b[0m\n"
)


def text_of(form):
    return (LLAMA_BENCH / f"results.{form}").read_text(encoding="utf-8")


def read(tmp_path, data):
    path = tmp_path / "results.txt"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_results(path)


@pytest.mark.parametrize("form", FORMATS)
def test_reads_llama_bench(form):
    rows = read_results(LLAMA_BENCH / f"results.{form}")
    tests = [(16, 0), (64, 0), (0, 8), (16, 4)]
    assert [(row["n_prompt"], row["n_gen"], row["n_depth"]) for row in rows] == [
        (*test, depth) for depth in (0, 32) for test in tests
    ]
    for row in rows:
        assert row["model_type"] == "qwen3next ?B BF16"
        assert row["model_size"] == pytest.approx(15827552, rel=1e-3)
        assert (row["n_threads"], row["flash_attn"], row["n_ubatch"]) == (1, 1, 512)
        assert row["repetitions"] == 5
    # The speed and its deviation are the last two numbers before any samples.
    written = [r"([\d.]+) ± ([\d.]+)", r"(\d+\.\d{6})\D+(\d+\.\d{6})"][form != "md"]
    assert [(row["avg_ts"], row["stddev_ts"]) for row in rows] == [
        (float(mean), float(deviation)) for mean, deviation in re.findall(written, text_of(form))
    ]


@pytest.mark.parametrize("table", ["llama_bench", "test"])
def test_reads_sqlite(tmp_path, table):
    path = tmp_path / "odd #name.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(text_of("sql").replace("llama_bench", table))
    assert read_results(path) == read_results(LLAMA_BENCH / "results.sql")


def with_logs(text):
    middle = re.search(r"\n(?=  \{|\{|\| qwen|\"|INSERT)", text[len(text) // 2 :])
    cut = len(text) // 2 + middle.end()
    return LOG + text[:cut] + LOG + text[cut:] + LOG


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "change",
    [
        with_logs,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("cp1252"),
        lambda text: text.encode().decode("cp437").encode("utf-16"),  # PowerShell's `>`
    ],
    ids=["logs", "bom-crlf", "utf-16", "utf-16-bare", "cp1252", "mojibake"],
)
def test_reads_files_as_people_pass_them_on(tmp_path, form, change):
    assert read(tmp_path, change(text_of(form))) == read(tmp_path, text_of(form))


@pytest.mark.parametrize("form", FORMATS)
def test_reads_appended_runs(tmp_path, form):
    assert read(tmp_path, text_of(form) * 2) == read(tmp_path, text_of(form)) * 2


def test_reads_json_of_an_interrupted_llama_bench(tmp_path):
    assert len(read(tmp_path, text_of("json").rstrip("]\n"))) == 8


def test_reads_a_spreadsheet_with_decimal_commas(tmp_path):
    sheet = io.StringIO()
    rows = csv.reader(io.StringIO(text_of("csv")))
    csv.writer(sheet, delimiter=";").writerows(
        [*row[:-2], *(cell.replace(".", ",") for cell in row[-2:])] for row in rows
    )
    assert read(tmp_path, sheet.getvalue()) == read(tmp_path, text_of("csv"))


def test_reads_an_old_table_quoted_in_a_post(tmp_path):
    post = """My results:

| card | price |
| ---- | ----- |
| one  | 100   |

> | model | size | params | backend | ngl | mmap | test | t/s |
> | ----- | ---: | -----: | ------- | --: | ---: | ---- | --: |
> | llama 7B mostly Q4\\_0 | 3.56 GiB | 6.74 B | CUDA | 99 | 0 | pp 512 | **2,368.80** ± 93.24 |
> | llama 7B mostly Q4_0 | 3.56 GiB | 6.74 B | CUDA | 99 | 0 | tg 128 | 131.42 +/- 0.59 | <- fast
"""
    prompt, generation = read(tmp_path, post)
    assert (prompt["n_prompt"], prompt["avg_ts"], prompt["load_mode"]) == (512, 2368.8, "none")
    assert (generation["n_gen"], generation["stddev_ts"]) == (128, 0.59)
    assert prompt["model_type"] == generation["model_type"] == "llama 7B mostly Q4_0"


def test_reads_a_table_copied_from_a_web_page(tmp_path):
    (row,) = read(tmp_path, "model\tthreads\ttest\tt/s\nqwen3next\t8\ttg128 @ d512\t9.50 ± 0.10\n")
    assert (row["n_threads"], row["n_depth"], row["avg_ts"]) == (8, 512, 9.5)


@pytest.mark.parametrize(
    ("form", "line", "damage", "message"),
    [
        ("md", 4, lambda line: line[:60], "cells"),
        ("md", 5, lambda line: line.replace("tg8", "tgx"), "'tgx' is not a test"),
        ("md", 3, lambda line: re.sub(r"[\d.]+ ±", "fast ±", line), "is not a speed"),
        ("md", 4, lambda line: line[: line.index("±") - 4], "cells"),
        ("csv", 3, lambda line: line[:-4], "cut short"),
        ("jsonl", 3, lambda line: line[:200], "damaged JSON"),
        ("csv", 3, lambda line: line[: line.index(',"f16"')], "fields"),
        ("jsonl", 8, lambda line: line[:200], "damaged JSON"),
        ("jsonl", 2, lambda line: line.replace('"avg_ts"', '"speed"'), "no avg_ts"),
        ("jsonl", 2, lambda line: re.sub(r'avg_ts": [\d.]+', 'avg_ts": NaN', line), "not a number"),
        ("jsonl", 2, lambda line: re.sub(r'avg_ts": [\d.]+', 'avg_ts": 0', line), "not a possible"),
        ("json", 4, lambda line: line.replace(":", ""), "damaged JSON"),
        ("sql", 47, lambda line: line[:-20], "damaged INSERT"),
    ],
)
def test_a_damaged_row_is_skipped_by_name(tmp_path, caplog, form, line, damage, message):
    whole, lines = read(tmp_path, text_of(form)), text_of(form).splitlines()
    lines[line - 1] = damage(lines[line - 1])
    rows = read(tmp_path, "\n".join(lines))
    assert len(rows) == 7 and all(row in whole for row in rows)
    (warning,) = caplog.messages
    assert re.search(rf"results\.txt, line {line}: .*{message}", warning)


def test_a_file_of_damaged_rows_is_refused(tmp_path):
    with pytest.raises(ResultFileError, match="line 3: 'OOM' is not a speed"):
        read(tmp_path, "| test | t/s |\n| - | - |\n| pp512 | OOM |")


@pytest.mark.parametrize("form", FORMATS)
def test_no_break_spaces_are_spaces(tmp_path, form):
    assert read(tmp_path, text_of(form).replace(" ", "\xa0")) == read(tmp_path, text_of(form))


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("column", [0, 2, 99])
def test_a_quoted_cell_may_hold_line_breaks(tmp_path, quoting, column):
    sheet = io.StringIO()
    rows = csv.reader(io.StringIO(text_of("csv")))
    csv.writer(sheet, quoting=quoting).writerows(
        [*row[:column], 'my\n\n"notes", here', *row[column:]] for row in rows
    )
    assert read(tmp_path, sheet.getvalue()) == read(tmp_path, text_of("csv"))


def test_each_table_of_a_post_has_its_own_build(tmp_path):
    table = "| test | t/s |\n| - | - |\n| pp512 | 4.0 ± 0.1 |\n\n"
    post = f"{table}{table}build: aaa (7)\n{table}build: bbb (qwen3next-ggml), repetitions: 3"
    builds = [(row.get("build_commit"), row["repetitions"]) for row in read(tmp_path, post)]
    assert builds == [(None, 5), ("aaa", 5), ("bbb", 3)]


SETTINGS = "main: n_kv_max = 4096, n_batch = 2048, n_ubatch = 256, flash_attn = 1, n_threads = 8"
BATCHED = f"""{SETTINGS}, is_pp_shared = 0

|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|----------|
|   256 |     64 |    4 |   1280 |    2.000 |   512.00 |    8.000 |    32.00 |   10.000 |   128.00 |
"""
SWEEP = f"""{SETTINGS}
|    PP |     TG |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |
|-------|--------|--------|----------|----------|----------|----------|
|   256 |     64 |   1024 |    0.500 |   512.00 |    2.000 |    32.00 |
"""
BATCHED_JSON = '{"n_ubatch": 256, "n_threads": 8, "pp": 0, "tg": 64, "pl": 2, "n_kv": 128, '
BATCHED_JSON += '"speed_pp": -nan, "speed_tg": 32.0}'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (BATCHED, [(256, 0, 0, 4, 512), (0, 64, 256, 4, 32)]),
        (BATCHED.replace("shared = 0", "shared = 1"), [(256, 0, 0, 1, 512), (0, 64, 256, 4, 32)]),
        (SWEEP, [(256, 0, 1024, 1, 512), (0, 64, 1024, 1, 32)]),
        (BATCHED_JSON, [(0, 64, 0, 2, 32)]),
    ],
    ids=["batched", "shared prompt", "sweep", "jsonl"],
)
def test_reads_llama_cpps_other_benchmarks(tmp_path, text, expected):
    rows = read(tmp_path, text)
    names = ("n_prompt", "n_gen", "n_depth", "n_seqs", "avg_ts")
    assert [tuple(row[name] for name in names) for row in rows] == expected
    assert {(row["n_threads"], row["n_ubatch"], row["repetitions"]) for row in rows} == {
        (8, 256, 1)
    }


@pytest.mark.parametrize(
    "data",
    [b"", LOG, bytes(range(256)), b"SQLite format 3\0" + b"x" * 200, '{"a":' * 10**5, "[1, 2]"],
    ids=["empty", "log", "binary", "sqlite", "deep", "numbers"],
)
def test_refuses_a_file_without_results(tmp_path, data):
    with pytest.raises(ResultFileError, match=r"results\.txt"):
        read(tmp_path, data)
