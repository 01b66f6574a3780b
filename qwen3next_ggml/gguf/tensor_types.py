"""The names and block sizes of ggml's tensor types."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

F32, F16, BF16 = GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16


@dataclass(frozen=True)
class TensorType:
    name: str
    block_values: int
    block_bytes: int


TYPES = {
    # Our ggml has these two, which gguf 0.19 lacks.
    42: TensorType("Q2_0", 64, 18),
    43: TensorType("F8_E4M3", 1, 1),
    **{int(type_): TensorType(type_.name, *sizes) for type_, sizes in GGML_QUANT_SIZES.items()},
    # gguf gives this block two float32 scales, where ggml has two float16 ones.
    int(GGMLQuantizationType.Q8_1): TensorType("Q8_1", 32, 36),
}
_NOT_WEIGHTS = ("I8", "I16", "I32", "I64", "F64", "Q8_1", "Q8_K")


def type_name(type_: int) -> str:
    return TYPES[type_].name if type_ in TYPES else f"type {type_}"


def holds_weights(type_: int) -> bool:
    """Whether ggml can multiply by it."""
    return type_ in TYPES and TYPES[type_].name not in _NOT_WEIGHTS


def data_size(shape: Sequence[int], type_: int) -> int:
    """The bytes that a tensor of a known type takes."""
    return math.prod(shape) // TYPES[type_].block_values * TYPES[type_].block_bytes
