"""Tensors in 16 bits where back ends expect F32."""

from collections.abc import Callable
from dataclasses import replace

from ..files import ModelFiles, StoredTensor
from ..findings import listing
from ..layout import significant, split_name
from ..tensor_types import BF16, F16, F32
from .fault import Fault


def narrow_vectors(model: ModelFiles) -> Fault | None:
    return _widen(
        model,
        lambda tensor: len(significant(tensor.shape)) <= 1,
        "16-bit-vector",
        "1D tensors in BF16 or F16 are slow or fatal on some back ends",
    )


def narrow_conv(model: ModelFiles) -> Fault | None:
    return _widen(
        model,
        lambda tensor: split_name(tensor.name)[1] == "ssm_conv1d",
        "16-bit-conv",
        "Convolution weights in BF16 or F16 make ggml abort",
    )


def narrow_router(model: ModelFiles) -> Fault | None:
    return _widen(
        model,
        lambda tensor: split_name(tensor.name)[1] == "ffn_gate_inp",
        "16-bit-router",
        "Routers in BF16 or F16 round their input, which changes the choice of experts, "
        "and fail on some back ends",
    )


def _widen(
    model: ModelFiles, select: Callable[[StoredTensor], bool], rule: str, fault: str
) -> Fault | None:
    wide = {
        name: [replace(tensor, type=F32, size=2 * tensor.size)]
        for name, tensor in model.tensors.items()
        if tensor.type in (F16, BF16) and select(tensor)
    }
    if not wide:
        return None
    return Fault(rule, f"{fault}: {listing(list(wide))}. Repair stores them as F32.", tensors=wide)
