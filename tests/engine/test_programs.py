"""Decoding on CUDA, where many of a short step's ops become one kernel."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.device import LOW_BIT, Q4_K_M
from qwen3next_ggml.selftest.random_model import random_tensors
from qwen3next_ggml.selftest.recording import Step, record
from qwen3next_ggml.selftest.weights import load_weights

from ..engines import Stepper, follow_ties, logits_of, open_model, row_bound
from ..models import Draft, make_model, random_tokens

LAYERS, IN_RAM = 8, 2
N_TOKENS = 24
SIZES = {"layers": LAYERS, "attention_interval": 4, "experts_used": 4}
FILES = {
    "Q4_K_M": {"types": Q4_K_M},
    "low-bit": {"types": LOW_BIT},
    "Qwen3.5": {"types": Q4_K_M, "architecture": "qwen35moe", "value_heads": 6},
    "dense": {"types": Q4_K_M, "architecture": "qwen35", "dense_width": 6912},
}


@pytest.fixture(scope="module", params=FILES)
def path(request, gpu, tmp_path_factory):
    draft = Draft.random(experts=12, **SIZES, **FILES[request.param])
    # The CPU rounds the inputs of quantised weights to 8 bits, which would hide the GPU's errors.
    for name, floats in random_tensors(draft.shapes).items():
        if re.match(rf"blk\.[0-{IN_RAM - 1}]\.ffn_\w+_(exps|shexp)", name):
            draft.tensors[name] = floats
    return draft.write(tmp_path_factory.mktemp("model") / "m.gguf")


@pytest.mark.parametrize(
    "lengths, tentative", [((1,), False), ((4,), True), ((1, 1, 1), False), ((1, 2), False)]
)
def test_a_step_takes_few_launches_and_each_op_is_timed(path, cuda, lengths, tentative):
    with open_model(path, cuda) as model:
        stepper = Stepper(model)
        stepper.context.inspect("profile")
        ops = stepper.step(*lengths, tentative=tentative)["ops"]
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
    assert errors.max() < row_bound(cuda), errors.round(4)


@pytest.mark.parametrize("file", FILES)
def test_steps_of_a_few_tokens_match_the_reference(cuda, file, tmp_path):
    """Every expert is used, as halves could tip a close choice."""
    path = make_model(tmp_path / "m.gguf", experts=4, **SIZES, **FILES[file])
    with open_model(path, cuda) as model:
        recording = record(model, [Step(n) for n in (3, 1, 8, 2, 4, 1, 7, 5, 6)])
    expected = reference.Model(load_weights(path)).eval(recording.tokens)
    errors = np.abs(recording.untraced_logits - expected).mean(axis=1)
    assert errors.max() < row_bound(cuda), errors.round(4)


def test_models_decode_side_by_side(path, cuda):
    """A program's blocks wait for each other, so two programs must not share the GPU."""

    def run(seed):
        with open_model(path, cuda) as model:
            return logits_of(model, random_tokens(300, seed), 1)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, range(4)))
    np.testing.assert_array_equal(together, [run(seed) for seed in range(4)])
