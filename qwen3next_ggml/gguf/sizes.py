"""A Qwen model's sizes, as its header declares them."""

from .files import ModelFiles
from .layout import EXPERT_KEYS, KEYS, Shapes

MAX_LAYERS = 1024

# What no other key implies.
_REQUIRED = ("layers", "width", "heads", "key_heads", "value_heads", "state_width", "conv_kernel")


def size(model: ModelFiles, suffix: str) -> int:
    """A key's value, the largest if it has one for each layer, or 0 if it has none."""
    key = model.key(suffix)
    return int(max(0, model.header.integer(key) or 0, *model.header.integers(key) or ()))


def attention_interval(model: ModelFiles) -> int:
    return size(model, "full_attention_interval") or Shapes.attention_interval


def main_layers(model: ModelFiles) -> int:
    return size(model, "block_count") - size(model, "nextn_predict_layers")


def bad_keys(model: ModelFiles) -> list[str]:
    """The keys that are missing or out of range, and without which the sizes are unknown."""
    bad = [KEYS[name] for name in _REQUIRED if not size(model, KEYS[name])]
    if model.architecture != "qwen35":
        bad += [key for key in ("expert_count", "expert_used_count") if not size(model, key)]
    if "block_count" not in bad and not 0 < main_layers(model) <= MAX_LAYERS:
        bad.append("block_count")
    kinds = model.header.integers(model.key("attention.recurrent_layers"))
    if not bad and kinds is not None and len(kinds) < main_layers(model):
        bad.append("attention.recurrent_layers")
    return [model.key(suffix) for suffix in bad]


def declared_shapes(model: ModelFiles) -> Shapes | None:
    """The main pass's shapes, with llama.cpp's defaults. None for any other kind of file."""
    if not model.is_qwen or bad_keys(model):
        return None
    sizes = {name: size(model, suffix) for name, suffix in (KEYS | EXPERT_KEYS).items()}
    sizes["layers"] = main_layers(model)
    sizes["attention_interval"] = attention_interval(model)
    defaults = {
        "kv_heads": sizes["heads"],
        "head_width": sizes["width"] // sizes["heads"],
        "expert_width": sizes["dense_width"] // (sizes["experts_used"] or 1),
        "shared_width": sizes["dense_width"],
    }
    sizes |= {name: default for name, default in defaults.items() if not sizes[name]}
    embedding = model.tensors.get("token_embd.weight")
    kinds = model.header.integers(model.key("attention.recurrent_layers"))
    return Shapes(
        architecture=str(model.architecture),
        vocab=embedding.shape[1] if embedding and len(embedding.shape) > 1 else 0,
        recurrent_layers=tuple(map(bool, kinds[: sizes["layers"]])) if kinds else None,
        inner_width=size(model, "ssm.inner_size") or None,
        **sizes,
    )
