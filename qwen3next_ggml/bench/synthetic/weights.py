"""Random weights that behave like trained ones where speed and rounding are concerned.

Every matrix keeps its input's variance, so each layer adds about the same to the residual stream.
The embedding grows with the depth, to keep that share of the final stream which the token decides:
this stops routing from collapsing, and rounding errors from growing layer by layer.
"""

import math
import threading
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..._peer.quantize import quantize
from ...gguf.header import Tensor
from ...gguf.layout import split_name
from ...gguf.tensor_types import F32

# A matrix is a random sequence of runs from a pool of really quantised ones. The pool, and the
# chunk that is gathered from it, stay in a core's cache until they are written.
_RUN_VALUES = 256
_POOL_RUNS = 1024
_CHUNK_BYTES = 1 << 20

# Attention scores and logits get a spread of a little over 2: peaked, but not one-hot.
_NORM_MEANS = {"attn_q_norm": 1.5, "attn_k_norm": 1.5}
_NORM_MEANS |= {"output_norm": 2.0, "nextn.shared_head_norm": 2.0}


def is_matrix(role: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor is quantised. The others are float32."""
    return len(shape) > 1 and role not in ("ssm_conv1d", "ffn_gate_inp")


class RandomWeights:
    """Makes each tensor's bytes from its name alone, in any order and from any thread."""

    def __init__(self, layers: int, uneven_routing: bool) -> None:
        self._embedding_spread = math.sqrt(0.3 * layers)
        self._uneven_routing = uneven_routing
        self._pools: dict[tuple[int, float], NDArray[np.uint8]] = {}
        self._lock = threading.Lock()

    def chunks(self, tensor: Tensor) -> Iterator[memoryview]:
        """The tensor's data. Each chunk is valid until the next is asked for."""
        role = split_name(tensor.name)[1]
        rng = np.random.default_rng(zlib.crc32(tensor.name.encode()))
        if not is_matrix(role, tensor.shape):
            yield quantize(self._small(role, tensor.shape[::-1], rng), F32).data
            return
        spread = self._embedding_spread if role == "token_embd" else tensor.shape[0] ** -0.5
        pool = self._pool(tensor.type, spread)
        runs = math.prod(tensor.shape) // _RUN_VALUES
        chunk = np.empty((_CHUNK_BYTES // pool.shape[1], pool.shape[1]), np.uint8)
        for start in range(0, runs, len(chunk)):
            picks = rng.integers(_POOL_RUNS, size=min(len(chunk), runs - start))
            # Any mode but the default writes straight into `out`.
            yield pool.take(picks, axis=0, out=chunk[: len(picks)], mode="clip").data

    def _pool(self, type_: int, spread: float) -> NDArray[np.uint8]:
        with self._lock:
            if (type_, spread) not in self._pools:
                half = np.random.default_rng(type_).normal(
                    0, spread, (_POOL_RUNS // 2, _RUN_VALUES)
                )
                # With its negatives the pool has mean zero, so rows share no direction.
                self._pools[type_, spread] = quantize(np.concatenate([half, -half]), type_)
            return self._pools[type_, spread]

    def _small(
        self, role: str, shape: tuple[int, ...], rng: np.random.Generator
    ) -> NDArray[np.floating]:
        noise = rng.standard_normal(shape, np.float32)
        if role.endswith("norm"):
            return _NORM_MEANS.get(role, 1.0) * (1 + 0.1 * noise)
        if role == "ssm_a":
            # From heads that remember a thousand tokens to heads that forget at once.
            return -rng.permutation(np.geomspace(1e-3, 16, shape[0]))
        if role == "ssm_dt":
            return 0.5 * noise
        if role == "ssm_conv1d":
            # Keeps SiLU nearly linear. Its mean would add one direction to every token.
            return 0.125 * noise
        rows: NDArray[np.floating] = noise / np.linalg.norm(noise, axis=-1, keepdims=True)
        if role == "ffn_gate_inp":
            # An expert with a longer row wins more often: up to about seven times its share.
            skew = 0.2 * rng.exponential(size=(shape[0], 1)) if self._uneven_routing else 0
            # Checkpoints are BF16, so a converted router has only that type's values.
            words = (rows * 1.5 * (1 + skew)).astype(np.float32).view(np.uint32)
            return ((words + 0x8000) & np.uint32(0xFFFF0000)).view(np.float32)
        return rows
