"""A Qwen model's sizes, as its header declares them."""

from .files import ModelFiles
from .layout import Shapes
from .settings import INT_MAX, BadKeyError, Settings

# The engine's limits.
MAX_LAYERS = 512
MAX_WIDTH = 1 << 20
MAX_VOCAB = 1 << 24
_MAX_HEADS = _MAX_HEAD_WIDTH = 1 << 10
_MAX_EXPERTS, _MAX_EXPERTS_USED = 1 << 14, 256
_MAX_CONV_KERNEL = 64


def size(model: ModelFiles, suffix: str) -> int:
    """A key's value, the largest if it has one for each layer, or 0 if it has none."""
    key = model.key(suffix)
    return int(max(0, model.header.integer(key) or 0, *model.header.integers(key) or ()))


def attention_interval(model: ModelFiles) -> int:
    return size(model, "full_attention_interval") or Shapes.attention_interval


def main_layers(model: ModelFiles) -> int:
    return size(model, "block_count") - size(model, "nextn_predict_layers")


def declared_shapes(model: ModelFiles) -> Shapes | None:
    """None for another architecture, or if a key is unusable."""
    try:
        return read_shapes(model) if model.is_qwen else None
    except BadKeyError:
        return None


def read_shapes(model: ModelFiles) -> Shapes:
    """The main pass's shapes. A feed-forward width of 0 is left to the tensors.

    Raises BadKeyError for the first key that the engine refuses.
    """
    keys = Settings(model.header, model.key(""))
    transforms = Settings(model.header, "prism.hadamard.")
    for name in transforms.names():
        raise transforms.error(name, "needs a Hadamard transform ({})", "unsupported")
    width = keys.integer("embedding_length", 1, MAX_WIDTH)
    keys.positive("attention.layer_norm_rms_epsilon")
    _check_rope(keys)
    kinds = _layer_kinds(model, keys)
    embedding = model.tensors.get("token_embd.weight")
    return Shapes(
        architecture=str(model.architecture),
        layers=len(kinds),
        width=width,
        vocab=(*embedding.shape, 1, 1)[1] if embedding else 0,
        context=keys.integer("context_length", 1, INT_MAX),
        attention_interval=attention_interval(model),
        recurrent_layers=kinds,
        prediction_block=False,
        **_delta_net(keys),
        **_attention(keys, width),
        **_feed_forward(keys, dense=model.architecture == "qwen35"),
    )


def _layer_kinds(model: ModelFiles, keys: Settings) -> tuple[bool, ...]:
    """Whether each layer is recurrent."""
    interval = keys.integer("full_attention_interval", 1, INT_MAX, Shapes.attention_interval)
    blocks = keys.integer("block_count", 1, MAX_LAYERS)
    count = blocks - keys.integer("nextn_predict_layers", 0, blocks - 1, 0)
    # A prediction block may be declared, but neither present nor counted.
    predicts = any(".nextn." in name for name in model.tensors)
    has_last = f"blk.{blocks - 1}.attn_norm.weight" in model.tensors
    if not predicts and has_last and blocks % interval == 0 and count % interval:
        count = blocks
    if listed := keys.numbers("attention.recurrent_layers"):
        if len(listed) < count:
            complaint = f"has {len(listed)} entries in {{}} for {count} layers"
            raise keys.error("attention.recurrent_layers", complaint)
        return tuple(map(bool, listed[:count]))
    kv_heads = keys.numbers("attention.head_count_kv")[:count]
    if len(kv_heads) == count and 0 in kv_heads:
        return tuple(heads == 0 for heads in kv_heads)
    return tuple((layer + 1) % interval != 0 for layer in range(count))


def _delta_net(keys: Settings) -> dict[str, int]:
    key_heads = keys.integer("ssm.group_count", 1, _MAX_HEADS)
    value_heads = keys.integer("ssm.time_step_rank", 1, _MAX_HEADS)
    inner_width = keys.integer("ssm.inner_size", 1, value_heads * _MAX_HEAD_WIDTH)
    _require_multiple(keys, "ssm.time_step_rank", value_heads, "ssm.group_count", key_heads)
    _require_multiple(keys, "ssm.inner_size", inner_width, "ssm.time_step_rank", value_heads)
    keys.number("ssm.v_head_reordered")
    return {
        "key_heads": key_heads,
        "value_heads": value_heads,
        "inner_width": inner_width,
        "state_width": keys.integer("ssm.state_size", 1, _MAX_HEAD_WIDTH),
        "conv_kernel": keys.integer("ssm.conv_kernel", 2, _MAX_CONV_KERNEL),
    }


def _attention(keys: Settings, width: int) -> dict[str, int]:
    heads = keys.largest("attention.head_count", 1, _MAX_HEADS)
    kv_heads = keys.largest("attention.head_count_kv", 1, _MAX_HEADS, heads)
    _require_multiple(keys, "attention.head_count", heads, "attention.head_count_kv", kv_heads)
    usual = min(max(width // heads, 2), _MAX_HEAD_WIDTH)
    head = keys.integer("attention.key_length", 2, _MAX_HEAD_WIDTH, usual)
    keys.integer("attention.value_length", head, head, head)
    rope = keys.integer("rope.dimension_count", 2, head, head)
    if head % 2 or rope % 2:
        name = "attention.key_length" if head % 2 else "rope.dimension_count"
        raise keys.error(name, "has an odd {}, but RoPE turns pairs")
    return {"heads": heads, "kv_heads": kv_heads, "head_width": head, "rope_width": rope}


def _check_rope(keys: Settings) -> None:
    keys.positive("rope.freq_base", 10_000)
    kind = keys.text("rope.scaling.type")
    if kind == "none" or not keys.number("rope.scaling.factor"):
        return
    if kind not in (None, "linear", "yarn"):
        complaint = f"has {{}} = '{kind}', but only linear and yarn are supported"
        raise keys.error("rope.scaling.type", complaint, "unsupported")
    keys.positive("rope.scaling.factor")
    keys.positive("rope.scaling.attn_factor", 1)
    keys.integer("rope.scaling.original_context_length", 1, INT_MAX, 1)


def _feed_forward(keys: Settings, dense: bool) -> dict[str, int]:
    if dense:
        return {"dense_width": keys.largest("feed_forward_length", 0, MAX_WIDTH, 0)}
    if keys.number("norm_top_k_prob") == 0:
        complaint = "leaves its chosen experts' weights unnormalised ({})"
        raise keys.error("norm_top_k_prob", complaint, "unsupported")
    experts = keys.integer("expert_count", 1, _MAX_EXPERTS)
    return {
        "experts": experts,
        "experts_used": keys.largest("expert_used_count", 1, min(experts, _MAX_EXPERTS_USED)),
        "expert_width": keys.largest("expert_feed_forward_length", 0, MAX_WIDTH, 0),
        "shared_width": keys.largest("expert_shared_feed_forward_length", 0, MAX_WIDTH, 0),
    }


def _require_multiple(keys: Settings, name: str, value: int, other: str, divisor: int) -> None:
    if value % divisor:
        complaint = f"has {{}} = {value}, which is no multiple of {keys.prefix}{other} = {divisor}"
        raise keys.error(name, complaint)
