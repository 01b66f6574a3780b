"""The delta rule alone."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .binding import Handle, c_string, check, enum, ffi, float_buffer, lib, output, text_of


@dataclass(frozen=True)
class DeltaShape:
    n_seqs: int
    n_tokens: int
    n_key_heads: int
    n_value_heads: int
    key_dim: int
    value_dim: int
    scale: float

    def _struct(self) -> Any:
        return ffi.new("qn_delta_shape*", vars(self))


def _delta_arrays(arrays: Mapping[str, NDArray[Any]]) -> Any:
    members: dict[str, Any] = {}
    for name, array in arrays.items():
        data = ffi.cast("void*", array.ctypes.data)
        strides = (stride // array.itemsize for stride in array.strides[:3])
        members[name] = data if name.endswith("state") else (data, array.itemsize == 2, *strides)
    return ffi.new("qn_delta_arrays*", members)


def delta_rule_cpu(
    shape: DeltaShape,
    offsets: list[int] | None,
    normalize: bool,
    n_threads: int,
    operands: Mapping[str, NDArray[Any]],
    gradients: Mapping[str, NDArray[Any]] | None = None,
) -> None:
    """The arrays are named as in qn_delta_arrays. Those of 16-bit elements hold bfloat16."""
    run = lib().qn_delta_rule_cpu
    structs = _delta_arrays(operands), _delta_arrays(gradients) if gradients else ffi.NULL
    check(run(shape._struct(), offsets or ffi.NULL, normalize, n_threads, *structs))


class DeltaRule(Handle):
    """The delta rule as a graph. Its operands are q, k, v, g, beta, state, out, and d_q etc."""

    def __init__(self, device: str, kernels: str, n_threads: int) -> None:
        super().__init__("delta_rule", c_string(device), enum("KERNELS", kernels), n_threads)

    def prepare(
        self, shape: DeltaShape, backward: bool = False, addresses: Mapping[str, int] = {}
    ) -> None:
        table = ffi.new("void*[]", enum("DELTA", "operands"))
        for operand, address in addresses.items():
            table[enum("DELTA", operand)] = ffi.cast("void*", address)
        check(self._lib.qn_delta_rule_prepare(self._pointer, shape._struct(), backward, table))

    def write(self, operand: str, data: NDArray[np.float32]) -> None:
        floats = float_buffer(np.ascontiguousarray(data), writable=False)
        check(self._lib.qn_delta_rule_write(self._pointer, enum("DELTA", operand), *floats))

    def read(self, operand: str, out: NDArray[np.float32]) -> None:
        check(
            self._lib.qn_delta_rule_read(self._pointer, enum("DELTA", operand), *float_buffer(out))
        )

    def run(self, repeats: int = 1) -> None:
        check(self._lib.qn_delta_rule_run(self._pointer, repeats))

    def report(self) -> dict[str, Any]:
        text = output("const char*", self._lib.qn_delta_rule_report, self._pointer)
        return dict(json.loads(text_of(text)))
