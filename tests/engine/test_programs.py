"""Decoding on Hopper, where many of a lone token's ops become one kernel."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.device import LOW_BIT, Q4_K_M
from qwen3next_ggml.selftest.random_model import random_tensors
from qwen3next_ggml.selftest.weights import load_weights

from ..engines import Stepper, logits_of, open_model
from ..models import Draft, random_tokens

LAYERS, IN_RAM = 8, 2
TOKENS = random_tokens(24)
FILES = {
    "Q4_K_M": {"types": Q4_K_M},
    "low-bit": {"types": LOW_BIT},
    "Qwen3.5": {"types": Q4_K_M, "architecture": "qwen35moe", "value_heads": 6},
}


@pytest.fixture
def hopper(gpu):
    (found,) = (device for device in qn.devices() if device.name == gpu)
    if not found.tuned or not re.search(r"\bG?H\d+\b", found.description):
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


def test_a_token_takes_few_launches_and_each_op_is_timed(path, hopper):
    with open_model(path, hopper) as model:
        stepper = Stepper(model)
        stepper.context.inspect("profile")
        ops = stepper.step(1)["ops"]
    assert sum(op["launches"] for op in ops) <= 2 * LAYERS
    calls = {op["name"]: op["calls"] for op in ops}
    assert (calls["experts_up"], calls["delta_net"]) == (LAYERS, LAYERS * 3 // 4)
    assert all(0 < op["seconds"] < 0.1 for op in ops)


@pytest.mark.parametrize("placement", ["whole", "experts in RAM", "two stages"])
def test_decoding_matches_the_reference(path, hopper, placement):
    options = {
        "whole": {},
        "experts in RAM": {"n_cpu_moe": IN_RAM},
        "two stages": {"device": [hopper, hopper], "tensor_split": [1, 1]},
    }
    expected = reference.Model(load_weights(path)).eval(TOKENS)
    with open_model(path, **{"device": hopper} | options[placement]) as model:
        errors = np.abs(logits_of(model, TOKENS, 1) - expected).mean(axis=1)
    assert np.median(errors) < 0.02


def test_sessions_decode_side_by_side(path, hopper):
    """A program's blocks wait for each other, so two programs must not share the GPU."""
    with open_model(path, hopper) as model, ThreadPoolExecutor(4) as pool:

        def run(seed):
            return logits_of(model, random_tokens(300, seed), 1)

        together = list(pool.map(run, range(4)))
        np.testing.assert_array_equal(together, [run(seed) for seed in range(4)])
