"""The model in float64 NumPy, op by op. Every tier of every op is held to this file.

Activations are [tokens, width]. A function takes one sequence, and the names are those of the
contracts in csrc/ops.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .weights import (
    Array,
    AttentionWeights,
    DeltaWeights,
    DenseWeights,
    ExpertWeights,
    Mlp,
    Norm,
    PredictionWeights,
    Weights,
)


def sigmoid(x: Array) -> Array:
    return np.exp(-softplus(-x))


def softplus(x: Array) -> Array:
    return np.logaddexp(0, x)


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def log_softmax(x: Array) -> Array:
    shifted: Array = x - x.max(-1, keepdims=True)
    total: Array = np.exp(shifted).sum(-1, keepdims=True)
    return shifted - np.log(total)


def softmax(x: Array) -> Array:
    return np.exp(log_softmax(x))


def rms_norm(x: Array, norm: Norm) -> Array:
    mean_square: Array = np.square(x).mean(-1, keepdims=True)
    return x / np.sqrt(mean_square + norm.eps) * norm.weight


def l2_norm(x: Array, eps: float) -> Array:
    square: Array = np.square(x).sum(-1, keepdims=True)
    return x / np.sqrt(square + eps)


# ---- The gated delta net ----


@dataclass
class DeltaState:
    conv: Array  # [kernel - 1, channels]: the last inputs, oldest first
    recurrent: Array  # [value heads, Dk, Dv]

    @classmethod
    def empty(cls, w: DeltaWeights) -> "DeltaState":
        channels, kernel = w.conv.shape
        shape = (len(w.key_head), w.key_dim, len(w.out_norm.weight))
        return cls(np.zeros((kernel - 1, channels)), np.zeros(shape))


def delta_rule(q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array) -> Array:
    """q, k [T, H, Dk]; v [T, H, Dv]; g, beta [T, H]. Advances `state` [H, Dk, Dv] in place.

    The caller scales q, and gives each value head its key head's q and k.
    """
    out = np.empty(v.shape)
    for t in range(len(v)):
        state *= np.exp(g[t])[:, None, None]
        recalled = k[t][:, None] @ state
        state += k[t][:, :, None] * (beta[t][:, None, None] * (v[t][:, None] - recalled))
        out[t] = (q[t][:, None] @ state)[:, 0]
    return out


def causal_conv(x: Array, taps: Array, state: DeltaState) -> Array:
    history = np.concatenate([state.conv, x])
    state.conv = history[len(x) :]
    return sum((history[i : i + len(x)] * tap for i, tap in enumerate(taps.T)), np.zeros(x.shape))


def delta_net(
    qkv: Array, z: Array, beta: Array, alpha: Array, w: DeltaWeights, state: DeltaState
) -> Array:
    tokens, heads = len(qkv), len(w.key_head)
    key_width = (qkv.shape[1] - z.shape[1]) // 2
    q, k, v = np.split(silu(causal_conv(qkv, w.conv, state)), [key_width, 2 * key_width], axis=1)
    q, k = (l2_norm(x.reshape(tokens, -1, w.key_dim), w.norm.eps)[:, w.key_head] for x in (q, k))
    g = w.a * softplus(alpha + w.dt)
    v = v.reshape(tokens, heads, -1)
    out = delta_rule(q / np.sqrt(w.key_dim), k, v, g, sigmoid(beta), state.recurrent)
    return rms_norm(out, w.out_norm).reshape(z.shape) * silu(z)


# ---- Gated attention ----


@dataclass
class KvCache:
    k: Array  # [tokens, KV heads * dim]
    v: Array

    @classmethod
    def empty(cls, w: AttentionWeights) -> "KvCache":
        return cls(np.zeros((0, len(w.k))), np.zeros((0, len(w.v))))


def rope(x: Array, positions: Array, w: AttentionWeights) -> Array:
    """Turns the pairs (i, i + rope_dim / 2) of each head of x [T, H, dim]."""
    half = w.rope_dim // 2
    angle = positions[:, None, None] * w.rope_base ** (-np.arange(half) / half)
    a, b, rest = np.split(x, [half, 2 * half], axis=-1)
    cos, sin = np.cos(angle), np.sin(angle)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1)


def qk_norm_rope(q_gate: Array, k: Array, v: Array, w: AttentionWeights, cache: KvCache) -> Array:
    """Returns the queries, and appends the keys and values to the cache."""
    tokens = len(k)
    positions = len(cache.k) + np.arange(tokens, dtype=np.float64)
    q = rope(rms_norm(q_gate.reshape(tokens, -1, 2, w.dim)[:, :, 0], w.q_norm), positions, w)
    k = rope(rms_norm(k.reshape(tokens, -1, w.dim), w.k_norm), positions, w)
    cache.k = np.concatenate([cache.k, k.reshape(tokens, -1)])
    cache.v = np.concatenate([cache.v, v])
    return q.reshape(tokens, -1)


def attention(q: Array, q_gate: Array, w: AttentionWeights, cache: KvCache) -> Array:
    """The queries belong to the last tokens in the cache."""
    tokens, length = len(q), len(cache.k)
    k, v = (x.reshape(length, -1, 1, w.dim).transpose(1, 2, 0, 3) for x in (cache.k, cache.v))
    grouped = q.reshape(tokens, len(k), -1, w.dim).transpose(1, 2, 0, 3)  # [KV head, head, T, dim]
    scores = grouped @ k.swapaxes(-1, -2) / np.sqrt(w.dim)
    visible = np.tri(tokens, length, length - tokens, dtype=bool)
    out = (softmax(np.where(visible, scores, -np.inf)) @ v).transpose(2, 0, 1, 3)
    gate = q_gate.reshape(tokens, -1, 2, w.dim)[:, :, 1]
    return out.reshape(q.shape) * sigmoid(gate).reshape(q.shape)


# ---- Feed-forward. These take h = rms_norm(x). ----


def swiglu(h: Array, w: Mlp) -> Array:
    return silu(w.gate(h)) * w.up(h)


def mlp(h: Array, w: Mlp) -> Array:
    return w.down(swiglu(h, w))


def experts(h: Array, logits: Array, shared_logit: Array, w: ExpertWeights) -> Array:
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : w.n_used]
    shares = softmax(np.take_along_axis(logits, chosen, axis=1))
    out = sigmoid(shared_logit) * mlp(h, w.shared)
    for expert in np.unique(chosen):
        rows, ranks = np.nonzero(chosen == expert)
        out[rows] += shares[rows, ranks, None] * mlp(h[rows], w.routed[expert])
    return out


# ---- The whole model ----


class Model:
    """One sequence, which each call of `eval` continues."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.states = [
            DeltaState.empty(w) if isinstance(w, DeltaWeights) else KvCache.empty(w)
            for w, _ in weights.layers
        ]

    def eval(self, tokens: Sequence[int]) -> Array:
        """The logits after each token, [tokens, vocabulary]."""
        return self.weights.output(self.hidden(tokens))

    def hidden(self, tokens: Sequence[int]) -> Array:
        """Advances as `eval` does, but stops after the output norm."""
        x = self.weights.embedding[np.asarray(tokens)].values()
        for (mixer, feed_forward), state in zip(self.weights.layers, self.states, strict=True):
            x = x + _mix(rms_norm(x, mixer.norm), mixer, state)
            x = x + _feed_forward(rms_norm(x, feed_forward.norm), feed_forward)
        return rms_norm(x, self.weights.output_norm)


class PredictionBlock:
    """The block's rows of one sequence, which each call of `hidden` continues."""

    def __init__(self, weights: PredictionWeights) -> None:
        self.weights = weights
        self.cache = KvCache.empty(weights.attention)

    def hidden(self, tokens: Sequence[int], previous: Array) -> Array:
        """What `head` turns into logits, given the hidden state before each token.

        That is the trunk's, or for a further draft this function's last row.
        """
        w = self.weights
        embedded = rms_norm(w.embedding[np.asarray(tokens)].values(), w.embedding_norm)
        x = w.eh_proj(np.hstack([embedded, rms_norm(previous, w.hidden_norm)]))
        x = x + _mix(rms_norm(x, w.attention.norm), w.attention, self.cache)
        x = x + _feed_forward(rms_norm(x, w.feed_forward.norm), w.feed_forward)
        return rms_norm(x, w.head_norm)


def draft_logits(weights: Weights, tokens: Sequence[int]) -> Array:
    """The prediction block's logits after each token, [tokens, vocabulary]."""
    if weights.prediction is None:
        raise ValueError("the model has no prediction block")
    hidden = Model(weights).hidden(tokens)
    previous = np.vstack([np.zeros_like(hidden[:1]), hidden[:-1]])
    return weights.prediction.head(PredictionBlock(weights.prediction).hidden(tokens, previous))


def _mix(h: Array, w: DeltaWeights | AttentionWeights, state: DeltaState | KvCache) -> Array:
    if isinstance(w, DeltaWeights):
        assert isinstance(state, DeltaState)
        return w.out(delta_net(w.qkv(h), w.z(h), w.beta(h), w.alpha(h), w, state))
    assert isinstance(state, KvCache)
    q_gate = w.q_gate(h)
    q = qk_norm_rope(q_gate, w.k(h), w.v(h), w, state)
    return w.out(attention(q, q_gate, w, state))


def _feed_forward(h: Array, w: ExpertWeights | DenseWeights) -> Array:
    if isinstance(w, DenseWeights):
        return mlp(h, w.mlp)
    return experts(h, w.router(h), w.shared_gate(h), w)


def next_token_logprobs(logits: Array, tokens: Sequence[int]) -> Array:
    """The log-probability that each row of logits gives to the token after its own."""
    logprobs = log_softmax(logits[:-1].astype(np.float64))
    return np.take_along_axis(logprobs, np.asarray(tokens)[1:, None], axis=1)[:, 0]
