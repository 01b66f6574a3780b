import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qwen3next_ggml import ops
from qwen3next_ggml._delta import graph

from .problems import HARD, INPUTS, assert_close, expected, incoming, problem


def tolerance(device):
    """A GPU's products keep 11 bits of their operands."""
    return 1e-4 if device == "cpu" else 5e-3


def check(arrays, device, kernels, **options):
    results = ops.gated_delta_rule(**arrays, device=device, kernels=kernels, n_threads=1, **options)
    assert_close(results, expected(arrays, scale=options.get("scale")), tolerance(device))


@pytest.mark.parametrize("tokens", [1, 2, 7, 8, 15, 16, 17, 63, 64, 65, 129])
def test_any_length(tokens, device, kernels):
    check(problem(tokens, batch=2), device, kernels)


@pytest.mark.parametrize("kind", HARD)
def test_hard_inputs(kind, device, kernels):
    check(problem(150, kind, heads=(1, 4), widths=(128, 128)), device, kernels)


@pytest.mark.parametrize(
    ("heads", "widths"), [((1, 1), (1, 1)), ((3, 9), (20, 7)), ((2, 2), (8, 72))]
)
@pytest.mark.parametrize("tokens", [1, 70])
def test_any_shape_and_scale(tokens, heads, widths, device, kernels):
    check(problem(tokens, heads=heads, widths=widths), device, kernels, scale=0.7)


def test_rounding_does_not_build_up_over_a_long_memory():
    arrays = problem(20_000, heads=(1, 1), widths=(16, 16))
    arrays["g"][:], arrays["beta"][:] = -1e-6, 1e-4
    check(arrays, "cpu", "auto")


def test_the_state_starts_at_zero_and_carries_on(device, kernels):
    arrays = problem(40)
    arrays["initial_state"][:] = 0
    options = {"device": device, "kernels": kernels}
    first, state = ops.gated_delta_rule(*(arrays[x][:, :25] for x in INPUTS), **options)
    kept = state.copy()
    second, last = ops.gated_delta_rule(*(arrays[x][:, 25:] for x in INPUTS), state, **options)
    assert_close([np.concatenate([first, second], 1), last], expected(arrays), tolerance(device))
    assert np.array_equal(state, kept)


def test_packed_sequences_with_the_norm(device, kernels, monkeypatch):
    monkeypatch.setattr(graph, "FORWARD_TOKENS", 64)
    offsets = [0, 1, 1, 80, 100]
    arrays = problem(100, sequences=4)
    arrays["k"] *= 3
    options = {"cu_seqlens": np.array(offsets, np.int32), "use_qk_l2norm_in_kernel": True}
    out, states = ops.gated_delta_rule(**arrays, **options, device=device, kernels=kernels)
    assert np.array_equal(states[1], arrays["initial_state"][1])
    for i in (0, 2, 3):
        tokens = slice(offsets[i], offsets[i + 1])
        part = {name: arrays[name][:, tokens] for name in INPUTS}
        reference = expected(part | {"initial_state": arrays["initial_state"][[i]]}, normalize=True)
        assert_close([out[:, tokens], states[[i]]], reference, tolerance(device))


@pytest.mark.parametrize(("batch", "tokens"), [(2, 0), (0, 3)])
def test_no_tokens(batch, tokens):
    arrays = problem(tokens, batch=batch)
    out, state = ops.gated_delta_rule(**arrays)
    assert out.shape == arrays["v"].shape
    assert np.array_equal(state, arrays["initial_state"])
    gradients = incoming(arrays)
    assert np.array_equal(
        ops.gated_delta_rule_backward(**arrays, **gradients)[5], gradients["d_state"]
    )


def test_threads_change_no_bit():
    arrays = problem(50, heads=(1, 4))
    alone, shared = (ops.gated_delta_rule(**arrays, n_threads=n) for n in (1, 4))
    assert_close(shared, alone, 0)


def test_calls_from_several_threads(kernels):
    problems = [problem(tokens) for tokens in range(60, 68)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda arrays: check(arrays, "cpu", kernels), problems))


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def reversed_in_memory(x):
    return x[:, ::-1].copy()[:, ::-1]


def heads_first(x):
    return x.swapaxes(1, 2).copy().swapaxes(1, 2)


@pytest.mark.parametrize(
    "lay_out", [np.asfortranarray, misaligned, reversed_in_memory, heads_first]
)
def test_any_memory_layout(lay_out, kernels):
    check({name: lay_out(x) for name, x in problem(20, batch=2).items()}, "cpu", kernels)


def test_strided_inputs_are_not_copied():
    arrays = {name: heads_first(x) for name, x in problem(2000).items()}
    ops.gated_delta_rule(**arrays)
    tracemalloc.start()
    out, _ = ops.gated_delta_rule(**arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes + arrays["q"].nbytes / 2


class Foreign:
    """An array of an unknown library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_dlpack_array():
    arrays = problem(20)
    results = ops.gated_delta_rule(**{name: Foreign(x) for name, x in arrays.items()})
    assert_close(results, expected(arrays), 1e-4)


@pytest.mark.parametrize("name", [*INPUTS, "initial_state", "d_out", "d_state"])
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x[0], lambda x: x[:, :, :0], lambda x: x.astype(float), np.ndarray.tolist],
    ids=["rank", "size", "type", "list"],
)
def test_a_wrong_array_is_named(name, spoil):
    arrays = problem(5)
    arrays |= incoming(arrays)
    with pytest.raises(ValueError, match=f"^{name} must"):
        ops.gated_delta_rule_backward(**arrays | {name: spoil(arrays[name])})


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *(("cu_seqlens", x) for x in ([0], [1, 5], [0, 4], [0, 6, 5], [0.0, 5.0], [[0, 5]], 5)),
        ("scale", float("nan")),
        ("kernels", "fastest"),
        ("device", "abacus"),
        ("device", "cpu,cpu"),
        ("n_threads", 0),
        ("n_threads", 10**6),
        ("v", np.zeros((1, 5, 3, 32), np.float32)),
        ("g", None),
    ],
)
def test_a_wrong_argument_is_named(argument, value):
    with pytest.raises(ValueError, match=rf"\b{argument}\b"):
        ops.gated_delta_rule(**problem(5) | {argument: value})


def test_packing_needs_a_batch_of_one():
    with pytest.raises(ValueError, match=r"cu_seqlens.*batch of 1"):
        ops.gated_delta_rule(**problem(5, batch=2), cu_seqlens=[0, 2, 5])
