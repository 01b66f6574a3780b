"""Keys and tensors that a Qwen model needs and does not have. None of this can be repaired."""

from collections.abc import Iterator

from ..files import ModelFiles
from ..findings import Finding, listing
from ..layout import Shape, Shapes, significant
from ..sizes import bad_keys, declared_shapes, size

_ADVICE = "The model cannot be loaded: convert it again, or download another file."

# Tensors that may stand for several others, whose rows they hold.
_MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_in": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def incomplete(model: ModelFiles) -> Iterator[Finding]:
    """Adapters, vocabularies and separate prediction blocks are not whole models, and pass."""
    path, tensors = model.shards[0].path, model.tensors
    shapes = declared_shapes(model)
    if shapes is None:
        if "token_embd.weight" in tensors and "output_norm.weight" in tensors:
            keys = tuple(bad_keys(model))
            message = f"{path} has no usable value for {listing(keys)}. {_ADVICE}"
            yield Finding("missing-key", message, keys=keys)
        return
    has_main_pass = any(name.startswith("blk.0.") for name in tensors)
    if not tensors or (size(model, "nextn_predict_layers") and not has_main_pass):
        return

    expected = _expected(model, shapes)
    if missing := tuple(name for name in expected if name not in tensors):
        message = f"{path} is missing the tensor {listing(missing)}. {_ADVICE}"
        yield Finding("missing-tensor", message, tensors=missing)
    wrong = {
        name: f"{name} is {list(tensors[name].shape)} instead of {list(shape)}"
        for name, shape in expected.items()
        if name in tensors and significant(tensors[name].shape) != significant(shape)
    }
    if wrong:
        faults = listing(list(wrong.values()), limit=2)
        message = f"{path} has a tensor of the wrong shape for its keys: {faults}. {_ADVICE}"
        yield Finding("wrong-shape", message, tensors=tuple(wrong))


def _expected(model: ModelFiles, shapes: Shapes) -> dict[str, Shape]:
    """The layout, with the merged and tied tensors that this file has chosen."""
    expected = shapes.tensors()
    if "output.weight" not in model.tensors:
        del expected["output.weight"]
    for layer in range(shapes.layers):
        for merged, roles in _MERGED.items():
            name, *parts = (f"blk.{layer}.{role}.weight" for role in (merged, *roles))
            if name in model.tensors and all(part in expected for part in parts):
                row, _, *stack = expected[parts[0]]
                expected[name] = (row, sum(expected.pop(part)[1] for part in parts), *stack)
    return expected
