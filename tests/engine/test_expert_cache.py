"""Experts in RAM, of which a GPU holds those that are used most."""

import numpy as np
import pytest

from qwen3next_ggml._engine.drafts import Costs
from qwen3next_ggml.selftest import reference
from qwen3next_ggml.selftest.device import Q4_K_M
from qwen3next_ggml.selftest.recording import Step, record
from qwen3next_ggml.selftest.weights import load_weights

from ..engines import Stepper, follow_ties, logits_of, open_model, row_bound
from ..models import make_model, random_tokens

LAYERS, EXPERTS, USED = 4, 32, 4
EXPERT_BYTES = 3 * 256 * 256 * 4
A_THIRD = LAYERS * EXPERTS * EXPERT_BYTES // 3
SIZES = {"layers": LAYERS, "experts": EXPERTS, "experts_used": USED}


@pytest.fixture(scope="module")
def path(gpu, tmp_path_factory):
    """In float32, as the CPU's rounding of activations would hide a GPU's errors."""
    return make_model(tmp_path_factory.mktemp("model") / "m.gguf", prediction_block=True, **SIZES)


def open_cached(path, cuda, n_bytes=A_THIRD, **options):
    options = {"device": cuda, "draft": "none"} | options
    return open_model(path, n_cpu_moe=LAYERS, moe_cache_bytes=n_bytes, **options)


@pytest.mark.parametrize("n_bytes", [1, EXPERT_BYTES, A_THIRD, 1 << 40])
@pytest.mark.parametrize("stages", [1, 2])
def test_every_row_is_right_while_experts_are_replaced(path, cuda, monkeypatch, n_bytes, stages):
    monkeypatch.setenv("QWEN3NEXT_UPLOAD_TOKENS", "80")
    steps = [*[Step()] * 12, Step(3), Step(9), Step(90), *[Step()] * 6, Step(70), Step()]
    split = {"device": [cuda] * stages, "tensor_split": [1] * stages}
    with open_cached(path, cuda, n_bytes, **split) as model:
        assert model.info.moe_cache_bytes <= min(n_bytes, LAYERS * EXPERTS * EXPERT_BYTES)
        recording = record(model, steps)
    follow_ties(recording, monkeypatch)
    expected = reference.Model(load_weights(path)).eval(recording.tokens)
    # The untraced run met the cache in other states, and may have broken ties the other way.
    assert np.abs(recording.traced["logits"] - expected).mean(axis=1).max() < row_bound(cuda)


def test_the_hit_rate_rises_on_a_text_that_repeats(path, cuda):
    with open_cached(path, cuda) as model:
        options = {"max_tokens": 40, "temperature": 0, "logit_bias": {7: 100}}
        rates = [model.generate([7, 7], **options).timings.expert_hit_rate for _ in range(3)]
    assert rates[0] < rates[2] and rates[2] > 0.85, rates


def test_an_explicit_placement_has_none_unless_asked(path, cuda):
    with open_model(path, cuda, n_cpu_moe=2) as model:
        assert model.info.moe_cache_bytes == 0
        assert model.generate([7], max_tokens=2).timings.expert_hit_rate is None


def test_the_same_requests_give_the_same_bits(cuda, tmp_path):
    path = make_model(tmp_path / "m.gguf", types=Q4_K_M, **SIZES)

    def run(n_bytes):
        with open_cached(path, cuda, n_bytes) as model:
            return logits_of(model, [token % 5 for token in random_tokens(120)], 1)

    first = run(4 << 20)
    np.testing.assert_array_equal(run(4 << 20), first)
    assert not np.array_equal(run(2 << 20), first), "where an expert runs shows in the bits"


def test_batches_and_drafts_use_it(path, cuda):
    prompts = [random_tokens(5 + i, i) for i in range(4)]
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    with open_model(path, cuda, draft="none") as model:
        expected = [reply.tokens for reply in model.generate_batch(prompts, **options)]
    with open_cached(path, cuda, draft="mtp") as model:
        model._drafts.costs = Costs(0, 0.02, 0)  # as if they paid
        assert [reply.tokens for reply in model.generate_batch(prompts, **options)] == expected
        reply = model.generate(prompts[0], **options)
    assert reply.tokens == expected[0]
    assert reply.timings.drafted_tokens > 0 and 0 < reply.timings.expert_hit_rate < 1


def test_its_memory_stays_as_it_is(path, cuda):
    with open_cached(path, cuda) as model:
        stepper = Stepper(model)
        sizes = [stepper.step(1)["bytes"][cuda] for _ in range(100)]
        assert model.info.moe_cache_bytes < min(sizes) == max(sizes)
