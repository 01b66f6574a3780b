"""Writes rows as they come. Text stays text in every format."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from .._base.printable import printable
from .fields import LLAMA_BENCH, Row

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
"""A CSV field that starts with one of these is written after an apostrophe."""

EXTRA_TABLE = "qwen3next_bench"
EXTRA_KEY = ("build_commit", "test_time", "avg_ns")
"""The columns that join a row of extra fields to its row in llama-bench's table."""

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=:)/(?=/)|@(?=\w)")


class Writer:
    def __init__(self, stream: TextIO):
        self.stream = stream

    def write(self, row: Row) -> None:
        self.stream.write(self.format(row))
        self.stream.flush()

    def format(self, row: Row) -> str:
        raise NotImplementedError

    def close(self) -> None:
        """Finish the document, leaving the stream open."""


class JsonLines(Writer):
    def format(self, row: Row) -> str:
        return json.dumps(row) + "\n"


class Json(Writer):
    _started = False

    def format(self, row: Row) -> str:
        before, self._started = ",\n" if self._started else "[\n", True
        fields = ",\n".join(f"    {json.dumps(name)}: {json.dumps(row[name])}" for name in row)
        return f"{before}  {{\n{fields}\n  }}"

    def close(self) -> None:
        self.stream.write("\n]\n" if self._started else "[]\n")


class Csv(Writer):
    def __init__(self, stream: TextIO, fields: Iterable[str]):
        super().__init__(stream)
        self._fields = list(fields)
        self._writer = csv.writer(stream, quoting=csv.QUOTE_ALL, lineterminator="\n")
        stream.write(",".join(self._fields) + "\n")

    def write(self, row: Row) -> None:
        self._writer.writerow(_csv_value(row[name]) for name in self._fields)
        self.stream.flush()


def _csv_value(value: object) -> object:
    if isinstance(value, str):
        value = value.replace("\0", "\ufffd")
        return "'" + value if value.lstrip(" ").startswith(FORMULA_STARTS) else value
    return int(value) if isinstance(value, bool) else value


class Sql(Writer):
    def __init__(self, stream: TextIO, tables: Mapping[str, Mapping[str, type[Any]]]):
        super().__init__(stream)
        self._tables = tables
        kinds = {str: "TEXT", float: "REAL", int: "INTEGER", bool: "INTEGER"}
        for table, fields in tables.items():
            columns = ",\n".join(f"  {name} {kinds[kind]}" for name, kind in fields.items())
            stream.write(f"CREATE TABLE IF NOT EXISTS {table} (\n{columns}\n);\n\n")

    def format(self, row: Row) -> str:
        return "".join(
            f"INSERT INTO {table} ({', '.join(fields)}) "
            f"VALUES ({', '.join(_sql_value(row[name]) for name in fields)});\n"
            for table, fields in self._tables.items()
        )


def _sql_value(value: object) -> str:
    if isinstance(value, str):
        return "'" + printable(value).replace("'", "''") + "'"
    return "NULL" if value is None else str(int(value) if isinstance(value, bool) else value)


def machine_writer(
    form: str, stream: TextIO, table: str, fields: Mapping[str, type[Any]]
) -> Writer:
    """The writer of csv, json, jsonl or sql."""
    if form == "csv":
        return Csv(stream, fields)
    if form != "sql":
        return {"json": Json, "jsonl": JsonLines}[form](stream)
    if table != "llama_bench":
        return Sql(stream, {table: fields})
    # llama-bench may have made its table already, so our extra fields get their own.
    extra = {
        name: kind for name, kind in fields.items() if name not in LLAMA_BENCH or name in EXTRA_KEY
    }
    return Sql(stream, {table: LLAMA_BENCH, EXTRA_TABLE: extra})


def escape_markdown(text: str) -> str:
    return _MARKUP.sub(lambda match: "\\" + match[0], printable(text))


class Layout:
    """The columns of a Markdown table, made as wide as some sample rows."""

    def __init__(self, samples: Sequence[Mapping[str, str]]):
        self._widths = {
            heading: max(3, len(heading), *(len(escape_markdown(row[heading])) for row in samples))
            for heading in samples[0]
        }
        self._numeric = {
            heading: all(re.match(r"-?\d|$", row[heading]) for row in samples)
            for heading in samples[0]
        }

    def header(self) -> str:
        rules = (
            "-" * (width - 1) + (":" if self._numeric[heading] else "-")
            for heading, width in self._widths.items()
        )
        return self.line({name: name for name in self._widths}) + f"| {' | '.join(rules)} |\n"

    def line(self, cells: Mapping[str, str]) -> str:
        padded = (
            (str.rjust if self._numeric[name] else str.ljust)(escape_markdown(cells[name]), width)
            for name, width in self._widths.items()
        )
        return f"| {' | '.join(padded)} |\n"


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    layout = Layout(rows)
    return layout.header() + "".join(map(layout.line, rows))
