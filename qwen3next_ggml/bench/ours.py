"""Our engine under the timed loop."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._engine.branch import Branch, Limits
from .._engine.cache import PrefixCache
from .._engine.completion import UNREAD_TOKENS
from .._engine.requests import Evaluation, Request
from .._engine.scheduler import Scheduler
from .._engine.streak import Streak
from .._native import LAST_LOGITS, NO_LOGITS, Context, Span, SpanResult
from ..model import Model
from . import locality
from .cases import FIT, Case, Effort, Loaded, Run
from .synthetic import SYNTHETIC_KEY
from .timing import Timer, Tokens


def open_model(case: Case, n_ctx: int, **options: Any) -> Model:
    servers = [name for name in case.devices if name.startswith("rpc:")]
    sizes: dict[str, Any] = {
        "n_ubatch": case.n_ubatch,
        "type_k": case.type_k,
        "type_v": case.type_v,
    }
    return Model(
        case.model,
        [name for name in case.devices if name not in servers],
        case.kernels,
        case.n_threads,
        "auto" if case.n_cpu_moe == FIT else case.n_cpu_moe,
        n_gpu_layers=case.n_gpu_layers,
        moe_cache_bytes=None if case.moe_cache_mib == FIT else case.moe_cache_mib << 20,
        rpc=[name.removeprefix("rpc:") for name in servers],
        tensor_split=case.tensor_split,
        n_ctx=n_ctx,
        **sizes | options,
    )


def is_synthetic(model: Model) -> bool:
    return model._native.metadata(SYNTHETIC_KEY) in ("true", "1")


@dataclass(slots=True)
class _ReplayStreak(Streak):
    given: list[int]  # by position
    end_step: Callable[[], object] | None

    def take(self, position: int, result: SpanResult) -> bool:
        if self.end_step:
            self.end_step()
        if position == self.last:
            return False
        self.tokens.append(self.given[position + 1])
        return True


class _Replay(Request):
    """Decodes in streaks as a reply does, but its tokens are given."""

    def __init__(self, branch: Branch, tokens: list[int]) -> None:
        super().__init__(len(branch.tokens) + 1, branch.limits, branch, None)
        self.end_step: Callable[[], object] | None = None
        self._given = branch.tokens + tokens
        self._tokens = self._given[: self.end]

    def span(self, end: int, room: int, n_decoding: int, is_owners_step: bool) -> Span:
        span = Span(self.branch.sequence, self._tokens[-1:], LAST_LOGITS)
        span.pack()
        last = min(end + min(room, UNREAD_TOKENS - 1), len(self._given)) - 1
        self.streak = _ReplayStreak(span, self._tokens, last, bool, self._given, self.end_step)
        return span

    def land(self, position: int, span: Span, result: SpanResult, context: Context) -> bool:
        self.is_over = position + 1 == len(self._given)
        self._tokens.append(0 if self.is_over else self._given[position + 1])
        self.end_streak()
        return self.is_over


class OurSequences:
    """A scheduler of its own, as a case may have other threads than the model that it shares."""

    def __init__(self, model: Model, case: Case):
        self.context = Context(model._native, case.n_threads)
        self.after_step: Callable[[], object] | None = None
        self.expert_uses = self.expert_hits = 0
        self._n_ubatch = min(case.n_ubatch, case.batch)
        self._scheduler = Scheduler(self.context, PrefixCache(self.context, 0, 0), case.n_seqs, 0)
        limits = Limits(case.context, self._n_ubatch, (case.type_k, case.type_v), 0, 1)
        self._branches = [self._scheduler.pin(limits) for _ in range(case.n_seqs)]
        self._length = case.context

    def decode(self, tokens: Tokens) -> None:
        for start in range(0, len(tokens), self._n_ubatch):
            piece = tokens[start : start + self._n_ubatch].tolist()
            logits = LAST_LOGITS if start + len(piece) == len(tokens) else NO_LOGITS
            self._finish(Evaluation(self._branches[0], piece, logits))
            if self.after_step:
                self.after_step()
        self.context.fetch_logits()

    def generate(self, steps: Tokens, stepped: Callable[[], object]) -> None:
        def end_step() -> None:
            self.context.fetch_logits()
            stepped()
            if self.after_step:
                self.after_step()

        if len(steps):
            replays = list(map(_Replay, self._branches, steps.T.tolist()))
            replays[-1].end_step = end_step
            self._finish(*replays)

    def _finish(self, *requests: Request) -> None:
        self._scheduler.finish(*requests)
        self.expert_uses += requests[0].expert_uses
        self.expert_hits += requests[0].expert_hits

    def wait(self) -> None:
        """Every step has returned only after the device finished."""

    def clear(self) -> None:
        """As llama-bench does, it allocates and clears the memory before the clock starts."""
        for branch in self._branches:
            branch.clear()
            self.context.reserve(branch.sequence, self._length)

    def snapshot(self) -> NDArray[np.uint8]:
        sequence, rows = self._branches[0].sequence, range(len(self._branches[0].tokens))
        parts = self.context.read(sequence, "state"), self.context.read(sequence, "kv", rows)
        return np.concatenate([np.array([len(rows)], np.int64).view(np.uint8), *parts])

    def restore(self, state: NDArray[np.uint8]) -> None:
        """Each sequence gets rows of its own, as shared ones would be read from a cache."""
        header, recurrent, kv = np.split(state, [8, 8 + self.context.info.state_bytes])
        length = int(header.view(np.int64)[0])
        for branch in self._branches:
            self.context.resize(branch.sequence, length)
            self.context.write(branch.sequence, "kv", kv, range(length))
            self.context.write(branch.sequence, "state", recurrent)
            self.context.reserve(branch.sequence, self._length - length)
            branch.tokens = [0] * length

    @property
    def kv_bytes_per_token(self) -> int:
        return self.context.part_bytes(self._branches[0].sequence, "kv")

    def close(self) -> None:
        self._scheduler.close()


class OurTimer(Timer[OurSequences]):
    """`room` is the case whose context the GPU must have room for."""

    def __init__(self, case: Case, snapshots: Path, room: Case):
        self._room = room
        self._may_use_gpu = case.devices not in (("cpu",), ("none",))
        super().__init__(case, snapshots)

    def load(self, case: Case) -> None:
        room = self._room
        sizes = {"n_ubatch": room.n_ubatch, "type_k": room.type_k, "type_v": room.type_v}
        self._model = open_model(case, room.context * room.n_seqs, draft="none", **sizes)
        self.n_vocab = self._model.info.n_vocab
        self._lru_hit_rate = functools.cache(functools.partial(locality.lru_hit_rate, self._model))

    def open(self, case: Case) -> OurSequences:
        return OurSequences(self._model, case)

    def free_gpu_bytes(self) -> int:
        devices = _native.devices() if self._may_use_gpu else []
        return sum(device.free_bytes for device in devices if device.name != "cpu")

    def settled(self, sequences: OurSequences) -> None:
        sequences.expert_uses = sequences.expert_hits = 0

    def annotate(self, run: Run, case: Case, sequences: OurSequences) -> None:
        info = self._model.info
        if sequences.expert_uses:
            run.hit_rate = sequences.expert_hits / sequences.expert_uses
        if case.locality:
            run.lru_hit_rate = self._lru_hit_rate(case.locality)
        length = case.n_depth + case.n_prompt + case.n_gen // 2
        kv_bytes = length * sequences.kv_bytes_per_token
        run.step_bytes = info.weight_bytes_per_token + 2 * info.state_bytes + kv_bytes
        devices = tuple(info.devices.split(","))
        known = _native.devices() if self._may_use_gpu else []
        ggml_names = {"cpu": "CPU"} | {device.name: device.ggml_name for device in known}
        run.loaded = Loaded(
            devices=devices,
            ggml_devices=tuple(ggml_names.get(name, name) for name in devices),
            n_layer=info.n_layer,
            n_gpu_layers=info.n_gpu_layers,
            n_cpu_moe=info.n_cpu_moe,
            moe_cache_mib=info.moe_cache_bytes >> 20,
            expert_mib=info.expert_bytes / 2**20,
            synthetic=is_synthetic(self._model),
            fields={
                "model_type": info.architecture,
                "model_size": info.weight_bytes,
                "model_n_params": info.n_params,
            },
        )

    def profile(self, case: Case, effort: Effort) -> list[list[dict[str, Any]]]:
        """The ops of each timed step, as qn_report lists them."""
        steps: list[list[dict[str, Any]]] = []
        with self.prepared(case, effort) as (sequences, repeat):
            sequences.context.inspect("profile")
            repeat(Run(), min(case.n_gen, 1))  # timing the ops may build a graph of its own
            sequences.after_step = lambda: steps.append(sequences.context.report()["ops"])
            for _ in range(effort.repetitions):
                repeat(Run(), case.n_gen)
        return steps
