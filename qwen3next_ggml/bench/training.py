"""Times the delta rule's forward and backward passes, beside transformers' PyTorch version.

Each implementation has a process of its own, so that its peak memory is its own.
"""

import contextlib
import importlib
import importlib.util
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import _native, ops
from .._base.isolated import Isolated
from . import memory
from .delta_rule import OpTable, find_device, random_operands
from .fields import Row, ratio_fields, ratio_of, size_text
from .stats import Sample, Speed, speed_up
from .tables import number

log = logging.getLogger(__name__)

KERNELS, LENGTHS = ["auto"], [2048]  # by default
TRANSFORMERS = "transformers"

FIELDS: dict[str, type[Any]] = {
    **dict.fromkeys(["op", "device", "device_info", "implementation"], str),
    **dict.fromkeys(["n_threads", "n_tokens", "repetitions", "peak_memory_bytes"], int),
    **dict.fromkeys(
        ["forward_ms", "forward_stddev_ms", "backward_ms", "backward_stddev_ms"], float
    ),
    **dict.fromkeys(["speedup", "speedup_low", "speedup_high"], float),
    "within_noise": bool,
}
"""The speed-up is of both passes. Memory is beyond the inputs, and includes the results."""

_WARM_UP_TOKENS = 65

Backward = Callable[[], object]


def run(
    device: str, n_threads: int, n_tokens: int, kernels: Sequence[str], repetitions: int
) -> list[Row]:
    found = find_device(device)
    names = list(dict.fromkeys(kernels))
    if not all(map(importlib.util.find_spec, ["torch", TRANSFORMERS])):
        log.warning("To compare with transformers: pip install torch transformers")
    elif found.name == "cpu" or _torch_can_use(found.name):
        names.insert(0, TRANSFORMERS)

    times: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    trainers, peaks = {}, {}
    with contextlib.ExitStack() as stack:
        for name in names:
            trainer = Isolated(_Trainer, name, found.name, n_threads, name=name)
            trainers[name] = stack.enter_context(trainer)
            peaks[name] = trainer.call("load", n_tokens)
        for repetition in range(repetitions):
            for name in names[:: -1 if repetition % 2 else 1]:
                times[name].append(trainers[name].call("step"))

    speeds = {name: Speed.of([[1 / sum(step)] for step in times[name]]) for name in names}
    rows = []
    for name in names:
        forward, backward = map(Sample.of, zip(*times[name], strict=True))
        compared = TRANSFORMERS in speeds and name != TRANSFORMERS
        rows.append(
            {
                "op": "delta_rule",
                "device": found.name,
                "device_info": found.description,
                "implementation": name,
                "n_threads": n_threads,
                "n_tokens": n_tokens,
                "repetitions": repetitions,
                "peak_memory_bytes": peaks[name],
                "forward_ms": forward.mean * 1e3,
                "forward_stddev_ms": forward.deviation * 1e3,
                "backward_ms": backward.mean * 1e3,
                "backward_stddev_ms": backward.deviation * 1e3,
                **ratio_fields(speed_up(speeds[name], speeds[TRANSFORMERS]) if compared else None),
            }
        )
    return rows


class TrainingTable(OpTable):
    def cells(self, row: Row) -> dict[str, str]:
        return training_cells(row)


def training_cells(row: Row) -> dict[str, str]:
    def milliseconds(phase: str) -> str:
        return f"{number(row[f'{phase}_ms'], 1)} ± {number(row[f'{phase}_stddev_ms'], 1)}"

    return {
        "device": row["device"],
        "threads": str(row["n_threads"]),
        "tokens": str(row["n_tokens"]),
        "implementation": row["implementation"],
        "forward ms": milliseconds("forward"),
        "backward ms": milliseconds("backward"),
        "peak memory": size_text(row["peak_memory_bytes"]),
        "speed-up over transformers": str(ratio_of(row) or ""),
    }


def _torch_can_use(device: str) -> bool:
    if not device.startswith("cuda") or not importlib.util.find_spec("torch"):
        return False
    return bool(importlib.import_module("torch").cuda.is_available())


class _Trainer:
    def __init__(self, implementation: str, device: str, n_threads: int) -> None:
        self._implementation, self._device, self._n_threads = implementation, device, n_threads
        self._torch: Any = None
        if implementation == TRANSFORMERS or _torch_can_use(device):
            self._torch = importlib.import_module("torch")
            self._torch.set_num_threads(n_threads)

    def load(self, n_tokens: int) -> int:
        """Makes the inputs, and returns the memory that a first step on them takes."""
        self._make_inputs(_WARM_UP_TOKENS)
        self.step()  # so that libraries and their handles are not counted
        self._make_inputs(n_tokens)
        memory.reset_peak()
        before = self._used_bytes()
        self.step()
        return max(self._used_bytes() - before, 0)

    def step(self) -> tuple[float, float]:
        """The seconds of each pass."""
        start = self._now()
        backward = self._theirs() if self._implementation == TRANSFORMERS else self._ours()
        middle = self._now()
        backward()
        return middle - start, self._now() - middle

    def _make_inputs(self, n_tokens: int) -> None:
        arrays: list[Any] = list(random_operands(n_tokens).values())
        arrays.append(np.random.default_rng(1).standard_normal(arrays[2].shape, np.float32))
        if self._torch:
            arrays = [self._torch.from_numpy(x).to(self._device).requires_grad_() for x in arrays]
        *self._inputs, self._d_out = arrays

    def _ours(self) -> Backward:
        options: dict[str, Any] = {
            "use_qk_l2norm_in_kernel": True,
            "device": self._device,
            "kernels": self._implementation,
            "n_threads": self._n_threads,
        }
        results = ops.gated_delta_rule(*self._inputs, **options)
        # The results stay alive through the backward pass, as they do in training.
        arguments = [*self._inputs, self._d_out]
        return lambda: (results, ops.gated_delta_rule_backward(*arguments, **options))

    def _theirs(self) -> Backward:
        model = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
        rule = inspect.unwrap(model.torch_chunk_gated_delta_rule)  # never another package's kernel
        q, k, v, g, beta = self._inputs
        q, k = (
            x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k)
        )  # as its layer does
        out, _ = rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)
        return lambda: self._torch.autograd.grad(out, self._inputs, self._d_out)

    def _now(self) -> float:
        if self._torch and self._device != "cpu":
            self._torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def _used_bytes(self) -> int:
        """On a GPU, ggml and PyTorch both keep what they have once needed."""
        if self._device == "cpu":
            return memory.peak_bytes()
        return -next(found.free_bytes for found in _native.devices() if found.name == self._device)
