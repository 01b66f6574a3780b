"""Runs steps on the engine and keeps what every op produced."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._native import ALL_LOGITS, Context, Span
from .._native import Sequence as NativeSequence
from ..model import Model
from .weights import Array


@dataclass(frozen=True)
class Step:
    """Several tokens of one slot, or one token each of several slots."""

    n_tokens: int = 1
    slot: int = 0
    n_seqs: int = 1

    @property
    def kind(self) -> str:
        return "batch" if self.n_seqs > 1 else "prefill" if self.n_tokens > 1 else "decode"

    @property
    def slots(self) -> list[int]:
        """The slot of each token."""
        return list(range(self.slot, self.slot + self.n_seqs)) * self.n_tokens


@dataclass(frozen=True)
class Recording:
    """Arrays have a row for each token, in the order in which the steps ran."""

    kv_types: tuple[str, str]
    on_cpu: bool
    tokens: NDArray[np.int64]
    kinds: NDArray[np.str_]
    sequences: list[NDArray[np.intp]]  # the rows of each slot that was used
    traced: dict[str, Array]
    untraced_logits: Array  # of a second run, as tracing changes how a step is executed
    tiers: dict[tuple[str, str], set[str]]  # by op and kind of step
    states: list[NDArray[np.uint8]]  # of each sequence at the end: see QN_PART_STATE
    caches: list[NDArray[np.uint8]]  # and QN_PART_KV


def record(
    model: Model, steps: Sequence[Step], *, type_k: str = "f16", type_v: str = "f16"
) -> Recording:
    slots = np.concatenate([step.slots for step in steps])
    sizes = [len(step.slots) for step in steps]
    lengths = {slot: count for slot, count in enumerate(np.bincount(slots).tolist()) if count}
    tokens = np.random.default_rng(0).integers(model.info.n_vocab, size=len(slots))
    pieces = np.split(tokens, np.cumsum(sizes[:-1]))
    traces, logits, states, caches = [], [], [], []
    tiers = defaultdict(set)
    with Context(model._native, model.n_threads) as context:
        held = {slot: context.open((type_k, type_v)) for slot in lengths}
        for step, piece in zip(steps, pieces, strict=True):
            logits.append(_run(context, held, step, piece))
        held = {slot: context.open((type_k, type_v)) for slot in lengths}
        context.inspect("trace")
        for step, piece in zip(steps, pieces, strict=True):
            _run(context, held, step, piece)
            traces.append(context.trace())
            for op in context.report()["ops"]:
                place = "" if op["device"] == "cpu" else f" on {op['device']}"
                tiers[op["name"], step.kind].add(op["tier"] + place)
        for slot, length in lengths.items():
            states.append(context.read(held[slot], "state"))
            caches.append(context.read(held[slot], "kv", range(length)))
    return Recording(
        kv_types=(type_k, type_v),
        on_cpu=set(model.info.devices.split(",")) == {"cpu"},
        tokens=tokens,
        kinds=np.repeat([step.kind for step in steps], sizes),
        sequences=[np.flatnonzero(slots == slot) for slot in lengths],
        traced={name: np.vstack([t[name] for t in traces], dtype=np.float64) for name in traces[0]},
        untraced_logits=np.vstack(logits, dtype=np.float64),
        tiers=dict(tiers),
        states=states,
        caches=caches,
    )


def _run(
    context: Context, held: dict[int, NativeSequence], step: Step, tokens: NDArray[np.int64]
) -> NDArray[np.float32]:
    pieces = enumerate(np.split(tokens, step.n_seqs), step.slot)
    context.eval([Span(held[slot], piece.tolist(), ALL_LOGITS) for slot, piece in pieces])
    logits = np.empty((len(tokens), context.info.n_vocab), np.float32)
    context.read_logits(logits)
    return logits
