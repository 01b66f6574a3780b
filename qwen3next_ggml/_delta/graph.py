"""Runs a call as ggml graphs, on any device.

A graph takes contiguous float32 and transposed states, and its memory grows with its tokens. So
conversions, the norm, packing and the cutting of long sequences are done here.
"""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterator, Mapping

from .. import _native
from .arrays import Array
from .call import INPUTS, Call

FORWARD_TOKENS = 16384
BACKWARD_TOKENS = 1024

_NORM_EPS = 1e-6

Place = tuple[slice, slice]
"""Some tokens of some rows of the batch."""


def forward(call: Call) -> tuple[Array, Array]:
    inputs, state = _inputs(call), _transposed_state(call, "initial_state")
    out = call.space.empty(inputs["v"].shape)
    if not call.offsets and 0 < call.shape.n_seqs * call.shape.n_tokens <= FORWARD_TOKENS:
        _run(call, call.kernels, inputs, {"state": state}, {"out": out})
    else:
        for seq, places in _cut(call, FORWARD_TOKENS):
            for place in places:
                results = {"out": out[place]}
                _run(call, call.kernels, _at(inputs, place), {"state": state[seq]}, results)
    return call.space.convert(out, call.arrays["v"]), _transposed(call, state)


def backward(call: Call) -> list[Array]:
    space, inputs = call.space, _inputs(call)
    state, d_state = _transposed_state(call, "initial_state"), _transposed_state(call, "d_state")
    gradients = {f"d_{name}": space.empty(inputs[name].shape) for name in INPUTS}
    # The tuned CUDA kernel rounds its operands, which the gradients would feel.
    kernels = "portable" if call.kernels == "auto" else call.kernels
    for seq, places in _cut(call, BACKWARD_TOKENS):
        entries = [state[seq]]
        for place in places[:-1]:
            entries.append(entries[-1] * 1)
            _run(call, kernels, _at(inputs, place), {"state": entries[-1]}, {})
        for place in reversed(places):
            given = _at(inputs | {"d_out": call.arrays["d_out"]}, place) | {"state": entries.pop()}
            _run(call, kernels, given, {"d_state": d_state[seq]}, _at(gradients, place))

    if call.normalize:
        for name in ("q", "k"):
            unit, gradient = inputs[name], gradients[f"d_{name}"]
            gradient -= unit * _dots(unit, gradient)
            gradient *= _norm_factors(space.dense(call.arrays[name]))
    results = [space.convert(gradients[f"d_{name}"], call.arrays[name]) for name in INPUTS]
    return [*results, _transposed(call, d_state)]


def _dots(a: Array, b: Array) -> Array:
    return (a * b).sum(-1)[..., None]


def _norm_factors(x: Array) -> Array:
    return (_dots(x, x) + _NORM_EPS) ** -0.5


def _inputs(call: Call) -> dict[str, Array]:
    inputs = {name: call.space.dense(call.arrays[name]) for name in INPUTS}
    if call.normalize:
        inputs |= {name: inputs[name] * _norm_factors(inputs[name]) for name in ("q", "k")}
    return inputs


def _transposed(call: Call, state: Array) -> Array:
    return call.space.dense(state.swapaxes(2, 3))


def _transposed_state(call: Call, name: str) -> Array:
    """A copy that the graphs may update."""
    n_seqs, n_heads, key_dim, value_dim = call.state_shape
    state = call.space.empty((n_seqs, n_heads, value_dim, key_dim))
    state[...] = call.space.dense(call.arrays[name]).swapaxes(2, 3) if name in call.arrays else 0
    return state


def _cut(call: Call, most: int) -> Iterator[tuple[slice, list[Place]]]:
    """Each sequence's place among the states, and those of its pieces among the tokens."""
    whole = [(0, call.shape.n_tokens)] * call.shape.n_seqs
    for index, (start, end) in enumerate(
        itertools.pairwise(call.offsets) if call.offsets else whole
    ):
        seq = slice(index, index + 1)
        row = slice(0, 1) if call.offsets else seq
        yield (
            seq,
            [(row, slice(first, min(first + most, end))) for first in range(start, end, most)],
        )


def _at(arrays: Mapping[str, Array], place: Place) -> dict[str, Array]:
    return {name: array[place] for name, array in arrays.items()}


@functools.lru_cache(maxsize=4)
def _program(device: str, kernels: str, n_threads: int) -> tuple[_native.DeltaRule, threading.Lock]:
    """Starting a back end takes longer than most calls, so the last few stay open."""
    return _native.DeltaRule(device, kernels, n_threads), threading.Lock()


def _run(
    call: Call,
    kernels: str,
    inputs: Mapping[str, Array],
    updated: Mapping[str, Array],
    results: Mapping[str, Array],
) -> None:
    space = call.space
    written = {**updated, **results}
    dense = {name: space.dense(array) for name, array in {**inputs, **written}.items()}
    n_seqs, n_tokens = inputs["q"].shape[:2]
    shape = dataclasses.replace(call.shape, n_seqs=n_seqs, n_tokens=n_tokens)
    in_place = call.device == space.device
    addresses = {name: space.address(array) for name, array in dense.items() if in_place}

    with space.settled():
        program, lock = _program(call.device, kernels, call.n_threads)
        with lock:
            program.prepare(shape, "d_out" in inputs, addresses)
            for name in () if in_place else (*inputs, *updated):
                program.write(name, dense[name])
            program.run()
            for name in () if in_place else written:
                program.read(name, dense[name])
    for name, array in written.items():
        if dense[name] is not array:
            array[...] = dense[name]
