"""Holds each op's result to the reference op on the engine's own inputs.

Errors therefore do not add up from op to op, and a failure names the op that is wrong. Only the
recurrent state is the reference's own, so that its passage from step to step is checked too.
"""

import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._peer.quantize import dequantize
from ..gguf.tensor_types import data_size
from . import noise
from . import reference as ref
from .noise import Noise
from .random_model import TYPE_IDS
from .recording import Recording
from .weights import (
    Array,
    AttentionWeights,
    DeltaWeights,
    DenseWeights,
    ExpertWeights,
    Matrix,
    Mlp,
    Weights,
)

WHOLE_MODEL = "whole model"
UNTRACED = "without tracing"
# The profile's names for the parts of an op that is checked as one.
_PHASES = {
    "experts": ("experts_up", "experts_down"),
    "swiglu": ("swiglu", "gated_project"),
    "qk_norm_rope": ("qk_norm_rope", "attention"),
}


@dataclass(frozen=True)
class Finding:
    """The worst that an op did to one tensor in one kind of step."""

    op: str
    kind: str
    tier: str
    tensor: str
    position: int  # of the token in its sequence
    error: float  # relative to the size of the result
    excess: float  # the error over the error allowed

    @property
    def failed(self) -> bool:
        return self.excess > 1

    def __str__(self) -> str:
        return (
            f"{self.op} ({self.tier}, {self.kind}): {self.tensor} is off by {self.error:.1e} at "
            f"position {self.position}, {self.excess:.3g} times what is allowed"
        )


def check_ops(weights: Weights, recording: Recording, whole_model: bool = False) -> list[Finding]:
    """`whole_model` also compares the logits with those of the whole reference."""
    check = _Checker(recording)
    check.compare("embedding", "embedding", weights.embedding[recording.tokens].values(), noise.F32)
    x = check["embedding"]
    for layer, (mixer, feed_forward) in enumerate(weights.layers):
        check.prefix = f"blk.{layer}."
        if isinstance(mixer, DeltaWeights):
            check.delta_layer(x, mixer)
        else:
            check.attention_layer(x, mixer)
        if isinstance(feed_forward, ExpertWeights):
            check.experts(check["mixed"], feed_forward)
        else:
            check.dense(check["mixed"], feed_forward)
        x = check["out"]
    check.prefix = ""
    check.product("output", "logits", weights.output, ref.rms_norm(x, weights.output_norm))

    check.untraced_logits(UNTRACED, check["logits"])
    if whole_model:
        logits = np.empty(recording.untraced_logits.shape)
        for rows in recording.sequences:
            logits[rows] = ref.Model(weights).eval(recording.tokens[rows].tolist())
        check.untraced_logits(WHOLE_MODEL, logits)
    return check.findings


class _Checker:
    def __init__(self, recording: Recording) -> None:
        self.findings: list[Finding] = []
        self.prefix = ""
        self._recording = recording
        self._on_cpu = recording.on_cpu
        # GPUs approximate exp, sin and cos to about the precision of F16.
        self._function_noise = noise.F32 if self._on_cpu else noise.F16
        self._variance = 0.0  # of all the ops so far
        self._positions = np.empty((len(recording.tokens), 1))
        for rows in recording.sequences:
            self._positions[rows, 0] = np.arange(len(rows))
        self._states = [io.BytesIO(state.data) for state in recording.states]
        self._caches = [io.BytesIO(cache.data) for cache in recording.caches]

    def __getitem__(self, name: str) -> Array:
        return self._recording.traced[self.prefix + name]

    # ---- The ops ----

    def product(self, op: str, name: str, w: Matrix, x: Array, actual: Array | None = None) -> None:
        self.compare(op, name, w(x), self._product_noise(op, x, w), actual)

    def norm_project(self, h: Array, **matrices: Matrix) -> None:
        for name, w in matrices.items():
            self.product("norm_project", name, w, h)

    def project_add(self, x: Array, w: Matrix, residual: Array) -> None:
        self.product("project_add", "mixed", w, x, self["mixed"] - residual)

    def delta_layer(self, x: Array, w: DeltaWeights) -> None:
        h = ref.rms_norm(x, w.norm)
        self.norm_project(h, qkv=w.qkv, z=w.z)
        beta, alpha = np.split(self["gates"], 2, axis=1)
        self.product("norm_project", "beta", w.beta, h, beta)
        self.product("norm_project", "alpha", w.alpha, h, alpha)

        # Each output comes from two products with the state, one after the other.
        allowed = 2 * (noise.F32 if self._on_cpu else noise.TENSOR_CORES)
        expected = np.empty(self["z"].shape)
        for rows, saved in zip(self._recording.sequences, self._states, strict=True):
            state = ref.DeltaState.empty(w)
            inputs = self["qkv"][rows], self["z"][rows], beta[rows], alpha[rows]
            expected[rows] = ref.delta_net(*inputs, w, state)
            parts = {"conv state": state.conv, "recurrent state": state.recurrent.swapaxes(1, 2)}
            for name, part in parts.items():
                actual = _read(saved, (1, part.size), "F32")
                self.compare("delta_net", name, part.reshape(1, -1), allowed, actual, rows[-1:])
        self.compare("delta_net", "delta_net", expected, allowed)
        self.project_add(self["delta_net"], w.out, x)

    def attention_layer(self, x: Array, w: AttentionWeights) -> None:
        self.norm_project(ref.rms_norm(x, w.norm), q_gate=w.q_gate, k=w.k, v=w.v)
        q_gate, type_k, type_v = self["q_gate"], *self._recording.kv_types
        q, y = np.empty(self["q"].shape), np.empty(self["q"].shape)
        k, v = np.empty(self["k"].shape), np.empty(self["v"].shape)
        cached_k, cached_v = np.empty(k.shape), np.empty(v.shape)
        for rows, saved in zip(self._recording.sequences, self._caches, strict=True):
            cache = ref.KvCache.empty(w)
            q[rows] = ref.qk_norm_rope(q_gate[rows], self["k"][rows], self["v"][rows], w, cache)
            k[rows], v[rows] = cache.k, cache.v
            cached_k[rows] = cache.k = _read(saved, cache.k.shape, type_k.upper())
            cached_v[rows] = cache.v = _read(saved, cache.v.shape, type_v.upper())
            y[rows] = ref.attention(self["q"][rows], q_gate[rows], w, cache)

        # A float32 angle is off by a share of itself, and the largest is the position.
        turned = np.hypot(self._function_noise, self._positions * 2.0**-24)
        self.compare("qk_norm_rope", "q", q, turned)
        stored = np.hypot(turned, noise.cached(k, type_k))
        self.compare("qk_norm_rope", "cached k", k, stored, cached_k)
        self.compare("qk_norm_rope", "cached v", v, noise.cached(v, type_v), cached_v)

        # Queries are rounded as the keys are, which changes a value's share by the error of its
        # score. ggml adds the values up one by one in F16.
        scores = noise.cached(q, type_k) * noise.rms(q) * noise.rms(k)
        allowed = np.hypot(scores, noise.F16 * np.sqrt(self._positions + 4))
        self.compare("attention", "attention", y, allowed)
        self.project_add(self["attention"], w.out, x)

    def experts(self, x: Array, w: ExpertWeights) -> None:
        h = ref.rms_norm(x, w.norm)
        # The contract lets both operands keep as few bits as F16 has.
        self.compare("route", "router", w.router(h), 2 * noise.F16)
        self.compare("route", "shared_gate", w.shared_gate(h), 2 * noise.F16)

        logits, actual = self["router"], self["out"] - x
        expected = ref.experts(h, logits, self["shared_gate"], w)
        if w.n_used < logits.shape[1]:
            # A float32 softmax may round two logits to one share, and then either choice is right.
            order = np.argsort(-logits, axis=1, kind="stable")[:, w.n_used - 1 : w.n_used + 1]
            last, next_ = np.take_along_axis(logits, order, axis=1).T
            for row in np.flatnonzero(last - next_ < self._function_noise):
                rest = logits[[row]]
                rest[0, order[row, 0]] = -np.inf
                other = ref.experts(h[[row]], rest, self["shared_gate"][[row]], w)[0]
                if _distance(other, actual[row]) < _distance(expected[row], actual[row]):
                    expected[row] = other
        routed, shared = (self._mlp_noise("experts", h, mlp) for mlp in (w.routed[0], w.shared))
        self.compare("experts", "out", expected, np.maximum(routed, shared), actual)

    def dense(self, x: Array, w: DenseWeights) -> None:
        h = ref.rms_norm(x, w.norm)
        allowed = self._mlp_noise("swiglu", h, w.mlp)
        self.compare("swiglu", "out", ref.mlp(h, w.mlp), allowed, self["out"] - x)

    def _mlp_noise(self, op: str, h: Array, w: Mlp) -> Noise:
        gate, up = (self._product_noise(op, h, matrix) for matrix in (w.gate, w.up))
        down = self._product_noise(op, ref.swiglu(h, w), w.down)
        return np.hypot(np.hypot(gate, up), down)

    def _product_noise(self, op: str, x: Array, w: Matrix) -> Noise:
        stock = np.array([["portable" in self._tier(op, kind)] for kind in self._recording.kinds])
        further: Array = stock * noise.stock_product(x, w.type, self._on_cpu)
        return np.hypot(noise.product(x, w.type, self._on_cpu), further)

    def _tier(self, op: str, kind: str) -> str:
        tiers = [self._recording.tiers.get((part, kind), ()) for part in _PHASES.get(op, [op])]
        return "+".join(sorted(set().union(*tiers)))

    # ---- Comparing ----

    def compare(
        self,
        op: str,
        name: str,
        expected: Array,
        allowed: Noise,
        actual: Array | None = None,
        rows: NDArray[np.intp] | slice = slice(None),
    ) -> None:
        """`actual` defaults to the traced tensor of that name. Both hold the recording's `rows`."""
        actual = self[name] if actual is None else actual
        self._variance += float(np.median(allowed)) ** 2 * (len(actual) > 1)
        self._note(op, name, actual, expected, allowed, rows, quantile=1)

    def untraced_logits(self, check: str, expected: Array) -> None:
        # Any noise may give a few tokens another expert, so the median token stands for all.
        actual, allowed = self._recording.untraced_logits, self._variance**0.5
        self._note(check, "logits", actual, expected, allowed, slice(None), quantile=0.5)

    def _note(
        self,
        op: str,
        name: str,
        actual: Array,
        expected: Array,
        allowed: Noise,
        rows: NDArray[np.intp] | slice,
        quantile: float,
    ) -> None:
        excess = noise.excess(actual, expected, allowed)
        error = (noise.rms(actual - expected) / noise.size(expected))[:, 0]
        kinds, positions = self._recording.kinds[rows], self._positions[rows, 0]
        for kind in dict.fromkeys(kinds.tolist()):
            ranked = sorted(np.flatnonzero(kinds == kind), key=excess.__getitem__)
            row = ranked[int(quantile * (len(ranked) - 1))]
            tier = self._tier(op, kind)
            figures = int(positions[row]), float(error[row]), float(excess[row])
            self.findings.append(Finding(op, kind, tier, self.prefix + name, *figures))


def _read(saved: io.BytesIO, shape: tuple[int, ...], type_name: str) -> Array:
    type_ = TYPE_IDS[type_name]
    data = np.frombuffer(saved.read(data_size(shape, type_)), np.uint8)
    return dequantize(data, type_).reshape(shape).astype(np.float64)


def _distance(a: Array, b: Array) -> float:
    return float(np.linalg.norm(a - b))
