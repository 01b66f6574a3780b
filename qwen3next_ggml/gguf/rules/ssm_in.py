"""The single input projection of early Qwen3-Next files."""

from dataclasses import replace

from ..files import ModelFiles, StoredTensor
from ..findings import listing
from ..layout import Shapes, significant
from ..sizes import declared_shapes
from ..tensor_types import TYPES
from .fault import Fault

_QKV, _GATE = "attn_qkv", "attn_gate"


def old_ssm_in(model: ModelFiles) -> Fault | None:
    shapes = declared_shapes(model)
    if shapes is None or shapes.architecture != "qwen3next":
        return None
    splits = {}
    for layer in range(shapes.layers):
        if tensor := model.tensors.get(f"blk.{layer}.ssm_in.weight"):
            parts = _split(tensor, shapes)
            if parts and not any(part.name in model.tensors for part in parts):
                splits[tensor.name] = parts
                splits |= _scales(model, layer)
    if not splits:
        return None
    message = (
        "The old ssm_in layout takes a slow path in llama.cpp, and some runtimes refuse it: "
        f"{listing(list(splits))}. Repair moves its rows into attn_qkv and attn_gate."
    )
    return Fault("old-ssm-in", message, tensors=splits)


def _scales(model: ModelFiles, layer: int) -> dict[str, list[StoredTensor]]:
    """A scale is the whole matrix's, so both parts need it."""
    names = (f"blk.{layer}.ssm_in.{suffix}" for suffix in ("scale", "input_scale"))
    return {
        name: [replace(scale, name=name.replace("ssm_in", role)) for role in (_QKV, _GATE)]
        for name in names
        if (scale := model.tensors.get(name))
    }


def _split(tensor: StoredTensor, shapes: Shapes) -> list[StoredTensor]:
    """For each key head, ssm_in has the rows of its query, its key, its values and their gates."""
    rows = shapes.conv_channels + shapes.value_width
    group, uneven = divmod(shapes.value_width, shapes.key_heads)
    if uneven or tensor.type not in TYPES or significant(tensor.shape) != (shapes.width, rows):
        return []
    row_bytes = tensor.size // rows
    head_starts = tensor.extents[0][:: tensor.size // shapes.key_heads]

    def gather(role: str, *spans: tuple[int, int]) -> StoredTensor:
        extents = tuple(
            range(head + first * row_bytes, head + (first + count) * row_bytes)
            for first, count in spans
            for head in head_starts
        )
        size = sum(map(len, extents))
        name, shape = tensor.name.replace("ssm_in", role), (shapes.width, size // row_bytes)
        return replace(tensor, name=name, shape=shape, size=size, extents=extents)

    key = shapes.state_width
    return [
        gather(_QKV, (0, key), (key, key), (2 * key, group)),
        gather(_GATE, (2 * key + group, group)),
    ]
