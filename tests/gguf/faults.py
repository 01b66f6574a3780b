"""For each rule, a way to spoil a good model."""

from dataclasses import replace

import numpy as np
from gguf import GGUFValueType as Kind

from qwen3next_ggml._peer.quantize import dequantize, quantize
from qwen3next_ggml.gguf.layout import split_name
from qwen3next_ggml.gguf.tensor_types import BF16, F16, F32
from qwen3next_ggml.selftest.files import Stored
from qwen3next_ggml.selftest.random_model import SMALL

from ..models import Draft

SHAPES = replace(
    SMALL,
    layers=4,
    width=64,
    head_width=64,
    rope_width=32,
    state_width=32,
    value_heads=6,
    expert_width=32,
    shared_width=32,
    dense_width=64,
)


def good_model(architecture="qwen3next", **sizes):
    """Its F32 tensors hold only values that both 16-bit types can hold."""
    draft = Draft.random(SHAPES, types="Q8_0", architecture=architecture, **sizes)
    for name, tensor in draft.tensors.items():
        if tensor.type == F32:
            values = tensor.rows.view(np.float32)
            for type_ in (F16, BF16):
                values = dequantize(quantize(values, type_), type_)
            draft.tensors[name] = Stored(F32, quantize(values, F32))
    return draft


def narrow(type_, *roles, as_row=False):
    def spoil(draft):
        for name, tensor in draft.tensors.items():
            if split_name(name)[1] in roles:
                rows = quantize(tensor.rows.view(np.float32), type_)
                draft.tensors[name] = Stored(type_, rows[None] if as_row else rows)

    return spoil


def ssm_in(draft):
    draft.with_ssm_in()


def dt_name(draft):
    draft.tensors = {name.replace("dt.bias", "dt"): t for name, t in draft.tensors.items()}


def rope_sections(draft):
    key = f"{draft.shapes.architecture}.rope.dimension_sections"
    draft.set(key, draft.metadata[key].decode()[:3], Kind.INT32)


def kv_heads(draft):
    s = draft.shapes
    counts = [0 if s.is_recurrent(layer) else s.kv_heads for layer in range(s.layers)]
    draft.set(".attention.head_count_kv", counts)


def kv_heads_as_layer_kinds(draft):
    kv_heads(draft)
    draft.set(".full_attention_interval", None)


def extras(draft):
    filler = Stored(F32, np.ones((2, 32), np.uint8))
    draft.tensors |= dict.fromkeys(
        ["v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight"], filler
    )


def absent_prediction(draft):
    s = draft.shapes
    kinds = [s.is_recurrent(layer) for layer in range(s.layers)]
    draft.set(".block_count", s.layers + 1).set(".nextn_predict_layers", 1)
    draft.set(".attention.recurrent_layers", [*kinds, False])
    draft.set(".feed_forward_length", [s.dense_width] * (s.layers + 1))


def uncounted_prediction(draft):
    draft.set(".nextn_predict_layers", 1)


def prediction_router(draft):
    name = f"blk.{draft.shapes.layers}.ffn_gate_inp.weight"
    router = draft.with_prediction_block().tensors[name]
    draft.tensors[name] = Stored(BF16, quantize(router.rows.view(np.float32), BF16))


def setting(key, value):
    return lambda draft: draft.set(f"tokenizer.ggml.{key}", value)


_NORMS = ("attn_norm", "ssm_norm", "attn_q_norm", "output_norm", "ssm_a", "ssm_dt")
_OLLAMA = {
    "16-bit-vector": narrow(F16, "ssm_dt"),
    "ollama-kv-heads": kv_heads,
    "ollama-rope-sections": rope_sections,
    "ollama-ssm-dt": dt_name,
    "ollama-extras": extras,
}

# A case's name, its architecture, and the rules that must find what is done to the model.
CASES = {
    "shared gate": ("qwen3next", {"16-bit-vector": narrow(BF16, "ffn_gate_inp_shexp")}),
    "trailing 1": ("qwen35moe", {"16-bit-vector": narrow(F16, "ffn_gate_inp_shexp", as_row=True)}),
    "norms": ("qwen35", {"16-bit-vector": narrow(BF16, *_NORMS)}),
    "conv": ("qwen3next", {"16-bit-conv": narrow(F16, "ssm_conv1d")}),
    "router": ("qwen35moe", {"16-bit-router": narrow(BF16, "ffn_gate_inp")}),
    "prediction router": ("qwen35moe", {"16-bit-router": prediction_router}),
    "ssm_in": ("qwen3next", {"old-ssm-in": ssm_in}),
    "ollama": ("qwen35moe", _OLLAMA),
    "ollama dense": ("qwen35", _OLLAMA),
    "ollama next": ("qwen3next", {"ollama-ssm-dt": dt_name, "old-ssm-in": ssm_in}),
    "ollama layer kinds": ("qwen35moe", {"ollama-kv-heads": kv_heads_as_layer_kinds}),
    "no pre": ("qwen3next", {"missing-pre-tokenizer": setting("pre", None)}),
    "default pre": ("qwen35", {"missing-pre-tokenizer": setting("pre", "default")}),
    "end out of range": ("qwen35", {"bad-token-id": setting("eos_token_id", 10**6)}),
    "absent prediction": ("qwen35moe", {"absent-prediction-block": absent_prediction}),
    "uncounted prediction": ("qwen3next", {"absent-prediction-block": uncounted_prediction}),
}


def faulty_model(case):
    architecture, spoilers = CASES[case]
    draft = good_model(architecture)
    for spoil in spoilers.values():
        spoil(draft)
    return draft


def rules(findings):
    return sorted(finding.rule for finding in findings)
