"""Times the delta rule alone: each of our tiers, ggml's op and flash-linear-attention's."""

import contextlib
import importlib
import importlib.util
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._engine.placement import device_list
from .fields import Row, ratio_fields, ratio_of
from .stats import Sample, Speed, speed_up
from .tables import number
from .writers import Layout, Writer

log = logging.getLogger(__name__)

KEY_HEADS, VALUE_HEADS, WIDTH = 16, 32, 128  # the published models'
KERNELS, LENGTHS = ["chunked", "portable", "auto"], [1, 512, 2048]  # by default
GGML, FLA = "ggml", "flash-linear-attention"

FIELDS: dict[str, type[Any]] = {
    **dict.fromkeys(["op", "device", "device_info", "implementation", "tier"], str),
    **dict.fromkeys(["n_threads", "n_tokens", "repetitions"], int),
    **dict.fromkeys(["avg_us", "stddev_us", "speedup", "speedup_low", "speedup_high"], float),
    "within_noise": bool,
}
"""The speed-up is over ggml's op."""

_SAMPLE_SECONDS = 0.02  # short calls are repeated for this long, to outweigh the clock and the sync

Operands = Mapping[str, NDArray[np.float32]]
Runner = Callable[[int], None]
"""Runs the op so many times, and waits for the device."""


def run(
    device: str, n_threads: int, n_tokens: int, kernels: Sequence[str], repetitions: int
) -> list[Row]:
    found = find_device(device)
    operands = random_operands(n_tokens)
    runners: dict[str, Runner] = {}
    tiers = {}
    with contextlib.ExitStack() as stack:
        for choice in dict.fromkeys(["portable", *kernels]):
            name = GGML if choice == "portable" else choice
            rule = stack.enter_context(_open(found.name, choice, n_threads, operands))
            rule.run()
            runners[name] = rule.run
            tiers[name] = "+".join(dict.fromkeys(op["tier"] for op in rule.report()["ops"]))
        if found.name.startswith("cuda") and importlib.util.find_spec("fla"):
            try:
                runners[FLA], tiers[FLA] = _fla_runner(found.name, operands), "bf16"
            except Exception as error:  # it compiles kernels now, and can fail in any way
                log.warning("%s is installed but does not run: %s", FLA, error)
        times = time_in_turns(runners, repetitions)
    # Each repetition is a turn of its own. A ratio of times, inverted, is one of speeds.
    turns = {name: Speed.of([[value] for value in values]) for name, values in times.items()}
    return [
        {
            "op": "delta_rule",
            "device": found.name,
            "device_info": found.description,
            "implementation": name,
            "tier": tiers[name],
            "n_threads": n_threads,
            "n_tokens": n_tokens,
            "repetitions": repetitions,
            "avg_us": Sample.of(values).mean * 1e6,
            "stddev_us": Sample.of(values).deviation * 1e6,
            **ratio_fields(None if name == GGML else speed_up(turns[GGML], turns[name])),
        }
        for name, values in times.items()
    ]


class OpTable(Writer):
    _layout: Layout | None = None

    def format(self, row: Row) -> str:
        header = ""
        if not self._layout:
            widest = {"implementation": FLA, "avg_us": 1e6, "stddev_us": 1e4, "speedup": 10}
            widest |= {"speedup_low": 10, "speedup_high": 10}
            self._layout = Layout([self.cells(row | widest)])
            header = self._layout.header()
        return header + self._layout.line(self.cells(row))

    def cells(self, row: Row) -> dict[str, str]:
        return op_cells(row)


def op_cells(row: Row) -> dict[str, str]:
    return {
        "device": row["device"],
        "threads": str(row["n_threads"]),
        "tokens": str(row["n_tokens"]),
        "implementation": row["implementation"],
        "tier": row["tier"],
        "us": f"{number(row['avg_us'], 1)} ± {number(row['stddev_us'], 1)}",
        "speed-up over ggml": str(ratio_of(row) or ""),
    }


def random_operands(n_tokens: int) -> Operands:
    """Unit keys and a spread of decays, as a model gives them: a state that stays normal."""
    random = np.random.default_rng(0)
    q, k = random.standard_normal((2, 1, n_tokens, KEY_HEADS, WIDTH), np.float32)
    return {
        "q": q / np.linalg.norm(q, axis=-1, keepdims=True),
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": random.standard_normal((1, n_tokens, VALUE_HEADS, WIDTH), np.float32),
        "g": -0.2 * random.random((1, n_tokens, VALUE_HEADS), np.float32),
        "beta": random.random((1, n_tokens, VALUE_HEADS), np.float32),
    }


def time_in_turns(runners: Mapping[str, Runner], repetitions: int) -> dict[str, list[float]]:
    """Seconds a call. The order turns round after each repetition, so that drift cancels."""

    def seconds(name: str, calls: int) -> float:
        start = time.perf_counter()
        runners[name](calls)
        return (time.perf_counter() - start) / calls

    calls = {name: int(np.clip(_SAMPLE_SECONDS / seconds(name, 1), 1, 1000)) for name in runners}
    times: dict[str, list[float]] = {name: [] for name in runners}
    for repetition in range(repetitions):
        for name in list(runners)[:: -1 if repetition % 2 else 1]:
            times[name].append(seconds(name, calls[name]))
    return times


def find_device(device: str) -> _native.Device:
    (name,) = device_list(device)
    known = sorted(_native.devices(), key=lambda found: found.name == "cpu")
    for found in known:
        if name in ("auto", found.name, found.name.partition(":")[0]):
            return found
    raise ValueError(f"there is no device {device}, only {', '.join(d.name for d in known)}")


@contextlib.contextmanager
def _open(
    device: str, kernels: str, n_threads: int, operands: Operands
) -> Iterator[_native.DeltaRule]:
    with _native.DeltaRule(device, kernels, n_threads) as rule:
        sizes = (1, operands["q"].shape[1], KEY_HEADS, VALUE_HEADS, WIDTH, WIDTH)
        rule.prepare(_native.DeltaShape(*sizes, scale=WIDTH**-0.5))
        for name, operand in operands.items():
            rule.write(name, operand)
        yield rule


def _fla_runner(device: str, operands: Operands) -> Runner:
    """Its kernels replayed as a CUDA graph, so that Python's launches do not count against it."""
    torch = importlib.import_module("torch")
    ops = importlib.import_module("fla.ops.gated_delta_rule")
    torch.cuda.set_device(device)
    inputs = {
        name: torch.from_numpy(operand).to(device, torch.float32 if name == "g" else torch.bfloat16)
        for name, operand in operands.items()
    }
    inputs["initial_state"] = torch.zeros(1, VALUE_HEADS, WIDTH, WIDTH, device=device)
    decoding = operands["q"].shape[1] == 1
    rule = ops.fused_recurrent_gated_delta_rule if decoding else ops.chunk_gated_delta_rule
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(2):  # compiles and tunes
            rule(**inputs, output_final_state=True)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            rule(**inputs, output_final_state=True)

    def replay(calls: int, _kept_alive: object = inputs) -> None:
        for _ in range(calls):
            graph.replay()
        torch.cuda.synchronize()

    return replay
