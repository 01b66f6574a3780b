"""Weights and tokens that random models do not have, and that careless kernels get wrong."""

import numpy as np
import pytest

from qwen3next_ggml.gguf.layout import Shapes
from qwen3next_ggml.selftest.device import Q4_K_M, STEPS
from qwen3next_ggml.selftest.op_checks import check_ops
from qwen3next_ggml.selftest.random_model import SMALL
from qwen3next_ggml.selftest.recording import Step, record
from qwen3next_ggml.selftest.weights import load_weights

from ..engines import logits_of, open_model
from ..models import Draft


class NarrowValues(Shapes):
    """Value heads half as wide as key heads."""

    @property
    def value_width(self):
        return super().value_width // 2

    def _delta_net(self, gates_apart):
        return super()._delta_net(gates_apart) | {"ssm_norm.weight": (self.state_width // 2,)}


def scaled(name, factor):
    return lambda: Draft.random(types=Q4_K_M).scale(name, factor)


def one_embedding():
    draft = Draft.random(types=Q4_K_M)
    rows = draft.tensors["token_embd.weight"].rows
    rows[:] = rows[0]
    return draft


MODELS = {
    "identical keys": one_embedding,
    "no decay": scaled("blk.0.ssm_a", 0),
    "decay by thousands a token": scaled("blk.0.ssm_a", 1000),
    "saturated gates": scaled("blk.0.ssm_ba.weight", 100),
    "keys smaller than the norm's eps": scaled("blk.0.ssm_conv1d.weight", 1e-4),
    "SiLU far from zero": scaled("blk.0.ssm_conv1d.weight", 100),
    "sharp attention": scaled("blk.1.attn_q_norm.weight", 30),
    "sharp routing": scaled("blk.0.ffn_gate_inp.weight", 100),
    "flat routing": scaled("blk.0.ffn_gate_inp.weight", 1e-2),
    "narrow value heads": lambda: Draft.random(NarrowValues(**vars(SMALL)), types=Q4_K_M),
}


@pytest.mark.parametrize("name", MODELS)
def test_ops_match_the_reference(tmp_path, device, kernels, name):
    path = MODELS[name]().write(tmp_path / "m.gguf")
    with open_model(path, device, kernels) as model:
        recording = record(model, [Step(130), *STEPS])
    assert [str(f) for f in check_ops(load_weights(path), recording) if f.failed] == []


@pytest.mark.parametrize("size", [1, 70])
def test_zeros_stay_zeros(tmp_path, device, kernels, size):
    """Norms and quantisers divide by the size of their input."""
    path = Draft.random(types=Q4_K_M).scale("token_embd.weight", 0).write(tmp_path / "m.gguf")
    with open_model(path, device, kernels) as model:
        assert not logits_of(model, [1] * 70, size).any()


@pytest.mark.parametrize("name", ["blk.0.attn_norm.weight", "blk.0.ffn_gate_inp.weight"])
def test_nan_weights_choose_valid_experts(tmp_path, device, name):
    path = Draft.random(types=Q4_K_M).scale(name, np.nan).write(tmp_path / "m.gguf")
    with open_model(path, device) as model:
        assert logits_of(model, [1] * 21, size=20).shape == (21, SMALL.vocab)
