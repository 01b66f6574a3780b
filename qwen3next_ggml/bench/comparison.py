"""Matches the rows of several result sets by their settings."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from .cases import name_of_test
from .fields import OURS, PEER, Row, size_text
from .readers import speed_of
from .stats import Ratio, Speed, speed_up
from .tables import setting_text

TEST = ("n_prompt", "n_gen", "n_depth", "n_seqs")

STRICT = (
    *("model_type", "model_size", "n_threads", "n_gpu_layers", "n_cpu_moe", "n_batch", "n_ubatch"),
    *("type_k", "type_v", "flash_attn", "no_kv_offload", "embeddings", "tensor_buft_overrides"),
    *("locality", "timed", "imposed_length", "n_long_prompt"),
)
"""Rows that both state one of these match only if they agree on it."""

SOFT = (
    *("model_filename", "kernels", "backends", "devices", "tensor_split", "split_mode", "main_gpu"),
    *("n_ctx", "load_mode", "lazy_mode", "no_host", "repack", "no_op_offload", "cpu_mask"),
    *("cpu_strict", "poll", "fit_target", "fit_min_ctx", "build_commit", "cpu_info", "gpu_info"),
    *("moe_cache_mib", "draft"),
)
"""These are what people compare. They only decide between several possible matches."""

_PEER_ONLY = ("flash_attn", "load_mode", "lazy_mode", "no_host", "repack", "no_op_offload")
_SEARCHED = {
    OURS: ("n_batch", "n_ubatch"),
    PEER: ("n_batch", "n_ubatch", "n_cpu_moe", "moe_cache_mib", *_PEER_ONLY),
}
_SIZE_LABEL = re.compile(r" (\?B|[\d.x]+[BM](\.A[\d.]+B)?)(?= )")
_EVERY_LAYER = 99  # the default of older llama-bench


@dataclass(frozen=True, eq=False)
class Entry:
    """The rows of one set that have the same test and settings, pooled."""

    test: tuple[int, ...]
    settings: Row
    speed: Speed

    @property
    def name(self) -> str:
        return name_of_test(*self.test)


@dataclass(frozen=True)
class Series:
    name: str
    entries: list[Entry]

    @classmethod
    def of(cls, name: str, rows: Iterable[Row]) -> "Series":
        groups = defaultdict(list)
        for row in rows:
            groups[tuple(row[field] for field in TEST), tuple(_settings(row).items())].append(row)
        entries = [
            Entry(test, dict(settings), Speed.pooled([speed_of(row) for row in alike]))
            for (test, settings), alike in groups.items()
        ]
        return cls(name, entries)


@dataclass(frozen=True)
class Match:
    base: Entry
    new: Entry
    ratio: Ratio


@dataclass(frozen=True)
class Comparison:
    base: Series
    new: Series
    matches: list[Match]

    def unmatched(self) -> list[tuple[Series, Entry]]:
        matched = {entry for match in self.matches for entry in (match.base, match.new)}
        sides = self.base, self.new
        return [(side, entry) for side in sides for entry in side.entries if entry not in matched]

    def regressions(self, least: float) -> list[Match]:
        return [m for m in self.matches if m.ratio.value < least and not m.ratio.within_noise]


def split_series(files: Sequence[tuple[str, list[Row]]]) -> list[Series]:
    """A series for each file; or, of a single file, one for each engine or build in it."""
    if len(files) > 1:
        # Of a run beside the peer, it is our side that other files are compared with.
        return [
            Series.of(name, [row for row in rows if row.get("engine") != PEER] or rows)
            for name, rows in files
        ]
    name, rows = files[0]
    builds = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.get("engine") == OURS):
        builds[row.get("engine", PEER), row.get("build_commit", "")].append(row)
    if len(builds) == 1:
        return [Series.of(name, rows)]
    engines = [engine for engine, _ in builds]
    return [
        Series.of(engine if engines.count(engine) == 1 else f"{engine} {commit}", rows)
        for (engine, commit), rows in builds.items()
    ]


def compare(base: Series, new: Series, ignored: Collection[str] = ()) -> Comparison:
    strict = [name for name in STRICT if name not in ignored]
    pairs = {
        (old, entry): len(differences(old, entry, (*STRICT, *SOFT)))
        for entry in new.entries
        for old in base.entries
        if old.test == entry.test and not differences(old, entry, strict)
    }
    closest: dict[Entry, int] = {}
    for pair, distance in pairs.items():
        for entry in pair:
            closest[entry] = min(distance, closest.get(entry, distance))
    matches = [
        Match(old, entry, speed_up(entry.speed, old.speed))
        for (old, entry), distance in pairs.items()
        if distance == closest[old] == closest[entry]
    ]
    return Comparison(base, new, matches)


def differences(first: Entry, second: Entry, names: Iterable[str]) -> list[str]:
    """The settings that both state, with different values."""
    a, b = first.settings, second.settings
    return [name for name in names if name in a and name in b and a[name] != b[name]]


def varying(entries: Sequence[Entry]) -> list[str]:
    """The settings that tell these entries apart."""
    return [
        name
        for name in (*STRICT, *SOFT)
        if len({entry.settings[name] for entry in entries if name in entry.settings}) > 1
    ]


def _settings(row: Row) -> Row:
    """A row's settings, spelled alike for every format and version, less those without effect."""
    settings = {"timed": "steps"} | {name: row[name] for name in (*STRICT, *SOFT) if name in row}
    if "model_type" in row:
        # Versions disagree on the label of a model's size, and the size itself says more.
        name = _SIZE_LABEL.sub("", row["model_type"]) if "model_size" in row else row["model_type"]
        settings["model_type"] = name.replace("mostly ", "")
    if "model_size" in row:
        settings["model_size"] = size_text(row["model_size"])
    if "model_filename" in row:
        settings["model_filename"] = setting_text("model_filename", row["model_filename"])
    if not 0 <= row.get("n_gpu_layers", 0) < _EVERY_LAYER:
        settings["n_gpu_layers"] = "all"
    engine = row.get("engine", OURS if "kernels" in row else PEER)
    unknown = [
        *(_PEER_ONLY if engine == OURS else ()),
        *(_SEARCHED.get(engine, ()) if row.get("searched") else ()),
        *(["flash_attn"] if row.get("flash_attn") == -1 else ()),
        *(["n_gpu_layers", "n_cpu_moe", "devices"] if row.get("backends") == "CPU" else ()),
    ]
    return {name: value for name, value in settings.items() if name not in unknown}
