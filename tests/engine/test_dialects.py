"""The same weights give the same logits, however a file lays them out."""

import logging

import numpy as np
import pytest
from gguf.constants import GGUFValueType as Kind

from qwen3next_ggml import gguf
from qwen3next_ggml._peer.quantize import dequantize, quantize
from qwen3next_ggml.gguf.shards import shard_paths
from qwen3next_ggml.selftest.files import Stored
from qwen3next_ggml.selftest.random_model import TYPE_IDS

from ..engines import logits_of, open_model, peer_logits
from ..models import Draft, random_tokens

TOKENS = random_tokens(24)
DIALECTS = [
    ("qwen3next", Draft.with_ssm_in),
    ("qwen3next", Draft.with_merged_attention),
    ("qwen3next", Draft.with_merged_experts),
    ("qwen3next", Draft.with_listed_layers),
    ("qwen3next", Draft.with_prediction_block),
    ("qwen35moe", Draft.with_merged_experts),
    ("qwen35moe", Draft.with_prediction_block),
    ("qwen35", Draft.with_merged_qkv_gate),
    ("qwen35", Draft.with_merged_beta_alpha),
    ("qwen35", Draft.with_merged_attention),
]
# llama.cpp reads these in qwen35 alone.
OUR_DIALECTS = [
    ("qwen35moe", Draft.with_merged_qkv_gate),
    ("qwen35moe", Draft.with_merged_beta_alpha),
]


def name(value):
    return getattr(value, "__name__", None)


def random(architecture="qwen3next", types="Q4_K", **sizes):
    return Draft.random(architecture=architecture, types=types, value_heads=6, **sizes)


def run(path, device="cpu"):
    """Two prompts and a single token."""
    with open_model(path, device) as model:
        return logits_of(model, TOKENS, size=len(TOKENS) - 1)


@pytest.mark.parametrize(("architecture", "dialect"), DIALECTS + OUR_DIALECTS, ids=name)
def test_dialects_give_the_same_bits(tmp_path, device, architecture, dialect):
    draft = random(architecture)
    expected = run(draft.write(tmp_path / "plain.gguf"), device)
    actual = run(dialect(draft).write(tmp_path / "dialect.gguf"), device)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("architecture", "dialect"), DIALECTS, ids=name)
def test_llama_cpp_reads_these_dialects_alike(tmp_path, architecture, dialect):
    """Without this, the tests and the loader could share a wrong idea of a dialect."""
    draft = random(architecture, "F32")
    expected = peer_logits(draft.write(tmp_path / "plain.gguf"), TOKENS)
    actual = peer_logits(dialect(draft).write(tmp_path / "dialect.gguf"), TOKENS)
    np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_ollamas_key_for_the_order_of_value_heads_is_followed(tmp_path, device, caplog):
    draft = random()
    expected = run(draft.write(tmp_path / "plain.gguf"), device)
    relabelled = random("qwen35moe")
    relabelled.tensors = dict(draft.tensors)
    for key in [key for key in draft.tensors if "ssm_ba" in key]:
        both = relabelled.tensors.pop(key)
        rows = both.rows.reshape(draft.shapes.key_heads, 2, -1, both.rows.shape[-1])
        for index, role in enumerate(["ssm_beta", "ssm_alpha"]):
            part = Stored(both.type, np.concatenate(rows[:, index]))
            relabelled.tensors[key.replace("ssm_ba", role)] = part

    usual = relabelled.set(".ssm.v_head_reordered", True).write(tmp_path / "usual.gguf")
    assert not np.allclose(run(usual, device), expected, atol=0.01)
    assert gguf.check(usual) == [] and not caplog.messages
    grouped = relabelled.set(".ssm.v_head_reordered", False).write(tmp_path / "grouped.gguf")
    np.testing.assert_array_equal(run(grouped, device), expected)
    assert gguf.check(grouped) == [] and "llama.cpp ignores it" in caplog.text


def test_tied_embeddings(tmp_path, device):
    draft = random()
    draft.tensors["output.weight"] = draft.tensors["token_embd.weight"]
    expected = run(draft.write(tmp_path / "plain.gguf"), device)
    tied = draft.with_tied_embeddings().write(tmp_path / "tied.gguf")
    np.testing.assert_array_equal(run(tied, device), expected)


def test_any_shard_opens_the_set(tmp_path, device):
    draft = random()
    expected = run(draft.write(tmp_path / "plain.gguf"), device)
    draft.write(tmp_path / "split.gguf", shards=3)
    for path in shard_paths(tmp_path / "split.gguf", 3):
        np.testing.assert_array_equal(run(path, device), expected)


def test_every_fourth_layer_is_attention_by_default(tmp_path):
    draft = random(layers=5, attention_interval=4)
    expected = run(draft.write(tmp_path / "plain.gguf"))
    bare = draft.set(".full_attention_interval", None).write(tmp_path / "bare.gguf")
    np.testing.assert_array_equal(run(bare), expected)


def test_listed_layers_override_the_interval(tmp_path):
    path = random(types="F32", layers=3, recurrent_layers=(False, True, False)).write(
        tmp_path / "m"
    )
    np.testing.assert_allclose(run(path), peer_logits(path, TOKENS), atol=1e-2)


def test_a_file_without_a_tokenizer_evaluates_token_ids(tmp_path):
    expected = run(random().write(tmp_path / "plain.gguf"))
    np.testing.assert_array_equal(run(random(tokenizer=False).write(tmp_path / "m")), expected)


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_rope_scaling_matches_llama_cpp(tmp_path, kind):
    draft, tokens = random(types="F32"), random_tokens(100)
    unscaled = peer_logits(draft.write(tmp_path / "plain.gguf"), tokens)
    draft.set(".rope.scaling.type", kind).set(".rope.scaling.factor", 4.0)
    path = draft.set(".rope.scaling.original_context_length", 64, Kind.UINT32).write(tmp_path / "m")
    expected = peer_logits(path, tokens)
    with open_model(path) as model:
        error = np.median(np.abs(logits_of(model, tokens) - expected))
    assert error < np.median(np.abs(unscaled - expected)) / 10


@pytest.mark.parametrize("type_name", ["F16", "BF16"])
def test_small_16_bit_tensors_are_widened_with_one_warning(tmp_path, caplog, type_name):
    roles = ["ffn_gate_inp_shexp", "ffn_gate_inp", "ssm_conv1d", "attn_norm", "ssm_a", "ssm_dt"]
    draft = random(types={"*": "Q8_0", **dict.fromkeys(roles, type_name)})
    with caplog.at_level(logging.WARNING):
        actual = run(draft.write(tmp_path / "narrow.gguf"))
    (warning,) = caplog.messages
    assert "gguf repair" in warning

    for key, tensor in draft.tensors.items():
        if tensor.type == TYPE_IDS[type_name]:
            values = dequantize(tensor.rows, tensor.type)
            draft.tensors[key] = Stored(TYPE_IDS["F32"], quantize(values, TYPE_IDS["F32"]))
    np.testing.assert_array_equal(actual, run(draft.write(tmp_path / "wide.gguf")))
