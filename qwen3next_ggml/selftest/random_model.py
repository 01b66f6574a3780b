"""Small models with random weights, in which a mistake in any op shows."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from .._peer.quantize import quantize
from ..gguf.layout import Shape, Shapes, split_name
from ..gguf.tensor_types import TYPES
from .files import Stored

# One layer of each kind at the 80B model's widths, with few experts.
WIDE = Shapes(layers=2, attention_interval=2, vocab=512, experts=4, experts_used=3)
# Its head widths, with few heads.
SMALL = replace(
    WIDE,
    width=256,
    heads=4,
    kv_heads=2,
    key_heads=2,
    value_heads=4,
    experts=6,
    expert_width=256,
    shared_width=256,
    dense_width=512,
)

# A type's name for every matrix, or names by role ("attn_qkv"), with "*" for the other matrices.
Types = str | Mapping[str, str]

TYPE_IDS = {type_.name: id_ for id_, type_ in TYPES.items()}
_POOL_VALUES = 1 << 18


def random_tensors(shapes: Shapes, types: Types = "F32", seed: int = 0) -> dict[str, Stored]:
    by_role = {"*": types} if isinstance(types, str) else {"*": "F32", **types}
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in shapes.tensors().items():
        role = split_name(name)[1]
        if len(shape) == 1 or role in ("ssm_conv1d", "ffn_gate_inp"):
            type_ = TYPE_IDS[by_role.get(role, "F32")]
            tensors[name] = Stored(type_, quantize(_small_tensor(role, shape, random), type_))
        else:
            type_ = TYPE_IDS[by_role.get(role, by_role["*"])]
            tensors[name] = Stored(type_, _matrix(shape, type_, random))
    return tensors


def _small_tensor(role: str, shape: Shape, random: np.random.Generator) -> NDArray[np.float64]:
    if role == "ssm_a":
        # From heads that remember a thousand tokens to heads that forget within one.
        return -random.permutation(np.geomspace(1e-3, 16, shape[0]))
    if role == "ssm_dt":
        return random.uniform(-1, 1, shape)
    if role.endswith("norm"):
        return random.uniform(0.5, 1.5, shape)
    return random.normal(0, shape[0] ** -0.5, shape[::-1])


def _matrix(shape: Shape, type_: int, random: np.random.Generator) -> NDArray[np.uint8]:
    """Quantising is slow, so a matrix is drawn from a pool of pieces of rows."""
    if shape[0] % TYPES[type_].block_values:
        raise ValueError(f"a row of {shape[0]} values is not whole blocks of {TYPES[type_].name}")
    pool = _pool(type_, shape[0])
    count = math.prod(shape) // math.gcd(shape[0], 256)
    pieces = random.choice(len(pool), count, replace=count > len(pool))
    return pool[pieces].reshape(*shape[:0:-1], -1)


@functools.cache
def _pool(type_: int, row_length: int) -> NDArray[np.uint8]:
    """Pieces of rows that keep the size of what they multiply."""
    piece = math.gcd(row_length, 256)
    random = np.random.default_rng(row_length)
    return quantize(random.normal(0, row_length**-0.5, (_POOL_VALUES // piece, piece)), type_)
