import numpy as np
import pytest

from qwen3next_ggml import ops
from qwen3next_ggml._delta import graph

from .problems import HARD, INPUTS, assert_close, expected_gradients, incoming, problem

pytest.importorskip("torch", reason="the reference gradients are PyTorch's")


@pytest.fixture(params=["auto", "portable"])
def where(request, device):
    return {"device": device, "kernels": request.param, "n_threads": 1}


def tolerance(where):
    return 1e-4 if where["device"] == "cpu" else 1e-3


def check(arrays, where, scale=None, normalize=False):
    given = incoming(arrays)
    gradients = ops.gated_delta_rule_backward(
        **arrays, **given, scale=scale, use_qk_l2norm_in_kernel=normalize, **where
    )
    references = expected_gradients(arrays, **given, scale=scale, normalize=normalize)
    assert_close(gradients, references, tolerance(where))


@pytest.mark.parametrize("tokens", [1, 15, 16, 17, 63, 64, 65, 129])
def test_any_length(tokens, where):
    check(problem(tokens, batch=2), where)


@pytest.mark.parametrize("kind", HARD)
def test_hard_inputs(kind, where):
    check(problem(150, kind), where)


@pytest.mark.parametrize(
    ("heads", "widths"), [((1, 2), (128, 128)), ((3, 9), (20, 7)), ((2, 2), (8, 72))]
)
def test_any_shape_with_the_norm_and_a_scale(heads, widths, where):
    arrays = problem(70, heads=heads, widths=widths)
    arrays["q"] *= 0.2
    arrays["k"] *= 5
    check(arrays, where, scale=0.7, normalize=True)


def test_states_default_to_zero(where):
    arrays = problem(20)
    given = incoming(arrays)
    arrays["initial_state"][:] = given["d_state"][:] = 0
    gradients = ops.gated_delta_rule_backward(*(arrays[x] for x in INPUTS), given["d_out"], **where)
    assert_close(gradients, expected_gradients(arrays, **given), tolerance(where))


def test_packed_sequences(where, monkeypatch):
    monkeypatch.setattr(graph, "BACKWARD_TOKENS", 64)
    offsets = [0, 3, 3, 140, 160]
    arrays = problem(160, sequences=4)
    given = incoming(arrays)
    *gradients, d_states = ops.gated_delta_rule_backward(
        **arrays, **given, cu_seqlens=offsets, **where
    )
    assert np.array_equal(d_states[1], given["d_state"][1])
    for i in (0, 2, 3):
        tokens = slice(offsets[i], offsets[i + 1])
        part = {name: arrays[name][:, tokens] for name in INPUTS}
        part["initial_state"] = arrays["initial_state"][[i]]
        references = expected_gradients(part, given["d_out"][:, tokens], given["d_state"][[i]])
        results = [*(gradient[:, tokens] for gradient in gradients), d_states[[i]]]
        assert_close(results, references, tolerance(where))


def test_threads_change_no_bit():
    arrays = problem(70, heads=(3, 6))
    arrays |= incoming(arrays)
    alone, shared = (ops.gated_delta_rule_backward(**arrays, n_threads=n) for n in (1, 4))
    assert_close(shared, alone, 0)
