"""Decoding on CUDA, where many of a lone token's ops become one kernel."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.device import LOW_BIT, Q4_K_M
from qwen3next_ggml.selftest.random_model import random_tensors
from qwen3next_ggml.selftest.recording import Step, record
from qwen3next_ggml.selftest.weights import load_weights

from ..engines import Stepper, logits_of, open_model
from ..models import Draft, random_tokens

LAYERS, IN_RAM = 8, 2
N_TOKENS = 24
# The mean error of a row of logits, and the most by which two router logits differ in a tie.
ROW_ERROR = TIE = 0.02
FILES = {
    "Q4_K_M": {"types": Q4_K_M},
    "low-bit": {"types": LOW_BIT},
    "Qwen3.5": {"types": Q4_K_M, "architecture": "qwen35moe", "value_heads": 6},
    "dense": {"types": Q4_K_M, "architecture": "qwen35", "dense_width": 6912},
}


@pytest.fixture
def cuda(gpu):
    (found,) = (device for device in qn.devices() if device.name == gpu)
    if not found.tuned or not gpu.startswith("cuda"):
        pytest.skip(f"{found.description} runs no programs")
    return gpu


@pytest.fixture(scope="module", params=FILES)
def path(request, gpu, tmp_path_factory):
    sizes = {"layers": LAYERS, "attention_interval": 4, "experts": 12, "experts_used": 4}
    draft = Draft.random(**sizes, **FILES[request.param])
    # The CPU rounds the inputs of quantised weights to 8 bits, which would hide the GPU's errors.
    for name, floats in random_tensors(draft.shapes).items():
        if re.match(rf"blk\.[0-{IN_RAM - 1}]\.ffn_\w+_(exps|shexp)", name):
            draft.tensors[name] = floats
    return draft.write(tmp_path_factory.mktemp("model") / "m.gguf")


def follow_ties(recording, monkeypatch):
    """Gives the reference the recording's experts, which may differ from its own only in ties.

    The other choice would change that token's logits, and through the state all later ones.
    """
    experts, layers = reference.experts, iter(range(LAYERS))

    def follow(h, logits, shared_logit, w):
        layer = next(layers)
        order = np.argsort(-recording.traced[f"blk.{layer}.router"], axis=1, kind="stable")
        ranked = np.take_along_axis(logits, order, axis=1)
        margins = ranked[:, w.n_used :].max(axis=1) - ranked[:, : w.n_used].min(axis=1)
        for token in np.flatnonzero(margins > 0):
            print(f"layer {layer}, token {token}: a tie within {margins[token]:.1e}")
        assert margins.max() < TIE
        logits = logits.copy()
        np.put_along_axis(logits, order[:, w.n_used :], -np.inf, axis=1)
        return experts(h, logits, shared_logit, w)

    monkeypatch.setattr(reference, "experts", follow)


def test_a_token_takes_few_launches_and_each_op_is_timed(path, cuda):
    with open_model(path, cuda) as model:
        stepper = Stepper(model)
        stepper.context.inspect("profile")
        ops = stepper.step(1)["ops"]
    assert sum(op["launches"] for op in ops) <= 2 * LAYERS
    calls = {op["name"]: op["calls"] for op in ops}
    assert calls["delta_net"] == LAYERS * 3 // 4
    assert calls.get("experts_up", 0) + calls.get("gated_project", 0) == LAYERS
    assert all(0 < op["seconds"] < 0.1 for op in ops)


@pytest.mark.parametrize("placement", ["whole", "experts in RAM", "two stages"])
def test_decoding_matches_the_reference(path, cuda, placement, monkeypatch):
    options = {
        "whole": {},
        "experts in RAM": {"n_cpu_moe": IN_RAM},
        "two stages": {"device": [cuda, cuda], "tensor_split": [1, 1]},
    }
    with open_model(path, **{"device": cuda} | options[placement]) as model:
        recording = record(model, [Step()] * N_TOKENS)
    follow_ties(recording, monkeypatch)
    expected = reference.Model(load_weights(path)).eval(recording.tokens)
    errors = np.abs(recording.untraced_logits - expected).mean(axis=1)
    assert errors.max() < ROW_ERROR, errors.round(4)


def test_sessions_decode_side_by_side(path, cuda):
    """A program's blocks wait for each other, so two programs must not share the GPU."""
    with open_model(path, cuda) as model, ThreadPoolExecutor(4) as pool:

        def run(seed):
            return logits_of(model, random_tokens(300, seed), 1)

        together = list(pool.map(run, range(4)))
        np.testing.assert_array_equal(together, [run(seed) for seed in range(4)])
