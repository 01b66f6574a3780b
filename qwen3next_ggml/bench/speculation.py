"""Times whole replies, sampling included, with drafts and without."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np

from .._engine import placement
from .._engine.reply import Reply
from .._text.prompts import Prompt
from ..model import Model
from .cases import Case, Effort
from .fields import Row
from .ours import open_model
from .stats import Sample
from .tables import number
from .writers import Layout, Writer

log = logging.getLogger(__name__)

FIELDS: dict[str, type[Any]] = {
    **dict.fromkeys(["model_filename", "devices", "device_info", "kernels"], str),
    **dict.fromkeys(["draft", "test_time"], str),
    **dict.fromkeys(["n_threads", "n_seqs", "n_prompt", "n_gen", "drafted", "accepted"], int),
    **dict.fromkeys(["imposed_length", "tokens_per_step", "avg_ts", "stddev_ts"], float),
    **dict.fromkeys(["plain_ts", "plain_stddev_ts", "prompt_ts", "plain_prompt_ts"], float),
}

IMPOSED_NOTE = "The acceptance is imposed: drafts were computed, and accepted at random."
_SHORT_PROMPT = 16


@dataclass(frozen=True)
class Drafting:
    kind: str
    model: Path | None
    most: int | None
    imposed_length: float | None
    text: str | None  # a user's message; without one, the prompt is random tokens


@dataclass(frozen=True)
class _Side:
    replies: list[Reply]
    decode: Sample
    prompt: Sample


def run(case: Case, drafting: Drafting, effort: Effort) -> Row:
    plain, _ = _measure(case, Drafting("none", None, None, None, drafting.text), effort)
    drafted, devices = _measure(case, drafting, effort)
    timings = [reply.timings for reply in drafted.replies]
    decoded = sum(each.generated_tokens - 1 for each in timings)
    accepted = sum(each.accepted_tokens for each in timings)
    hardware = [d.description for d in placement.devices() if d.name in devices.split(",")]
    return {
        "model_filename": Path(case.model).name,
        "devices": devices,
        "device_info": "; ".join(hardware),
        "kernels": case.kernels,
        "draft": drafting.kind,
        "test_time": datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "n_threads": case.n_threads,
        "n_seqs": case.n_seqs,
        "n_prompt": timings[0].prompt_tokens,
        "n_gen": case.n_gen,
        "drafted": sum(each.drafted_tokens for each in timings),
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


def _measure(case: Case, drafting: Drafting, effort: Effort) -> tuple[_Side, str]:
    """Each side has a load of its own, as the block costs every step a little."""
    log.info("replies with draft=%s", drafting.kind)
    options = {"draft": drafting.kind, "draft_model": drafting.model, "draft_max": drafting.most}
    room = len((drafting.text or "").encode()) + 1024  # more than it has tokens, templated
    n_ctx = case.context + room
    with open_model(case, n_ctx, cache_bytes=0, checkpoint_bytes=0, **options) as model:
        if drafting.imposed_length is not None:
            model.impose_acceptance(drafting.imposed_length)
        replies: list[Reply] = []
        decodes, prompts = [], []
        time.sleep(effort.delay)
        for repetition in range(-effort.warm_up, effort.repetitions):
            batch = _reply(model, case, drafting.text, effort.seed + repetition + 1)
            if repetition >= 0:
                replies += batch
                decodes.append(sum(reply.timings.tokens_per_second for reply in batch))
                prompts.append(max(reply.timings.prompt_tokens_per_second for reply in batch))
        return _Side(replies, Sample.of(decodes), Sample.of(prompts)), model.info.devices


def _reply(model: Model, case: Case, text: str | None, seed: int) -> Sequence[Reply]:
    """A real reply ends where it will: text forced beyond that repeats, and flatters the drafts."""
    shape = (case.n_seqs, case.n_depth or _SHORT_PROMPT)
    prompts: list[Prompt] = (
        np.random.default_rng(seed).integers(model.info.n_vocab, size=shape).tolist()
    )
    if text is not None:
        prompts = [[{"role": "user", "content": text}]] * case.n_seqs
    return model.generate_batch(
        prompts, n_parallel=case.n_seqs, max_tokens=case.n_gen, ignore_eos=text is None, seed=seed
    )


class SpeculationTable(Writer):
    _layout: Layout | None = None
    _is_imposed = False

    def format(self, row: Row) -> str:
        self._is_imposed |= row["imposed_length"] is not None
        header = ""
        if not self._layout:
            widest = {"n_prompt": 100_000, "avg_ts": 1e3, "plain_ts": 1e3, "stddev_ts": 10}
            self._layout = Layout([cells(row | widest)])
            header = self._layout.header()
        return header + self._layout.line(cells(row))

    def close(self) -> None:
        if self._is_imposed:
            self.stream.write(f"\n{IMPOSED_NOTE}\n")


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
