"""Times whole replies, sampling included, with drafts and without."""

import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from .._engine import placement
from .._engine.generation import Options
from .._engine.reply import Timings
from .._native import ModelInfo
from .._text.prompts import Prompt
from ..model import Model
from .cases import Case, Effort
from .fields import HEADINGS, Row
from .ours import is_synthetic, open_model
from .stats import Sample
from .tables import SYNTHETIC_NOTE, number, setting_text
from .writers import Layout, Writer

log = logging.getLogger(__name__)

FIELDS: dict[str, type[Any]] = {
    **dict.fromkeys(["model_filename", "devices", "device_info", "kernels"], str),
    **dict.fromkeys(["draft", "test_time", "type_k", "type_v"], str),
    "synthetic": bool,
    **dict.fromkeys(["n_ubatch", "n_gpu_layers", "n_cpu_moe", "moe_cache_mib"], int),
    **dict.fromkeys(["n_threads", "n_seqs", "n_prompt", "n_gen", "drafted", "accepted"], int),
    **dict.fromkeys(["imposed_length", "tokens_per_step", "avg_ts", "stddev_ts"], float),
    **dict.fromkeys(["plain_ts", "plain_stddev_ts", "prompt_ts", "plain_prompt_ts"], float),
}

IMPOSED_NOTE = "The acceptance is imposed: drafts were computed, and accepted at random."
_SHORT_PROMPT = 16
_AS_GIVEN = ("kernels", "n_threads", "n_seqs", "n_gen", "n_ubatch", "type_k", "type_v")


@dataclass(frozen=True)
class Drafting:
    kind: str
    model: Path | None
    most: int | None
    imposed_length: float | None
    text: str | None  # a user's message; without one, the prompt is random tokens


@dataclass(frozen=True)
class _Side:
    info: ModelInfo
    is_synthetic: bool
    n_prompt: int
    replies: list[Timings]
    decode: Sample
    prompt: Sample


def run(case: Case, drafting: Drafting, effort: Effort) -> Row:
    plain = _measure(case, Drafting("none", None, None, None, drafting.text), effort)
    drafted = _measure(case, drafting, effort)
    info, timings = drafted.info, drafted.replies
    decoded = sum(each.generated_tokens - 1 for each in timings)
    accepted = sum(each.accepted_tokens for each in timings)
    n_drafted = sum(each.drafted_tokens for each in timings)
    if not n_drafted and drafting.kind != "none":
        log.warning("%s: no draft looked worth its cost, so none was made.", case)
    hardware = [d.description for d in placement.devices() if d.name in info.devices.split(",")]
    return {
        "model_filename": Path(case.model).name,
        "synthetic": drafted.is_synthetic,
        "devices": info.devices,
        "device_info": "; ".join(hardware),
        "draft": drafting.kind,
        "test_time": datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        **{name: getattr(case, name) for name in _AS_GIVEN},
        "n_gpu_layers": info.n_gpu_layers,
        "n_cpu_moe": info.n_cpu_moe,
        "moe_cache_mib": info.moe_cache_bytes >> 20,
        "n_prompt": drafted.n_prompt,
        "drafted": n_drafted,
        "accepted": accepted,
        "imposed_length": drafting.imposed_length,
        "tokens_per_step": decoded / max(decoded - accepted, 1),
        "avg_ts": drafted.decode.mean,
        "stddev_ts": drafted.decode.deviation,
        "plain_ts": plain.decode.mean,
        "plain_stddev_ts": plain.decode.deviation,
        "prompt_ts": drafted.prompt.mean,
        "plain_prompt_ts": plain.prompt.mean,
    }


def _measure(case: Case, drafting: Drafting, effort: Effort) -> _Side:
    """Each side has a load of its own, as the block costs every step a little."""
    log.info("replies with draft=%s", drafting.kind)
    options = {"draft": drafting.kind, "draft_model": drafting.model, "draft_max": drafting.most}
    room = len((drafting.text or "").encode()) + 1024  # more than it has tokens, templated
    n_ctx = case.context + room
    with open_model(case, n_ctx, n_parallel=case.n_seqs, checkpoint_bytes=0, **options) as model:
        if drafting.imposed_length is not None:
            model.impose_acceptance(drafting.imposed_length)
        replies: list[Timings] = []
        decodes, prompts = [], []
        time.sleep(effort.delay)
        for repetition in range(-effort.warm_up, effort.repetitions):
            reads, batch = _reply(model, case, drafting.text, effort.seed + repetition + 1)
            if repetition >= 0:
                replies += batch
                seconds = max(each.decode_seconds for each in batch)
                decodes.append(sum(each.generated_tokens - 1 for each in batch) / (seconds or 1))
                prompts.append(statistics.mean(each.prompt_tokens_per_second for each in reads))
        speeds = Sample.of(decodes), Sample.of(prompts)
        return _Side(model.info, is_synthetic(model), reads[0].prompt_tokens, replies, *speeds)


def _reply(
    model: Model, case: Case, text: str | None, seed: int
) -> tuple[list[Timings], list[Timings]]:
    """The timings of the prompts, which are read one by one, and of the replies, which share steps.

    A real reply ends where it will: text forced beyond that repeats, and flatters the drafts.
    """
    rng, reads, requests = np.random.default_rng(seed), [], []
    length = case.n_depth or _SHORT_PROMPT
    for _ in range(case.n_seqs):
        prompt: Prompt = rng.integers(model.info.n_vocab, size=length).tolist()
        if text is not None:
            prompt = [{"role": "user", "content": text}]
        options: Options = {"ignore_eos": text is None, "seed": int(rng.integers(2**31))}
        session = model.session()
        first = session.generate(prompt, **options | {"max_tokens": 1})
        reads.append(first.timings)
        rest = model.prepare(session.tokens + first.tokens, **options | {"max_tokens": case.n_gen})
        rest.is_watched = False
        requests.append(session._completion(rest))
    model._scheduler.finish(*requests)
    return reads, [request.generation.reply().timings for request in requests]


class SpeculationTable(Writer):
    """`settings` are the fields that get a column."""

    def __init__(self, stream: TextIO, settings: Sequence[str]) -> None:
        super().__init__(stream)
        self._settings = [name for name in settings if name in FIELDS]
        self._layout: Layout | None = None
        self._notes: dict[str, None] = {}

    def format(self, row: Row) -> str:
        if row["imposed_length"] is not None:
            self._notes[IMPOSED_NOTE] = None
        if row["synthetic"]:
            self._notes[SYNTHETIC_NOTE] = None
        header = ""
        if not self._layout:
            widest = {"n_prompt": 100_000, "avg_ts": 1e3, "plain_ts": 1e3, "stddev_ts": 10}
            self._layout = Layout([self._cells(row | widest)])
            header = self._layout.header()
        return header + self._layout.line(self._cells(row))

    def close(self) -> None:
        if self._notes:
            self.stream.write("\n" + "".join(f"{note}\n" for note in self._notes))

    def _cells(self, row: Row) -> dict[str, str]:
        shown = {HEADINGS.get(name, name): setting_text(name, row[name]) for name in self._settings}
        return shown | cells(row)


def cells(row: Row) -> dict[str, str]:
    imposed = " (imposed)" if row["imposed_length"] is not None else ""
    return {
        "drafts": row["draft"],
        "npl": str(row["n_seqs"]),
        "test": f"tg{row['n_gen']} @ d{row['n_prompt']}",
        "tokens a step": number(row["tokens_per_step"]) + imposed,
        "t/s": f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
        "plain t/s": f"{row['plain_ts']:.2f} ± {row['plain_stddev_ts']:.2f}",
        "gain": f"{row['avg_ts'] / row['plain_ts']:.2f}x" if row["plain_ts"] else "",
        "prompt's speed": f"{row['prompt_ts'] / row['plain_prompt_ts']:.0%}",
    }
