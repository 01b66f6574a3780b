"""The tensors that the engine looks for in a file, given the dialect that the file has chosen.

It mirrors csrc/model/dialects.cpp.
"""

from dataclasses import replace

from .files import ModelFiles
from .layout import Shape, Shapes
from .sizes import MAX_WIDTH

# Tensors that stand for several others, whose rows they hold. The first that a layer has counts.
_MERGED = (
    ("attn_qkv", ("attn_q", "attn_k", "attn_v")),
    ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
    ("ssm_in", ("attn_qkv", "attn_gate")),
    ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
    *(
        (f"ffn_gate_up{kind}", (f"ffn_gate{kind}", f"ffn_up{kind}"))
        for kind in ("", "_exps", "_shexp")
    ),
)


def trunk_tensors(model: ModelFiles, shapes: Shapes) -> dict[str, Shape]:
    table = (shapes.width, shapes.vocab)
    tensors: dict[str, Shape] = {"token_embd.weight": table}
    for layer in range(shapes.layers):
        tensors |= _layer(model, shapes, layer, shapes.is_recurrent(layer))
    tensors["output_norm.weight"] = (shapes.width,)
    return tensors | ({"output.weight": table} if "output.weight" in model.tensors else {})


def has_prediction_block(model: ModelFiles, shapes: Shapes) -> bool:
    """Usable or not."""
    return any(name.startswith(f"blk.{shapes.layers}.") for name in model.tensors)


def is_only_prediction_block(model: ModelFiles, shapes: Shapes) -> bool:
    has_trunk = any(name.startswith("blk.0.") for name in model.tensors)
    return has_prediction_block(model, shapes) and not has_trunk


def prediction_tensors(model: ModelFiles, shapes: Shapes) -> dict[str, Shape]:
    width, table = shapes.width, (shapes.width, shapes.vocab)
    required = {"enorm": (width,), "hnorm": (width,), "eh_proj": (2 * width, width)}
    optional = {"embed_tokens": table, "shared_head_norm": (width,), "shared_head_head": table}
    tensors = _layer(model, shapes, shapes.layers, recurrent=False)
    for role, shape in (required | optional).items():
        name = f"blk.{shapes.layers}.nextn.{role}.weight"
        if role in required or (name in model.tensors and shapes.vocab):
            tensors[name] = shape
    return tensors


def _layer(model: ModelFiles, shapes: Shapes, layer: int, recurrent: bool) -> dict[str, Shape]:
    prefix = f"blk.{layer}."

    def has(role: str) -> bool:
        return f"{prefix}{role}.weight" in model.tensors

    def mlp_width(declared: int, kind: str) -> int:
        merged = has(f"ffn_gate_up{kind}")
        tensor = model.tensors.get(f"{prefix}ffn_gate{'_up' * merged}{kind}.weight")
        rows = min(max((*tensor.shape, 1, 1)[1], 1), MAX_WIDTH) if tensor else 1
        return declared or -(-rows // (1 + merged))

    # Beta and alpha may be laid out as in either architecture.
    architecture = shapes.architecture
    apart = has("ssm_beta_alpha") or has("ssm_beta")
    apart |= architecture != "qwen3next" and not has("ssm_ba")
    own = replace(
        shapes,
        dense_width=mlp_width(shapes.dense_width, ""),
        expert_width=mlp_width(shapes.expert_width, "_exps"),
        shared_width=mlp_width(shapes.shared_width, "_shexp"),
    )
    tensors = own.layer_tensors(recurrent, gates_apart=apart)
    if recurrent and f"{prefix}ssm_dt" in model.tensors:
        tensors["ssm_dt"] = tensors.pop("ssm_dt.bias")
    for merged, roles in _MERGED:
        parts = [f"{role}.weight" for role in roles]
        outranked = merged == "ssm_in" and has("attn_qkv")
        if has(merged) and not outranked and all(part in tensors for part in parts):
            row, _, *stack = tensors[parts[0]]
            tensors[f"{merged}.weight"] = (row, sum(tensors.pop(p)[1] for p in parts), *stack)
    return {prefix + name: shape for name, shape in tensors.items()}
