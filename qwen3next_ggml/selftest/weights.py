"""A model's weights for the reference. Matrices stay in the file until they are multiplied.

It reads the layout of `gguf.layout`, and shares no code with the engine's loader, so that a mistake
there cannot cancel out.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._peer.quantize import dequantize
from ..gguf.header import Header
from .files import Stored, map_file

Array = NDArray[np.float64]

# Rows to dequantise at a time: a vocabulary's worth would take gigabytes.
_ROWS = 256


@dataclass(frozen=True)
class Matrix:
    type: int
    rows: NDArray[np.uint8]  # [n_out, bytes in a row], after the expert if there are experts
    scale: Array | float = 1.0  # or one for each expert

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> "Matrix":
        scale = self.scale.flat[index] if isinstance(self.scale, np.ndarray) else self.scale
        return Matrix(self.type, self.rows[index], scale)

    def values(self) -> Array:
        return dequantize(self.rows, self.type).astype(np.float64) * self.scale

    def __call__(self, x: Array) -> Array:
        """[tokens, n_in] -> [tokens, n_out]"""
        parts = [x @ self[i : i + _ROWS].values().T for i in range(0, len(self), _ROWS)]
        return np.concatenate(parts, axis=1)


@dataclass(frozen=True)
class Norm:
    weight: Array
    eps: float


@dataclass(frozen=True)
class DeltaWeights:
    norm: Norm
    qkv: Matrix
    z: Matrix
    beta: Matrix
    alpha: Matrix
    conv: Array  # [channels, kernel], oldest tap first
    a: Array
    dt: Array
    out_norm: Norm
    out: Matrix
    key_dim: int
    key_head: list[int]  # of each value head


@dataclass(frozen=True)
class AttentionWeights:
    norm: Norm
    q_gate: Matrix
    k: Matrix
    v: Matrix
    q_norm: Norm
    k_norm: Norm
    out: Matrix
    dim: int
    rope_dim: int
    rope_base: float


@dataclass(frozen=True)
class Mlp:
    gate: Matrix
    up: Matrix
    down: Matrix

    def __getitem__(self, expert: int) -> "Mlp":
        return Mlp(self.gate[expert], self.up[expert], self.down[expert])


@dataclass(frozen=True)
class ExpertWeights:
    norm: Norm
    router: Matrix
    shared_gate: Matrix
    n_used: int
    routed: Mlp
    shared: Mlp


@dataclass(frozen=True)
class DenseWeights:
    norm: Norm
    mlp: Mlp


@dataclass(frozen=True)
class PredictionWeights:
    embedding: Matrix
    embedding_norm: Norm
    hidden_norm: Norm
    eh_proj: Matrix
    attention: AttentionWeights
    feed_forward: ExpertWeights | DenseWeights
    head_norm: Norm
    head: Matrix


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layers: list[tuple[DeltaWeights | AttentionWeights, ExpertWeights | DenseWeights]]
    output_norm: Norm
    output: Matrix
    prediction: PredictionWeights | None


def load_weights(path: Path, draft_path: Path | None = None) -> Weights:
    """`draft_path` names a separate prediction block."""
    header, tensors = map_file(path)
    model = _Scope(header, tensors, "")
    drafter = _Scope(*map_file(draft_path), "") if draft_path else model
    count = model.key("block_count") - model.key("nextn_predict_layers", 0)
    blocks = [_Scope(header, tensors, f"blk.{i}.") for i in range(count)]
    return Weights(
        embedding=model.matrix("token_embd"),
        layers=[(block.mixer(), block.feed_forward()) for block in blocks],
        output_norm=model.norm("output_norm"),
        output=model.matrix("output" if model.has("output") else "token_embd"),
        prediction=drafter.prediction(f"blk.{count}."),
    )


@dataclass(frozen=True)
class _Scope:
    """The tensors whose names start with a prefix."""

    header: Header[Any]
    tensors: dict[str, Stored]
    prefix: str

    def key(self, name: str, default: Any = None) -> Any:
        return self.header.get(f"{self.header.get('general.architecture')}.{name}", default)

    def has(self, name: str) -> bool:
        return f"{self.prefix}{name}.weight" in self.tensors

    def matrix(self, name: str, suffix: str = ".weight") -> Matrix:
        stored = self.tensors[self.prefix + name + suffix]
        matrix = Matrix(stored.type, np.atleast_2d(stored.rows))
        if suffix != ".weight" or f"{self.prefix}{name}.scale" not in self.tensors:
            return matrix
        scales = self.vector(name, ".scale")
        has_experts = matrix.rows.ndim > 2
        return replace(matrix, scale=scales[:, None, None] if has_experts else float(scales[0]))

    def parts(self, merged: str, **sizes: int) -> list[Matrix]:
        """The matrices with these names and numbers of rows, or those rows of the `merged` one."""
        if not self.has(merged):
            return [self.matrix(name) for name in sizes]
        whole = self.matrix(merged)
        cuts = np.cumsum(list(sizes.values()))[:-1]
        return [replace(whole, rows=rows) for rows in np.split(whole.rows, cuts, axis=-2)]

    def vector(self, name: str, suffix: str = ".weight") -> Array:
        return self.matrix(name, suffix).values().ravel()

    def norm(self, name: str) -> Norm:
        return Norm(self.vector(name), self.key("attention.layer_norm_rms_epsilon"))

    def mlp(self, suffix: str) -> Mlp:
        down = self.matrix(f"ffn_down{suffix}")
        width = Stored(down.type, down.rows).shape[0]
        halves = {f"ffn_{part}{suffix}": width for part in ("gate", "up")}
        gate, up = self.parts(f"ffn_gate_up{suffix}", **halves)
        return Mlp(gate, up, down)

    def first(self, *names: str) -> str:
        return next(filter(self.has, names))

    def prediction(self, prefix: str) -> PredictionWeights | None:
        block, own = _Scope(self.header, self.tensors, prefix), f"{prefix}nextn."
        if not self.has(f"{own}eh_proj"):
            return None
        return PredictionWeights(
            embedding=self.matrix(self.first(f"{own}embed_tokens", "token_embd")),
            embedding_norm=self.norm(f"{own}enorm"),
            hidden_norm=self.norm(f"{own}hnorm"),
            eh_proj=self.matrix(f"{own}eh_proj"),
            attention=block.attention(),
            feed_forward=block.feed_forward(),
            head_norm=self.norm(self.first(f"{own}shared_head_norm", "output_norm")),
            head=self.matrix(self.first(f"{own}shared_head_head", "output", "token_embd")),
        )

    def mixer(self) -> DeltaWeights | AttentionWeights:
        return self.delta_net() if self.has("ssm_out") else self.attention()

    def delta_net(self) -> DeltaWeights:
        n_key, n_value = self.key("ssm.group_count"), self.key("ssm.time_step_rank")
        group = n_value // n_key
        if self.header.get("general.architecture") == "qwen3next":
            key_head = [j // group for j in range(n_value)]
            rows = np.arange(2 * n_value).reshape(n_key, 2, group)
            beta, alpha = (self.matrix("ssm_ba")[rows[:, i].ravel()] for i in range(2))
        else:
            key_head = [j % n_key for j in range(n_value)]
            beta, alpha = self.parts("ssm_beta_alpha", ssm_beta=n_value, ssm_alpha=n_value)
        conv = self.matrix("ssm_conv1d").values()
        qkv, z = self.parts(
            "attn_qkv_gate", attn_qkv=len(conv), attn_gate=self.key("ssm.inner_size")
        )
        return DeltaWeights(
            norm=self.norm("attn_norm"),
            qkv=qkv,
            z=z,
            beta=beta,
            alpha=alpha,
            conv=conv,
            a=self.vector("ssm_a", ""),
            dt=self.vector("ssm_dt", ".bias"),
            out_norm=self.norm("ssm_norm"),
            out=self.matrix("ssm_out"),
            key_dim=self.key("ssm.state_size"),
            key_head=key_head,
        )

    def attention(self) -> AttentionWeights:
        dim = self.key("attention.key_length")
        q, kv = (dim * self.key(f"attention.head_count{kind}") for kind in ("", "_kv"))
        q_gate, k, v = self.parts("attn_qkv", attn_q=2 * q, attn_k=kv, attn_v=kv)
        return AttentionWeights(
            norm=self.norm("attn_norm"),
            q_gate=q_gate,
            k=k,
            v=v,
            q_norm=self.norm("attn_q_norm"),
            k_norm=self.norm("attn_k_norm"),
            out=self.matrix("attn_output"),
            dim=dim,
            rope_dim=self.key("rope.dimension_count"),
            rope_base=self.key("rope.freq_base"),
        )

    def feed_forward(self) -> ExpertWeights | DenseWeights:
        norm = self.norm("post_attention_norm")
        if not self.has("ffn_gate_inp"):
            return DenseWeights(norm, self.mlp(""))
        return ExpertWeights(
            norm=norm,
            router=self.matrix("ffn_gate_inp"),
            shared_gate=self.matrix("ffn_gate_inp_shexp"),
            n_used=self.key("expert_used_count"),
            routed=self.mlp("_exps"),
            shared=self.mlp("_shexp"),
        )
