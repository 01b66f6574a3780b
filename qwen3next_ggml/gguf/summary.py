"""What a model is, and how much memory it needs."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .files import ModelFiles
from .header import Tensor
from .layout import EXPERT_KEYS, KEYS, Shapes
from .reader import read_model
from .rules import apply_rules
from .settings import BadKeyError
from .sizes import declared_shapes, size
from .tensor_types import type_name
from .vocabulary import TEMPLATE_KEY, Vocabulary

DEFAULT_CONTEXT = 32_768


@dataclass(frozen=True)
class TypeShare:
    tensors: int
    parameters: int
    bytes: int


@dataclass(frozen=True)
class Memory:
    """Bytes for one sequence. Only the weights are known for other architectures."""

    n_ctx: int
    weights: int
    kv_cache: int | None
    recurrent_state: int | None
    total: int | None


@dataclass(frozen=True)
class Info:
    name: str | None
    architecture: str | None
    version: int
    files: tuple[Path, ...]
    bytes: int
    parameters: int
    shapes: dict[str, int]
    types: dict[str, TypeShare]  # the largest share first
    memory: Memory
    chat_template: str | None
    end_tokens: dict[int, str]
    sampling: dict[str, float | str]  # the defaults that the file asks for
    prediction_block: TypeShare | None  # its own tensors


def info(path: str | os.PathLike[str], n_ctx: int = DEFAULT_CONTEXT) -> Info:
    """Describe a model from its headers, with the memory it needs for `n_ctx` tokens."""
    if n_ctx < 1:
        raise ValueError(f"n_ctx must be positive, not {n_ctx}")
    model = read_model(path)
    as_run = apply_rules(model, drop_extras=True).repaired
    shapes = declared_shapes(as_run)
    types, template = _types(model), model.header.get(TEMPLATE_KEY)
    return Info(
        name=model.header.text("general.name"),
        architecture=model.architecture,
        version=model.header.version,
        files=tuple(shard.path for shard in model.shards),
        bytes=sum(shard.size for shard in model.shards),
        parameters=sum(share.parameters for share in types.values()),
        shapes=_sizes(model, shapes),
        types=types,
        memory=_memory(as_run, shapes, n_ctx),
        chat_template=template if isinstance(template, str) else None,
        end_tokens=_end_tokens(model),
        sampling=_sampling(model),
        prediction_block=_prediction_block(model),
    )


def _share(tensors: Sequence[Tensor]) -> TypeShare:
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    return TypeShare(len(tensors), parameters, sum(tensor.size for tensor in tensors))


def _end_tokens(model: ModelFiles) -> dict[int, str]:
    try:
        return Vocabulary(model.header).end_tokens()
    except BadKeyError:
        return {}


def _sampling(model: ModelFiles) -> dict[str, float | str]:
    prefix = "general.sampling."
    values = {
        key.removeprefix(prefix): value.decode()
        for key, value in model.header.metadata.items()
        if key.startswith(prefix) and value.length is None
    }
    # Float32 makes 0.949999988 of 0.95, and JSON has no NaN.
    return {
        name: value if not isinstance(value, float) else float(f"{value:.7g}")
        for name, value in values.items()
        if not isinstance(value, float) or math.isfinite(value)
    }


def _prediction_block(model: ModelFiles) -> TypeShare | None:
    if (shapes := declared_shapes(model)) is None:
        return None
    own = [t for name, t in model.tensors.items() if name.startswith(f"blk.{shapes.layers}.")]
    return _share(own) if own else None


def _types(model: ModelFiles) -> dict[str, TypeShare]:
    shares = {}
    for type_ in {tensor.type for tensor in model.tensors.values()}:
        tensors = [tensor for tensor in model.tensors.values() if tensor.type == type_]
        shares[type_name(type_)] = _share(tensors)
    return dict(sorted(shares.items(), key=lambda item: -item[1].bytes))


def _attention_layers(shapes: Shapes) -> int:
    return sum(not shapes.is_recurrent(layer) for layer in range(shapes.layers))


def _sizes(model: ModelFiles, shapes: Shapes | None) -> dict[str, int]:
    if shapes is None:
        sizes = {name: size(model, suffix) for name, suffix in (KEYS | EXPERT_KEYS).items()}
    else:
        unused = ["dense_width"] if shapes.has_experts else list(EXPERT_KEYS)
        names = [name for name in ("vocab", *KEYS, *EXPERT_KEYS) if name not in unused]
        sizes = {name: getattr(shapes, name) for name in names}
        del sizes["attention_interval"]
        sizes["attention_layers"] = _attention_layers(shapes)
    return {name: value for name, value in sizes.items() if value}


def _memory(model: ModelFiles, shapes: Shapes | None, n_ctx: int) -> Memory:
    weights = sum(tensor.size for tensor in model.tensors.values())
    if shapes is None:
        return Memory(n_ctx, weights, None, None, None)
    kv_cache, state = n_ctx * kv_bytes_per_token(shapes), state_bytes(shapes)
    return Memory(n_ctx, weights, kv_cache, state, weights + kv_cache + state)


def kv_bytes_per_token(shapes: Shapes) -> int:
    """In F16."""
    keys_and_values = 2 * shapes.kv_heads * shapes.head_width
    return 2 * _attention_layers(shapes) * keys_and_values


def state_bytes(shapes: Shapes) -> int:
    """One sequence's, in F32."""
    rule = shapes.state_width * shapes.value_width
    conv = (shapes.conv_kernel - 1) * shapes.conv_channels
    return 4 * (shapes.layers - _attention_layers(shapes)) * (rule + conv)
