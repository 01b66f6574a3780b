"""Runs a call on the CPU's tuned kernels, which take strides, bfloat16 and packing as they come."""

import numpy as np

from .. import _native
from .arrays import Array
from .call import INPUTS, Call


def forward(call: Call) -> tuple[Array, Array]:
    v = call.arrays["v"]
    out, state = call.space.empty(v.shape, v), call.space.empty(call.state_shape)
    _run(call, _operands(call) | {"out": out, "final_state": state})
    return out, state


def backward(call: Call) -> list[Array]:
    operands = _operands(call)
    results = {name: call.space.empty(operands[name].shape, operands[name]) for name in INPUTS}
    results["initial_state"] = call.space.empty(call.state_shape)
    incoming = {"out": _with_dense_rows(call.arrays["d_out"])}
    if "d_state" in call.arrays:
        incoming["final_state"] = call.space.dense(call.arrays["d_state"])
    _run(call, operands, incoming | results)
    return list(results.values())


def _run(call: Call, *arrays: dict[str, Array]) -> None:
    _native.delta_rule_cpu(call.shape, call.offsets, call.normalize, call.n_threads, *arrays)


def _operands(call: Call) -> dict[str, Array]:
    operands = {name: _with_dense_rows(call.arrays[name]) for name in INPUTS}
    if "initial_state" in call.arrays:
        operands["initial_state"] = call.space.dense(call.arrays["initial_state"])
    return operands


def _with_dense_rows(x: Array) -> Array:
    suits = x.flags.aligned and (x.ndim == 3 or x.strides[3] == x.itemsize)
    return x if suits else np.require(x, requirements=("C", "A"))
