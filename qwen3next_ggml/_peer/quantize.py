"""ggml's own conversions between float32 and every weight type."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..gguf.tensor_types import F32, TYPES, data_size, type_name

_ADDRESS, _COUNT = ctypes.c_void_p, ctypes.c_int64


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", _COUNT),
        ("blck_size_interleave", _COUNT),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS, _COUNT)),
    )


@functools.cache
def _ggml() -> Any:
    import llama_cpp
    from llama_cpp._ctypes_extensions import load_shared_library

    ggml = load_shared_library("ggml-base", Path(llama_cpp.__file__).parent / "lib")
    ggml.ggml_get_type_traits.restype = ctypes.POINTER(_TypeTraits)
    ggml.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
    ggml.ggml_quantize_chunk.argtypes = [ctypes.c_int, *[_ADDRESS] * 2, *[_COUNT] * 3, _ADDRESS]
    return ggml


def _decoder(type_: int) -> Any:
    """ggml's function from a weight type to float32. It aborts on other types, so refuse those."""
    if type_ in TYPES and (decode := _ggml().ggml_get_type_traits(type_).contents.to_float):
        return decode
    raise ValueError(f"{type_name(type_)} is not a weight type")


def quantize(values: ArrayLike, type_: int) -> NDArray[np.uint8]:
    """Encode rows of values: [..., n] gives [..., bytes in a row]."""
    rows = np.ascontiguousarray(values, np.float32)
    if type_ == F32:
        return rows.view(np.uint8)
    _decoder(type_)
    length = rows.shape[-1]
    if length % TYPES[type_].block_values:
        raise ValueError(f"a row of {length} values is not whole blocks of {type_name(type_)}")
    encoded = np.empty((*rows.shape[:-1], data_size([length], type_)), np.uint8)
    importance = np.ones(length, np.float32)
    weighted = _ggml().ggml_quantize_requires_imatrix(type_)
    source, target = rows.ctypes.data, encoded.ctypes.data
    weights = importance.ctypes.data if weighted else None
    _ggml().ggml_quantize_chunk(type_, source, target, 0, rows.size // length, length, weights)
    return encoded


def dequantize(encoded: NDArray[np.uint8], type_: int) -> NDArray[np.float32]:
    """Decode rows of whole blocks: [..., bytes in a row] gives [..., n]."""
    encoded = np.ascontiguousarray(encoded)
    if type_ == F32:
        return encoded.view(np.float32)
    decode = _decoder(type_)
    blocks, rest = divmod(encoded.shape[-1], TYPES[type_].block_bytes)
    if rest:
        raise ValueError(f"{encoded.shape[-1]} bytes are not whole blocks of {type_name(type_)}")
    rows = np.empty((*encoded.shape[:-1], blocks * TYPES[type_].block_values), np.float32)
    decode(encoded.ctypes.data, rows.ctypes.data, rows.size)
    return rows
