"""The reference against transformers, on a random model that transformers makes."""

from dataclasses import replace

import numpy as np
import pytest

from qwen3next_ggml._peer.quantize import quantize
from qwen3next_ggml.gguf.layout import ARCHITECTURES
from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.files import Stored, write_file
from qwen3next_ggml.selftest.random_model import SMALL, TYPE_IDS
from qwen3next_ggml.selftest.weights import load_weights

from ..models import random_tokens

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"width": 64, "head_width": 32, "rope_width": 8, "state_width": 16, "value_heads": 6}
SIZES |= {"expert_width": 24, "shared_width": 40, "dense_width": 48}
CLASSES = {
    "qwen3next": ("Qwen3NextConfig", "Qwen3NextForCausalLM"),
    "qwen35moe": ("Qwen3_5MoeTextConfig", "Qwen3_5MoeForCausalLM"),
    "qwen35": ("Qwen3_5TextConfig", "Qwen3_5ForCausalLM"),
}


def random_model(s):
    sizes = {
        "vocab_size": s.vocab,
        "hidden_size": s.width,
        "num_hidden_layers": s.layers,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.kv_heads,
        "head_dim": s.head_width,
        "linear_num_key_heads": s.key_heads,
        "linear_num_value_heads": s.value_heads,
        "linear_key_head_dim": s.state_width,
        "linear_value_head_dim": s.state_width,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 1, 1]},
    }
    if s.has_experts:
        sizes |= {"num_experts": s.experts, "num_experts_per_tok": s.experts_used}
        sizes["moe_intermediate_size"] = s.expert_width
        sizes["shared_expert_intermediate_size"] = s.shared_width
    else:
        sizes["intermediate_size"] = s.dense_width
    config, model = (getattr(transformers, name) for name in CLASSES[s.architecture])
    torch.manual_seed(0)
    model = model(config(**sizes)).eval()
    # As initialised, the norms are neutral and the layers add too little for a mistake to show.
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5)
    return model


def delta_net(s, w):
    """llama.cpp's converter splits Qwen3-Next's projection, and tiles Qwen3.5's value heads."""
    group, keys = s.value_heads // s.key_heads, s.key_heads * s.state_width
    heads = np.arange(s.value_heads)
    if s.architecture == "qwen3next":
        by_head = w["in_proj_qkvz.weight"].reshape(s.key_heads, -1, s.width)
        parts = np.split(by_head, s.state_width * np.cumsum([1, 1, group]), axis=1)
        *qkv, z = (part.reshape(-1, s.width) for part in parts)
        qkv, gates = np.vstack(qkv), {"ssm_ba.weight": w["in_proj_ba.weight"]}
    else:
        heads = heads.reshape(s.key_heads, group).T.ravel()
        qkv, z = w["in_proj_qkv.weight"], w["in_proj_z.weight"]
        gates = {f"ssm_{n}.weight": w[f"in_proj_{n[0]}.weight"][heads] for n in ("beta", "alpha")}
    values = np.arange(s.value_width).reshape(s.value_heads, -1)[heads].ravel()
    channels = np.r_[: 2 * keys, 2 * keys + values]
    return gates | {
        "attn_qkv.weight": qkv[channels],
        "attn_gate.weight": z[values],
        "ssm_conv1d.weight": w["conv1d.weight"][channels, 0],
        "ssm_a": -np.exp(w["A_log"][heads]),
        "ssm_dt.bias": w["dt_bias"][heads],
        "ssm_norm.weight": w["norm.weight"],
        "ssm_out.weight": w["out_proj.weight"][:, values],
    }


def attention(w):
    tensors = {f"attn_{n}.weight": w[f"{n[0]}_proj.weight"] for n in ("q", "k", "v", "output")}
    return tensors | {f"attn_{n}_norm.weight": w[f"{n}_norm.weight"] + 1 for n in "qk"}


def feed_forward(s, w):
    parts = ("gate", "up", "down")
    if not s.has_experts:
        return {f"ffn_{n}.weight": w[f"{n}_proj.weight"] for n in parts}
    routed = (*np.split(w["experts.gate_up_proj"], 2, axis=1), w["experts.down_proj"])
    return {
        "ffn_gate_inp.weight": w["gate.weight"],
        "ffn_gate_inp_shexp.weight": w["shared_expert_gate.weight"][0],
        **{f"ffn_{n}_exps.weight": matrix for n, matrix in zip(parts, routed, strict=True)},
        **{f"ffn_{n}_shexp.weight": w[f"shared_expert.{n}_proj.weight"] for n in parts},
    }


def convert(s, model, path):
    def weights(module):
        return {name: value.numpy() for name, value in module.state_dict().items()}

    whole = weights(model)
    tensors = {
        "token_embd.weight": whole["model.embed_tokens.weight"],
        "output_norm.weight": whole["model.norm.weight"] + 1,
        "output.weight": whole["lm_head.weight"],
    }
    for index, layer in enumerate(model.model.layers):
        if s.is_recurrent(index):
            block = delta_net(s, weights(layer.linear_attn))
        else:
            block = attention(weights(layer.self_attn))
        block |= feed_forward(s, weights(layer.mlp))
        block["attn_norm.weight"] = weights(layer)["input_layernorm.weight"] + 1
        block["post_attention_norm.weight"] = weights(layer)["post_attention_layernorm.weight"] + 1
        tensors |= {f"blk.{index}.{name}": value for name, value in block.items()}
    f32 = TYPE_IDS["F32"]
    stored = {name: Stored(f32, quantize(value, f32)) for name, value in tensors.items()}
    return write_file(path, s.metadata(), stored)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_matches_transformers(tmp_path, architecture):
    shapes = replace(SMALL, architecture=architecture, **SIZES)
    model, tokens = random_model(shapes), random_tokens(70)  # past one of its chunks
    with torch.no_grad():
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    actual = reference.Model(load_weights(convert(shapes, model, tmp_path / "m.gguf"))).eval(tokens)
    assert expected.std() > 0.5
    np.testing.assert_allclose(actual, expected, atol=1e-4)  # transformers computes in float32
