"""Finds the rows in a file of results, among logs and prose. Their values stay as written."""

import contextlib
import csv
import json
import re
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import Error
from .fields import FIELDS, HEADINGS, OURS, Row
from .writers import EXTRA_KEY, EXTRA_TABLE, FORMULA_STARTS

_OBJECT = re.compile(r'(?:^|[\[,])[ \t]*(?=\{\s*")', re.MULTILINE)
_INSERT = re.compile(rf"^[> \t]*INSERT +INTO +(llama_bench|test|{EXTRA_TABLE}) ", re.MULTILINE)
_INSERTED = re.compile(r"\s*\(([^)]*)\)\s*VALUES\s*\(((?:'[^']*'|[^')])*)\)\s*;")
_SQL_VALUE = re.compile(r"\s*(?:'((?:[^']|'')*)'|([^\s,']+))\s*(?:,|$)")
_FOOTER = re.compile(rf"[*`]*build: (\S+) \((\d+|{OURS})\)(?:, repetitions: (\d+))?")
_BANNER = re.compile(r"build: \d+ \((\w+)\) with")
_SUMMARIES = ("total", "sum", "average")  # rows that people add in a spreadsheet
_MOST_LINES_IN_A_ROW = 50

# llama-batched-bench and llama-sweep-bench name their columns otherwise in JSON.
_FIELD_OF = {heading: name for name, heading in HEADINGS.items()}
_FIELD_OF |= {"b": "pl", "s_pp t/s": "speed_pp", "s_tg t/s": "speed_tg"}


class ResultFileError(Error):
    """A file of benchmark results cannot be read."""


@dataclass
class Record:
    place: str
    cells: Row = field(default_factory=dict)
    damage: str | None = None


def text_records(text: str, name: str) -> list[Record]:
    for reader in (_sql_records, _csv_records, _markdown_records, _json_records):
        if records := list(reader(text, name)):
            return records
    return []


def json_rows(text: str, name: str) -> Iterator[Row]:
    """The rows of a program's own output, which must be whole."""
    for record in _json_records(text, name):
        if record.damage:
            raise ResultFileError(f"{record.place}: {record.damage}")
        yield record.cells


def sqlite_records(path: Path) -> Iterator[Record]:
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
            yield Record(f"{path}, table {table}, row {number}", row | extra)


def _place(name: str, text: str, offset: int) -> str:
    line = text.count("\n", 0, offset) + 1
    return f"{name}, line {line}"


def _json_records(text: str, name: str) -> Iterator[Record]:
    """The objects of json or jsonl, even with logs between them or the closing bracket missing."""
    # printf writes these where a test had no tokens.
    text = re.sub(r'(?<=": )-?(nan|inf)(\(ind\))?(?=[,}])', "null", text)
    decoder, end = json.JSONDecoder(strict=False), 0
    while found := _OBJECT.search(text, end):
        start = found.end()
        try:
            cells, end = decoder.raw_decode(text, start)
        except (RecursionError, ValueError) as error:
            end = text.find("\n", start) + 1 or len(text)
            # An object that was cut short fails only in the next one.
            following = _OBJECT.search(text, end)
            last = len(text[: following.start() if following else None].rstrip())
            at = min(error.pos, last) if isinstance(error, json.JSONDecodeError) else start
            yield Record(_place(name, text, at), damage="damaged JSON")
        else:
            if "speed_tg" in cells or not FIELDS.keys().isdisjoint(cells):
                yield Record(_place(name, text, start), cells)


def _header(cells: list[str]) -> list[str] | None:
    """The fields that these headings name, if they head results."""
    headings = (" ".join(cell.lower().split()) for cell in cells)
    names = [_FIELD_OF.get(heading, heading) for heading in headings]
    marks = ({"avg_ts"}, {"test", "t/s"}, {"pp", "tg", "speed_pp", "speed_tg"})
    return names if len(names) > 1 and any(mark <= set(names) for mark in marks) else None


def _markdown_records(text: str, name: str) -> list[Record]:
    """llama-bench states its build after each table; the other benchmarks do so before."""
    lines = [line.lstrip("> \t").rstrip() for line in text.split("\n")]
    records: list[Record] = []
    table: list[Record] = []
    header: list[str] = []
    heading_line = ""
    stated: Row = {}
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True), 1):
        if footer := _FOOTER.match(line):
            build = {"build_commit": footer[1], "repetitions": footer[3]}
            build["engine"] = OURS if footer[2] == OURS else None
            for record in table:
                record.cells = build | record.cells
            table = []
        elif banner := _BANNER.search(line):
            stated = {"build_commit": banner[1]}
        elif re.search(r"n_kv_max ?=", line):
            stated |= dict(re.findall(r"(\w+) ?= ?(-?\d+)", line))
        elif "|" not in line or _is_rule(line):
            continue
        elif names := _header(cells := _markdown_cells(line)):
            header, heading_line, table = names, line, []
        elif _is_rule(following):  # some other table begins
            header = []
        # Vulkan's banner has bars too, but none at its start.
        elif header and (line[0] == "|" or (heading_line[0] != "|" and len(cells) == len(header))):
            record = Record(f"{name}, line {number}")
            if heading_line[-1] == "|" != line[-1]:
                cells.pop()  # a remark beside the row, or a cell that was cut short
            if len(cells) != len(header):
                record.damage = f"the row has {len(cells)} cells, its header {len(header)}"
            else:
                context = stated if "speed_tg" in header else {}
                record.cells = context | dict(zip(header, cells, strict=True))
            table.append(record)
            records.append(record)
    return records


def _markdown_cells(line: str) -> list[str]:
    cells = [""]
    for escaped, character in re.findall(r"\\([^\w\s]|_)|(.)", line.removeprefix("|")):
        if character == "|":
            cells.append("")
        elif character not in ("*", "`"):
            cells[-1] += escaped or character
    return [cell.strip() for cell in (cells[:-1] if line.endswith("|") else cells)]


def _is_rule(line: str) -> bool:
    return "|" in line and "-" in line and not line.strip("|-: ")


def _csv_records(text: str, name: str) -> Iterator[Record]:
    """Also reads a spreadsheet's semicolons or tabs, and a table copied from a web page."""
    lines = [f"{line}\n" for line in text.split("\n")]
    header: list[str] = []
    delimiter, at = ",", 0
    while at < len(lines):
        line, place = lines[at], f"{name}, line {at + 1}"
        readings = {each: _csv_row(lines[at : at + _MOST_LINES_IN_A_ROW], each) for each in ",;\t"}
        headers = {each: names for each in readings if (names := _header(readings[each][0]))}
        if headers:
            delimiter, header = next(iter(headers.items()))
        cells, length = readings[delimiter]
        whole = header and len(cells) >= len(header) and not any(cells[len(header) :])
        at += length if whole else 1
        if headers or not header or not line.strip(delimiter + ' "\n'):
            continue
        if cells and (len(cells) == 1 or cells[0].strip().lower() in _SUMMARIES):
            continue
        if whole:
            yield Record(place, dict(zip(header, map(_unguarded, cells), strict=False)))
        # A log line has few delimiters and does not begin with a quoted field.
        elif line.startswith('"') or line.count(delimiter) > len(header) // 2:
            fault = f"has {len(cells)} fields, its header {len(header)}"
            yield Record(place, damage=f"the row {fault if cells else 'is cut short'}")


def _csv_row(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """The first row's cells, or none if a quote stays open, and how many lines it takes."""
    open_quote = lines[0].count('"') % 2 == 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=open_quote)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return [], 1


def _unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and cell[1:].lstrip(" ").startswith(FORMULA_STARTS) else cell


def _sql_records(text: str, name: str) -> list[Record]:
    """Parsed rather than executed, since the statements come from a stranger."""
    records: list[Record] = []
    inserts = list(_INSERT.finditer(text))
    ends = [*(insert.start() for insert in inserts[1:]), len(text)]
    for insert, end in zip(inserts, ends, strict=False):
        place = _place(name, text, insert.start())
        parts = _INSERTED.match(text, insert.end(), end)
        columns = [column.strip() for column in parts[1].split(",")] if parts else []
        values = [
            None if bare == "NULL" else bare or quoted.replace("''", "'")
            for quoted, bare in _SQL_VALUE.findall(parts[2] if parts else "")
        ]
        if insert[1] != EXTRA_TABLE or not records:
            records.append(Record(place))
        if columns and len(values) == len(columns):
            records[-1].cells.update(zip(columns, values, strict=True))
        else:  # without its second statement, a row would lose its engine and its sequences
            records[-1].place, records[-1].damage = place, "damaged INSERT statement"
    return records
