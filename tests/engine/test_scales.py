"""Matrices that come with a `.scale`, as NVFP4 files have them."""

import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml import gguf
from qwen3next_ggml._peer.quantize import dequantize, quantize
from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.agreement import peer_options
from qwen3next_ggml.selftest.files import Stored
from qwen3next_ggml.selftest.random_model import TYPE_IDS
from qwen3next_ggml.selftest.weights import load_weights

from ..engines import accuracy_bound, logits_of, open_model, open_native, peer_logits
from ..models import Draft, random_tokens

F32 = TYPE_IDS["F32"]
UNSCALED = ("token_embd", "ssm_conv1d", "ffn_gate_inp")  # llama.cpp reads no scales for them


def floats(values):
    return Stored(F32, np.float32(values).view(np.uint8))


def scaled(architecture, type_name):
    """Its stored values are large. Every expert is used, so no choice can flip."""
    draft = Draft.random(architecture=architecture, experts=3, experts_used=3)
    random = np.random.default_rng(0)
    peaks = (50, 448) if type_name == "F8_E4M3" else (300, 2600)
    for name, tensor in list(draft.tensors.items()):
        values = dequantize(tensor.rows, tensor.type)
        if values.ndim > 1 and not any(role in name for role in UNSCALED):
            scales = np.abs(values).max() / random.uniform(*peaks, (*values.shape[:-2], 1, 1))
            type_ = TYPE_IDS[type_name]
            draft.tensors[name] = Stored(type_, quantize(values / scales, type_))
            draft.tensors[name.replace(".weight", ".scale")] = floats(scales.ravel())
    return draft


@pytest.fixture(
    scope="module",
    params=["qwen35 NVFP4", "qwen35moe NVFP4", "qwen35moe F8_E4M3", "qwen35moe Q8_0"],
)
def case(request, tmp_path_factory):
    target = tmp_path_factory.mktemp("scaled") / f"{request.param}.gguf"
    path = scaled(*request.param.split()).write(target)
    tokens = random_tokens(140)
    expected = reference.next_token_logprobs(
        reference.Model(load_weights(path)).eval(tokens), tokens
    )

    def error(logits):
        return np.abs(reference.next_token_logprobs(logits, tokens) - expected).mean()

    peer_error = error(peer_logits(path, tokens))
    assert peer_error < 0.1, "the reference and llama.cpp read the scales alike"
    assert not any(finding.fatal for finding in gguf.check(path))
    return path, tokens, error, peer_error


@pytest.mark.parametrize("kernels", ["auto", "portable"])
def test_scales_are_applied(case, device, kernels):
    path, tokens, error, peer_error = case
    with open_model(path, device, kernels) as model:
        errors = [error(logits_of(model, tokens, size)) for size in (1, 3, 12, 70, None)]
        if kernels == "portable" and "F8_E4M3" in path.name:  # on a GPU ggml rounds inputs to it
            peer_error = error(peer_logits(path, tokens, peer_options(model)))
    assert max(errors) <= accuracy_bound(peer_error, device), errors


@pytest.mark.parametrize("cache_mib", [0, 1])
def test_scales_follow_experts_in_ram(case, gpu, monkeypatch, cache_mib):
    path, tokens, error, peer_error = case
    monkeypatch.setenv("QWEN3NEXT_UPLOAD_TOKENS", "50")
    with open_model(path, gpu, n_cpu_moe=2, moe_cache_bytes=cache_mib << 20) as model:
        errors = [error(logits_of(model, tokens, size)) for size in (1, None)]
    assert max(errors) <= accuracy_bound(peer_error, gpu), errors


@pytest.mark.parametrize("name", ["token_embd", "blk.0.attn_norm", "blk.1.ffn_gate_inp"])
def test_any_weight_can_have_one(tmp_path, name):
    folded = Draft.random().scale(f"{name}.weight", 4).write(tmp_path / "folded.gguf")
    draft = Draft.random()
    draft.tensors[f"{name}.scale"] = floats([4])
    with open_model(draft.write(tmp_path / "m.gguf")) as model, open_model(folded) as same:
        tokens = random_tokens(9)
        np.testing.assert_array_equal(logits_of(model, tokens), logits_of(same, tokens))


def test_one_experts_scale_changes_the_fingerprint(tmp_path):
    draft, prints = Draft.random(), set()
    for last in (1, 2):
        draft.tensors["blk.1.ffn_up_exps.scale"] = floats([1, 1, 1, 1, 1, last])
        with open_native(draft.write(tmp_path / f"{last}.gguf")) as model:
            prints.add(model.fingerprint())
    assert len(prints) == 2


@pytest.mark.parametrize(
    ("name", "values"),
    [("blk.1.ffn_down_exps.scale", [2]), ("output.scale", [2, 2]), ("output.bias", [2])],
)
def test_what_cannot_be_applied_is_named(tmp_path, name, values):
    draft = Draft.random()
    draft.tensors[name] = floats(values)
    with pytest.raises(qn.ModelFileError, match=name):
        open_native(path := draft.write(tmp_path / "m.gguf"))
    (finding,) = gguf.check(path)
    assert finding.fatal and finding.tensors == (name,)
