"""Reads results of ours or of any llama-bench, in any of their formats, as people pass them on."""

import codecs
import contextlib
import csv
import json
import math
import re
import sqlite3
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from .._base.printable import printable
from ..errors import Error
from .cases import DEFAULT_BATCH, DEFAULT_UBATCH
from .fields import FIELDS, HEADINGS, Row
from .stats import Sample, Speed
from .writers import EXTRA_KEY, EXTRA_TABLE, FORMULA_STARTS

LLAMA_BENCH_REPETITIONS = 5

Records = Iterator[tuple[str, Row]]
"""Raw rows, each with its place for error messages."""

_ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OBJECT = re.compile(r'(?:^|[\[,])[ \t]*(?=\{\s*")', re.MULTILINE)
_TEST = re.compile(r"(?:pp ?(\d+))?(?: ?\+ ?)?(?:tg ?(\d+))?(?: ?@ ?d(\d+))?", re.IGNORECASE)
_SPEED = re.compile(r"(\d[\d.,]*)(?:[^\d.,]+(\d[\d.,]*))?")  # "±" survives few encodings
_SQL_VALUE = re.compile(r"\s*(?:'((?:[^']|'')*)'|([^\s,']+))\s*(?:,|$)")
_FIELD_OF = {heading: name for name, heading in HEADINGS.items()}
_WORDS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0, "auto": -1}
_SUMMARIES = ("total", "sum", "average")  # rows that people add in a spreadsheet
_UNITS = {"mib": 2**20, "gib": 2**30, "m": 1e6, "b": 1e9}

# llama-bench's Markdown has a column for these only where they differ from the default.
_UNSHOWN = {
    "n_batch": DEFAULT_BATCH,
    "n_ubatch": DEFAULT_UBATCH,
    "type_k": "f16",
    "type_v": "f16",
    "n_cpu_moe": 0,
    "no_kv_offload": False,
}


class ResultFileError(Error):
    """A file of benchmark results cannot be read."""


def read_results(path: Path, repetitions: int = LLAMA_BENCH_REPETITIONS) -> list[Row]:
    """The file's rows, with the fields that it has. `-` is standard input.

    `repetitions` is assumed where the format does not record their number.
    """
    data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    if data.startswith(b"SQLite format 3\0"):
        records = list(_sqlite_records(path))
    else:
        text, name = _ANSI.sub("", _decode(data)), str(path)
        records = (
            list(_sql_records(text, name))
            or list(_csv_records(text, name))
            or list(_markdown_records(text, name))
            or list(json_records(text, name))
        )
    if not records:
        raise ResultFileError(
            f"{path}, line 1: found no benchmark results. They can be llama-bench's or ours, "
            "as md, csv, json, jsonl, sql or an SQLite database."
        )
    rows = []
    for place, record in records:
        try:
            rows.append(_normalised(record, repetitions))
        except ValueError as error:
            raise ResultFileError(f"{place}: {printable(str(error))}") from None
    return rows


def speed_of(row: Row) -> Speed:
    mean = row["avg_ts"]
    runs = Sample(mean, row.get("runs_stddev_ts") or 0.0, row.get("runs") or 1)
    return Speed(Sample(mean, row["stddev_ts"], row["repetitions"]), runs)


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif data.count(0) > len(data) // 4:
        encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    else:
        encoding = "utf-8"
    # Files that were joined have a BOM inside too.
    return re.sub(r"\r+\n|\r", "\n", data.decode(encoding, errors="replace").replace("\ufeff", ""))


def _place(name: str, text: str, offset: int) -> str:
    line = text.count("\n", 0, offset) + 1
    return f"{name}, line {line}"


def json_records(text: str, name: str) -> Records:
    """The objects of json or jsonl, even with logs between them or the closing bracket missing."""
    decoder, end = json.JSONDecoder(strict=False), 0
    while start := _OBJECT.search(text, end):
        try:
            record, end = decoder.raw_decode(text, start.end())
        except json.JSONDecodeError as error:
            place = _place(name, text, min(error.pos, len(text.rstrip())))
            raise ResultFileError(f"{place}: damaged JSON ({error.msg})") from None
        except (RecursionError, ValueError):
            raise ResultFileError(f"{_place(name, text, start.end())}: damaged JSON") from None
        if not FIELDS.keys().isdisjoint(record):
            yield _place(name, text, start.end()), record


def _field_name(heading: str) -> str:
    heading = heading.strip().lower()
    return _FIELD_OF.get(heading, heading)


def _is_header(names: list[str]) -> bool:
    return "avg_ts" in names or {"test", "t/s"} <= set(names)


def _markdown_records(text: str, name: str) -> Records:
    lines = [line.lstrip("> \t").rstrip() for line in text.split("\n")]
    stated = set(re.findall(r"^build: .*, repetitions: (\d+)", text, re.MULTILINE))
    common = {"repetitions": stated.pop()} if len(stated) == 1 else {}
    header: list[str] = []
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True), 1):
        if "|" not in line or _is_rule(line):
            continue
        cells = [""]
        for escaped, character in re.findall(r"\\([^\w\s]|_)|(.)", line.removeprefix("|")):
            if character == "|":
                cells.append("")
            elif character not in ("*", "`"):
                cells[-1] += escaped or character
        cells = [cell.strip() for cell in (cells[:-1] if line.endswith("|") else cells)]
        if _is_header(names := [_field_name(cell) for cell in cells]):
            header = names
        elif _is_rule(following):  # some other table begins
            header = []
        elif header and len(cells) == len(header):
            yield f"{name}, line {number}", common | dict(zip(header, cells, strict=True))
        elif header and line.startswith("|"):
            raise ResultFileError(
                f"{name}, line {number}: the row has {len(cells)} cells, its header {len(header)}"
            )


def _is_rule(line: str) -> bool:
    return "|" in line and "-" in line and not line.strip("|-: ")


def _csv_records(text: str, name: str) -> Records:
    """Also reads a spreadsheet's semicolons or tabs, and a table copied from a web page."""
    lines = enumerate(text.split("\n"), 1)
    header: list[str] = []
    delimiter = ","
    for number, line in lines:
        for candidate in ",;\t":
            names = [_field_name(cell.strip(' "')) for cell in line.split(candidate)]
            if len(names) > 1 and _is_header(names):
                header, delimiter = names, candidate
                break
        else:
            # A log line has few delimiters and does not begin with a quoted field.
            is_row = line.startswith('"') or line.count(delimiter) > len(header) // 2
            if not header or not is_row or not line.strip(delimiter + ' "'):
                continue
            while line.startswith('"') and line.count('"') % 2 and (more := next(lines, None)):
                line += "\n" + more[1]
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error as error:
                raise ResultFileError(f"{name}, line {number}: {error}") from None
            if len(cells) == 1 or cells[0].strip().lower() in _SUMMARIES:
                continue
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise ResultFileError(
                    f"{name}, line {number}: the row has {len(cells)} fields, "
                    f"its header {len(header)}"
                )
            yield f"{name}, line {number}", dict(zip(header, map(_unguarded, cells), strict=False))


def _unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and cell[1:].lstrip(" ").startswith(FORMULA_STARTS) else cell


def _sql_records(text: str, name: str) -> Records:
    """Parsed rather than executed, since the statements come from a stranger."""
    records: list[tuple[str, Row]] = []
    for line in re.finditer(rf"^INSERT INTO (llama_bench|test|{EXTRA_TABLE}) (.*)", text, re.M):
        place = _place(name, text, line.start())
        parts = re.fullmatch(r"\((.*?)\) VALUES \((.*)\);\s*", line[2])
        columns = parts[1].split(", ") if parts else []
        values = [
            None if bare == "NULL" else bare or quoted.replace("''", "'")
            for quoted, bare in _SQL_VALUE.findall(parts[2] if parts else "")
        ]
        if not columns or len(values) != len(columns):
            raise ResultFileError(f"{place}: damaged INSERT statement")
        if line[1] != EXTRA_TABLE:
            records.append((place, {}))
        if records:
            records[-1][1].update(zip(columns, values, strict=True))
    yield from records


def _sqlite_records(path: Path) -> Records:
    try:
        uri = f"{path.absolute().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            database.row_factory = sqlite3.Row
            database.text_factory = lambda text: text.decode(errors="replace")
            listed = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            known = {row["name"] for row in listed} & {"llama_bench", "test", EXTRA_TABLE}
            tables = {
                table: [dict(row) for row in database.execute(f"SELECT * FROM {table}")]
                for table in sorted(known)
            }
    except sqlite3.Error as error:
        raise ResultFileError(f"{path}: damaged SQLite database ({error})") from None
    extras = {tuple(map(row.get, EXTRA_KEY)): row for row in tables.pop(EXTRA_TABLE, [])}
    for table, rows in tables.items():
        for number, row in enumerate(rows, 1):
            extra = extras.get(tuple(map(row.get, EXTRA_KEY)), {})
            yield f"{path}, table {table}, row {number}", row | extra


def _normalised(record: Row, repetitions: int) -> Row:
    record = {name: value for name, value in record.items() if value not in (None, "")}
    if "t/s" in record or "test" in record:
        record = _UNSHOWN | _from_table_cells(record)
    row: Row = {name: _typed(name, value) for name, value in record.items() if name in FIELDS}
    if "use_mmap" in record:
        row["load_mode"] = "mmap" if _number("use_mmap", record["use_mmap"]) else "none"
    for name in ("avg_ts", "n_prompt", "n_gen"):
        if name not in row:
            raise ValueError(f"the row has no {name}")
    if row["avg_ts"] <= 0 or row.setdefault("stddev_ts", 0.0) < 0:
        raise ValueError(f"{row['avg_ts']} ± {row['stddev_ts']} tokens/s is not a possible speed")
    samples = record.get("samples_ts") or record.get("samples_ns")
    if isinstance(samples, list):
        row["repetitions"] = len(samples)
    # llama-bench gives a single repetition a deviation of zero.
    row.setdefault("repetitions", repetitions if row["stddev_ts"] else 1)
    if min(row["repetitions"], row.get("runs", 1)) < 1:
        raise ValueError("the row has no repetitions")
    return {"n_depth": 0, "n_seqs": 1} | row


def _from_table_cells(cells: Row) -> Row:
    test = _TEST.fullmatch(str(cells.get("test", "")).strip())
    if not test or not (test[1] or test[2]):
        raise ValueError(f"{cells.get('test', '')!r} is not a test, such as pp512 or tg128")
    speed = _SPEED.fullmatch(str(cells.get("t/s", "")).strip())
    if not speed:
        raise ValueError(f"{cells.get('t/s', '')!r} is not a speed, such as 12.34 ± 0.56")
    row = cells | {"avg_ts": speed[1], "stddev_ts": speed[2] or 0}
    row.update(n_prompt=test[1] or 0, n_gen=test[2] or 0, n_depth=test[3] or 0)
    for heading, name in (("size", "model_size"), ("params", "model_n_params")):
        amount, _, unit = str(cells.get(heading, "")).strip().partition(" ")
        if unit.lower() in _UNITS:
            row[name] = round(_number(heading, amount) * _UNITS[unit.lower()])
    return row


def _typed(name: str, value: object) -> object:
    kind = FIELDS[name]
    if kind is not str:
        return kind(_number(name, value))
    return " ".join(unicodedata.normalize("NFKC", _ANSI.sub("", str(value))).split())


def _number(name: str, value: object) -> float:
    text = re.sub(r"[\s']", "", str(value).lower()).replace("\N{MINUS SIGN}", "-")
    if text in _WORDS and FIELDS.get(name) is not float:
        return _WORDS[text]
    if FIELDS.get(name) is int and re.fullmatch(r"-?[1-9]\d{0,2}([.,]\d{3})+", text):
        text = re.sub(r"[.,]", "", text)
    elif re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"{name} is {value!r}, which is ambiguous: write it with a decimal point")
    elif text.rfind(",") > text.rfind("."):
        text = text.replace(".", "").replace(",", ".")
    try:
        if math.isfinite(number := float(text.replace(",", ""))):
            return number
    except ValueError:
        pass
    raise ValueError(f"{name} is {value!r}, not a number")
