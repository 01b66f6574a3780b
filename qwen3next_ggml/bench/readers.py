"""Reads results of ours or of any llama-bench, in any of their formats, as people pass them on."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from .._base import text as texts
from .._base.printable import printable
from .cases import DEFAULT_BATCH, DEFAULT_UBATCH
from .fields import FIELDS, Row
from .records import Record, ResultFileError, sqlite_records, text_records
from .stats import Sample, Speed

LLAMA_BENCH_REPETITIONS = 5

log = logging.getLogger(__name__)

_FIELDS = FIELDS | {"timed": str, "draft": str, "imposed_length": float, "n_long_prompt": int}
_ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TEST = re.compile(r"(?:pp ?(\d+))?(?: ?\+ ?)?(?:tg ?(\d+))?(?: ?@ ?d(\d+))?", re.IGNORECASE)
_SPEED = re.compile(r"(\d[\d.,]*)(?:[^\d.,]+(\d[\d.,]*))?")  # "±" survives few encodings
_WORDS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0, "auto": -1}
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


def read_results(path: Path, repetitions: int = LLAMA_BENCH_REPETITIONS) -> list[Row]:
    """The file's rows, with the fields that it has. `-` is standard input.

    A damaged row is left out with a warning. `repetitions` is assumed where the format does not
    record their number.
    """
    rows: list[Row] = []
    faults = []
    for record in _records(path):
        try:
            if record.damage:
                raise ValueError(record.damage)
            rows += [_normalised(cells, repetitions) for cells in _tests(record.cells)]
        except ValueError as error:
            faults.append(f"{record.place}: {printable(str(error))}")
    if not rows:
        raise ResultFileError(
            faults[0]
            if faults
            else f"{path}, line 1: found no benchmark results. They can be ours or those of "
            "llama-bench, llama-batched-bench or llama-sweep-bench, as md, csv, json, jsonl, sql "
            "or an SQLite database."
        )
    for fault in faults:
        log.warning("warning: skipped %s", fault)
    return rows


def speed_of(row: Row) -> Speed:
    mean = row["avg_ts"]
    runs = Sample(mean, row.get("runs_stddev_ts") or 0.0, row.get("runs") or 1)
    return Speed(Sample(mean, row["stddev_ts"], row["repetitions"]), runs)


def _records(path: Path) -> list[Record]:
    data = texts.read_bytes(path)
    if data.startswith(b"SQLite format 3\0"):
        return list(sqlite_records(path))
    # Whatever counts is ASCII. Files that were joined have a byte order mark inside too.
    text = _ANSI.sub("", texts.decode(data, errors="replace")).replace("\ufeff", "")
    return text_records(re.sub(r"[^\S\n\t]", " ", text), str(path))


def _tests(cells: Row) -> Iterator[Row]:
    """A row of llama-batched-bench or llama-sweep-bench holds two tests, each timed once.

    The first generates after its prompts. The second runs both tests at the depth `n_kv`.
    """
    if "speed_tg" not in cells:
        yield cells | _of_replies(cells) | _of_server(cells)
        return
    pp, tg = (_number(name, cells.get(name), whole=True) for name in ("pp", "tg"))
    batched = "pl" in cells
    n_seqs = cells["pl"] if batched else 1
    depth = 0 if batched else _number("n_kv", cells.get("n_kv"), whole=True)
    if pp:
        prompts = 1 if _number("is_pp_shared", cells.get("is_pp_shared", 0)) else n_seqs
        test = {"n_prompt": pp, "n_gen": 0, "n_depth": depth, "n_seqs": prompts}
        yield cells | test | {"avg_ts": cells.get("speed_pp")}
    if tg:
        test = {"n_prompt": 0, "n_gen": tg, "n_depth": pp if batched else depth, "n_seqs": n_seqs}
        yield cells | test | {"avg_ts": cells["speed_tg"]}


def _of_replies(cells: Row) -> Row:
    """`bench --spec-type` times only what follows its prompt."""
    if not (draft := cells.get("draft") or cells.get("drafts")):
        return {}
    is_imposed = cells.get("imposed_length") or "imposed" in str(cells.get("tokens a step"))
    timed = "imposed drafts" if is_imposed else "replies"
    return {"timed": timed, "draft": draft, "n_prompt": 0, "n_depth": cells.get("n_prompt")}


def _of_server(cells: Row) -> Row:
    if not (n_clients := cells.get("n_clients") or cells.get("clients")):
        return {}
    names = {"engine": cells.get("server"), "model_filename": cells.get("model")}
    return names | {"timed": "a server", "n_seqs": n_clients}


def _normalised(record: Row, repetitions: int) -> Row:
    record = {name: value for name, value in record.items() if value not in (None, "")}
    if "t/s" in record or "test" in record:
        record = _UNSHOWN | _from_table_cells(record)
    row: Row = {name: _typed(name, value) for name, value in record.items() if name in _FIELDS}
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
    kind = _FIELDS[name]
    if kind is not str:
        return kind(_number(name, value, whole=kind is int))
    return " ".join(unicodedata.normalize("NFKC", _ANSI.sub("", str(value))).split())


def _number(name: str, value: object, whole: bool = False) -> float:
    text = re.sub(r"[\s']", "", str(value).lower()).replace("\N{MINUS SIGN}", "-")
    if text in _WORDS and _FIELDS.get(name) is not float:
        return _WORDS[text]
    if whole and re.fullmatch(r"-?[1-9]\d{0,2}([.,]\d{3})+", text):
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
