"""Our engine under the timed loop."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..model import Model
from .cases import FIT, Case, Effort, Loaded, Run
from .synthetic import SYNTHETIC_KEY
from .timing import Timer, Tokens


class OurSequences:
    def __init__(self, model: Model, case: Case):
        options = _native.ContextOptions(
            n_ctx=case.context,
            n_ubatch=min(case.n_ubatch, case.batch),
            n_threads=case.n_threads,
            n_slots=case.n_seqs,
            type_k=case.type_k,
            type_v=case.type_v,
        )
        self.context = _native.Context(model._native, options)
        self.after_step: Callable[[], object] | None = None
        self._slots = range(case.n_seqs)
        self._state_bytes = model.info.state_bytes

    def decode(self, tokens: Tokens) -> None:
        size = self.context.options.n_ubatch
        for start in range(0, len(tokens), size):
            logits = "last" if start + size >= len(tokens) else "none"
            self.context.eval(tokens[start : start + size].tolist(), logits=logits)
            if self.after_step:
                self.after_step()
        self.context.fetch_logits()

    def step(self, tokens: Tokens) -> None:
        self.context.eval(tokens.tolist(), n_seqs=len(tokens))
        self.context.fetch_logits()
        if self.after_step:
            self.after_step()

    def wait(self) -> None:
        """Every step has returned only after the device finished."""

    def clear(self) -> None:
        for slot in self._slots:
            self.context.reset(slot)

    def snapshot(self) -> NDArray[np.uint8]:
        length = self.context.length()
        kv_bytes = length * self.context.kv_bytes_per_token
        state = _native.allocate(8 + self._state_bytes + kv_bytes, np.uint8)
        header, recurrent, kv = np.split(state, [8, 8 + self._state_bytes])
        header.view(np.int64)[0] = length
        self.context.read_state(0, recurrent)
        self.context.read_kv(0, 0, length, kv)
        return state

    def restore(self, state: NDArray[np.uint8]) -> None:
        header, recurrent, kv = np.split(state, [8, 8 + self._state_bytes])
        length = int(header.view(np.int64)[0])
        self.context.write_kv(0, 0, length, kv)
        self.context.write_state(0, length, recurrent)
        for slot in self._slots[1:]:
            self.context.copy(0, slot)

    def close(self) -> None:
        self.context.close()


class OurTimer(Timer[OurSequences]):
    """`room` is the case whose context the GPU must have room for."""

    def __init__(self, case: Case, snapshots: Path, room: Case):
        self._room = room
        self._may_use_gpu = case.devices not in (("cpu",), ("none",))
        super().__init__(case, snapshots)

    def load(self, case: Case) -> None:
        servers = [name for name in case.devices if name.startswith("rpc:")]
        self._model = Model(
            case.model,
            [name for name in case.devices if name not in servers],
            case.kernels,
            case.n_threads,
            "auto" if case.n_cpu_moe == FIT else case.n_cpu_moe,
            n_gpu_layers=case.n_gpu_layers,
            rpc=[name.removeprefix("rpc:") for name in servers],
            tensor_split=case.tensor_split,
            n_ctx=self._room.context * self._room.n_seqs,
            n_ubatch=self._room.n_ubatch,
            type_k=self._room.type_k,
            type_v=self._room.type_v,
        )
        self.n_vocab = self._model.info.n_vocab

    def open(self, case: Case) -> OurSequences:
        return OurSequences(self._model, case)

    def free_gpu_bytes(self) -> int:
        devices = _native.devices() if self._may_use_gpu else []
        return sum(device.free_bytes for device in devices if device.name != "cpu")

    def annotate(self, run: Run, case: Case, sequences: OurSequences) -> None:
        info = self._model.info
        length = case.n_depth + case.n_prompt + case.n_gen // 2
        kv_bytes = length * sequences.context.kv_bytes_per_token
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
            synthetic=self._model._native.metadata(SYNTHETIC_KEY) in ("true", "1"),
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
