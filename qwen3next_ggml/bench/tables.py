"""Result rows as Markdown: llama-bench's table with further columns."""

from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import TextIO

from .cases import Case, name_of_test
from .fields import HEADINGS, PEER, Row, params_text, ratio_of, size_text
from .readers import speed_of
from .stats import CONFIDENCE, speed_up
from .writers import Layout, Writer, escape_markdown

_WIDEST = {"t/s": "00000.00 ± 000.00", "llama.cpp t/s": "00000.00 ± 000.00", "GB/s": "000.0 (00%)"}
SYNTHETIC_NOTE = "The model is synthetic: real layer shapes and weight types, random weights."


def number(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def percentage(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def test_of(row: Row) -> str:
    return name_of_test(row["n_prompt"], row["n_gen"], row["n_depth"])


def setting_text(name: str, value: object) -> str:
    if name == "model_filename":
        return PureWindowsPath(str(value)).name  # splits at either kind of slash
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def peer_cells(row: Row) -> dict[str, str]:
    ratio = ratio_of(row)
    return {
        "llama.cpp t/s": f"{row['peer_ts']:.2f} ± {row['peer_stddev_ts']:.2f}" if ratio else "",
        "speed-up": str(ratio or ""),
        "llama.cpp's settings": row["peer_settings"] or "",
    }


def traffic_text(row: Row) -> str:
    share = f" ({row['bandwidth_share']:.0%})" if row["bandwidth_share"] else ""
    return number(row["gb_per_s"], 1) + share


class SpeedTable(Writer):
    """`settings` are the fields that get a column, besides those that llama-bench always shows."""

    def __init__(self, stream: TextIO, settings: Sequence[str], cases: Sequence[Case], peer: bool):
        super().__init__(stream)
        self._settings, self._peer = list(settings), peer
        names = (name_of_test(case.n_prompt, case.n_gen, case.n_depth) for case in cases)
        self._longest_test = max(names, key=len)
        self._layout: Layout | None = None
        self._rows: list[Row] = []
        self._peer_commit = ""
        self._first_kernels: dict[tuple[object, ...], Row] = {}

    def format(self, row: Row) -> str:
        if row["engine"] == PEER:
            self._peer_commit = row["build_commit"]
            return ""
        if not self._rows:
            always = ["n_threads"] if row["devices"] == "none" else ["n_gpu_layers"]
            fitted = [name for name in ("n_cpu_moe", "moe_cache_mib") if row[name]]
            self._settings = list(dict.fromkeys([*always, *fitted, *self._settings]))
        self._rows.append(row)
        cells, header = self._cells(row), ""
        if not self._layout:
            widest = _WIDEST | {"test": self._longest_test, "kernels": "portable"}
            widest |= dict.fromkeys(["gain", "speed-up"], "00.00x (00.00 to 00.00)")
            self._layout = Layout([cells, {name: widest.get(name, "") for name in cells}])
            header = self._layout.header()
        return header + self._layout.line(cells)

    def _cells(self, row: Row) -> dict[str, str]:
        cells = {
            "model": row["model_type"],
            "size": size_text(row["model_size"]),
            "params": params_text(row["model_n_params"]),
            "backend": row["backends"],
            **{HEADINGS.get(name, name): setting_text(name, row[name]) for name in self._settings},
            "test": test_of(row),
            "t/s": str(speed_of(row)),
        }
        if "moe_cache_mib" in self._settings:
            cells["hits"] = percentage(row["hit_rate"])
        if "locality" in self._settings:
            cells["LRU hits"] = percentage(row["lru_hit_rate"])
        if "kernels" in self._settings:
            others = (name for name in self._settings if name != "kernels")
            if row["searched"]:
                others = (name for name in others if name != "n_ubatch")
            key = row["model_filename"], cells["test"], *(row[name] for name in others)
            first = self._first_kernels.setdefault(key, row)
            cells["gain"] = "" if first is row else str(speed_up(speed_of(row), speed_of(first)))
        if self._peer:
            return cells | peer_cells(row)
        return cells | {
            "first ms": number(row["ttft_ms"], 1),
            "p50 ms": number(row["latency_p50_ms"]),
            "p99 ms": number(row["latency_p99_ms"]),
            "GB/s": traffic_text(row),
            "peak RAM": size_text(row["peak_memory_bytes"]),
        }

    def close(self) -> None:
        if not self._rows:
            return
        row = self._rows[-1]
        notes = [
            f"build: {row['build_commit']} ({row['engine']}), repetitions: {row['repetitions']}"
        ]
        if self._peer_commit:
            notes.append(
                f"Beside llama.cpp {self._peer_commit}, in {row['runs']} alternating turns each; "
                f"intervals are at {CONFIDENCE:.0%}."
            )
        if any(row["synthetic"] for row in self._rows):
            notes.append(SYNTHETIC_NOTE)
        self.stream.write("\n" + "".join(f"{escape_markdown(note)}\n" for note in notes))
