"""How far a correct kernel may be from the reference, from the number formats that it may use.

A noise is the standard deviation of an error, as a share of the size of the result. Rounding an
operand of a product by some share changes the product by the same share, and independent noises
add as the sides of a right triangle.
"""

import numpy as np

from ..gguf.tensor_types import TYPES
from .weights import Array

Noise = float | Array  # one value, or [tokens, 1]

# Rounding to p significant bits errs by up to 2^-p, and by a little under half of that on average.
F16 = 2.0**-11 / 2
BF16 = 2.0**-8 / 2
FP8 = 2.0**-4 / 2
# A float32 sum rounds once for each of up to 4,096 terms.
F32 = 2.0**-24 * 4096**0.5
# Tensor cores may get both operands as BF16, whatever the weights' type.
TENSOR_CORES = BF16 * 2**0.5

# How many times the estimated noise is allowed. The worst legitimate case is CUDA's products with
# offset weights such as Q4_0's, in which the offset multiplies the rounding error too.
MARGIN = 2.5


def rms(x: Array) -> Array:
    mean_square: Array = np.square(x).mean(-1, keepdims=True)
    return np.sqrt(mean_square)


def _steps(x: Array, block: int) -> Array:
    return np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[1], block), axis=1) / 127


def int8(x: Array, block: int) -> Array:
    """Rounding each block of a row to 255 even steps."""
    return rms(_steps(x, block)) / 12**0.5 / rms(x)


def product(x: Array, weight_type: int, on_cpu: bool) -> Noise:
    """Rounding x for its product with weights of a type."""
    floats = {"F32": F32, "F16": F16, "BF16": BF16}
    operand = floats.get(TYPES[weight_type].name) or int8(x, 256)
    return operand if on_cpu else np.hypot(operand, TENSOR_CORES)


def stock_product(x: Array, weight_type: int, on_cpu: bool) -> Noise:
    """The further rounding that ggml's products may do, and our kernels may not."""
    block = TYPES[weight_type]
    if block.name == "F8_E4M3":
        return 0 if on_cpu else FP8
    if block.block_values == 1:
        return 0
    # The step of 32 values is kept in F16, which has only multiples of 2^-24 near zero.
    return 2.0**-24 / 12**0.5 / rms(_steps(x, 32))


def cached(x: Array, kv_type: str) -> Noise:
    """Rounding x to the type of the KV cache."""
    return F16 if kv_type == "f16" else int8(x, 32)


def size(expected: Array) -> Array:
    """The typical value in each row. A short row cannot tell it alone."""
    wide = expected.shape[1] >= 64
    return rms(expected) if wide else rms(expected.reshape(1, -1))


def excess(actual: Array, expected: Array, noise: Noise) -> Array:
    """For each row, its error over the error allowed: above 1 is wrong, and NaN counts as infinite.

    A row fails by its length, which finds small errors everywhere, or by its worst element. With
    Gaussian errors of the size allowed, either happens less than once in 10^7 rows.
    """
    deviation = MARGIN * noise * np.hypot(size(expected), expected)
    z = np.abs(actual - expected) / np.maximum(deviation, np.finfo(np.float32).tiny)
    worst = np.maximum(np.linalg.norm(z, axis=1) / (z.shape[1] ** 0.5 + 6), z.max(axis=1) / 7)
    return np.where(np.isnan(worst), np.inf, worst)
