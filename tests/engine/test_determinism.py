"""The same tokens give the same bits."""

import numpy as np
import pytest

from qwen3next_ggml.selftest.device import LOW_BIT, Q4_K_M

from ..engines import open_model
from ..models import Draft, Stored, make_model, random_tokens

TOKENS = random_tokens(610)


@pytest.fixture(scope="module", params=["Q4_K_M", "low-bit"])
def path(request, tmp_path_factory):
    types = Q4_K_M if request.param == "Q4_K_M" else LOW_BIT
    path = tmp_path_factory.mktemp("model") / "m.gguf"
    return make_model(path, types=types, experts=24, experts_used=5)


def run(session):
    """A long prompt, a short one, and decoding deep enough for attention to split the cache."""
    pieces = np.split(TOKENS, [600, 607, 608, 609])
    logits = np.vstack([session.eval(piece, logits="all") for piece in pieces])
    assert np.isfinite(logits).all()
    return logits


def run_anew(path, device, kernels="auto", **options):
    with open_model(path, device, kernels, **options) as model, model.session() as session:
        return run(session)


def test_two_runs_give_the_same_bits(path, device, kernels):
    expected = run_anew(path, device, kernels)
    with open_model(path, device, kernels) as model, model.session() as session:
        # Nothing that other tokens leave in the caches or in scratch memory may matter.
        session.eval(random_tokens(700, seed=1))
        session.reset()
        np.testing.assert_array_equal(run(session), expected)


@pytest.mark.parametrize("n_threads", [1, 3, 7])
def test_results_do_not_depend_on_the_thread_count(path, n_threads):
    np.testing.assert_array_equal(run_anew(path, "cpu", n_threads=n_threads), run_anew(path, "cpu"))


@pytest.mark.parametrize("isa", [None, "scalar"])
def test_a_router_of_bf16_values_gives_the_same_bits_from_fewer_bytes(tmp_path, monkeypatch, isa):
    """The wide file has one more bit in each router, in a column that the norm silences."""
    if isa:
        monkeypatch.setenv("QWEN3NEXT_ISA", isa)
    draft, results = Draft.random(types="Q8_0", experts=24, experts_used=5), []
    routers = [name for name in draft.tensors if name.endswith("ffn_gate_inp.weight")]
    for low_bit in (0, 1):
        for name in routers:
            draft.scale(name.replace("ffn_gate_inp", "post_attention_norm"), 0, -1)
            stored = draft.tensors[name]
            words = stored.rows.view(np.uint32) & np.uint32(0xFFFF0000)
            words[-1, -1] |= low_bit
            draft.tensors[name] = Stored(stored.type, words.view(np.uint8))
        with open_model(draft.write(tmp_path / f"{low_bit}.gguf"), "cpu") as model:
            results.append((run(model.session()), model.info.weight_bytes_per_token))
    (narrow, narrow_bytes), (wide, wide_bytes) = results
    np.testing.assert_array_equal(narrow, wide)
    assert wide_bytes - narrow_bytes == len(routers) * words.nbytes // 2
