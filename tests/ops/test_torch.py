import contextlib

import numpy as np
import pytest

from qwen3next_ggml import ops

from .problems import INPUTS, assert_close, expected, expected_gradients, incoming, problem
from .test_forward import Foreign, tolerance

torch = pytest.importorskip("torch")

from qwen3next_ggml.torch import chunk_gated_delta_rule, patch_transformers  # noqa: E402

BF16 = 2**-8  # the most that rounding a result to bfloat16 changes it


@pytest.fixture
def cuda(gpu):
    if not gpu.startswith("cuda") or not torch.cuda.is_available():
        pytest.skip(f"PyTorch cannot use {gpu}")
    return gpu


@pytest.fixture
def home(device):
    """A device that both libraries have."""
    if device != "cpu" and not (device.startswith("cuda") and torch.cuda.is_available()):
        pytest.skip(f"PyTorch cannot use {device}")
    return device


def tensors(arrays, device="cpu", dtype=torch.float32):
    return {name: torch.tensor(x).to(device, dtype) for name, x in arrays.items()}


def numbers(results):
    return [x.detach().float().cpu().numpy() for x in results]


def rounded(given):
    return dict(zip(given, numbers(given.values()), strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_autograd(home, dtype):
    arrays = problem(70, batch=2, widths=(128, 128))
    inputs, given = tensors(arrays, home, dtype), tensors(incoming(arrays), home, dtype)
    for x in inputs.values():
        x.requires_grad_()
    out, state = chunk_gated_delta_rule(
        **inputs, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    torch.autograd.backward([out, state], [given["d_out"], given["d_state"].float()])

    assert (out.dtype, state.dtype, out.device) == (dtype, torch.float32, torch.device(home))
    rounding = torch.finfo(dtype).eps / 2
    references = expected(rounded(inputs), normalize=True)
    assert_close(numbers([out, state]), references, tolerance(home) + rounding)
    references = expected_gradients(rounded(inputs), **rounded(given), normalize=True)
    assert_close(numbers(x.grad for x in inputs.values()), references, 1e-3 + rounding)


def test_bfloat16_views_of_one_projection(home, kernels):
    arrays = problem(33, heads=(3, 3), widths=(20, 20), sequences=2)
    inputs = tensors(arrays, home)
    inputs["q"], inputs["k"], inputs["v"] = (
        torch.cat([inputs[name] for name in "qkv"], -1).bfloat16().split(20, -1)
    )
    offsets = torch.tensor([0, 7, 33], device=home)
    out, state = ops.gated_delta_rule(**inputs, cu_seqlens=offsets, kernels=kernels)
    last = {
        name: x[1:] if name == "initial_state" else x[:, 7:] for name, x in rounded(inputs).items()
    }
    assert out.dtype == torch.bfloat16
    assert_close(numbers([out[:, 7:], state[1:]]), expected(last), tolerance(home) + BF16)


def test_bfloat16_of_an_unknown_library(home):
    inputs = tensors(problem(20), home, torch.bfloat16)
    out, _ = ops.gated_delta_rule(**{name: Foreign(x) for name, x in inputs.items()})
    assert torch.equal(out, ops.gated_delta_rule(**inputs)[0])


def test_a_sum_as_the_loss(home):
    """Its gradient is one number, with strides of zero."""
    arrays = problem(20)
    inputs = [x.requires_grad_() for x in tensors(arrays, home).values()]
    out, state = chunk_gated_delta_rule(*inputs[:5], initial_state=inputs[5])
    out.sum().backward()
    assert state is None
    references = expected_gradients(arrays, arrays["v"] * 0 + 1, arrays["initial_state"] * 0)
    assert_close(numbers(x.grad for x in inputs), references, 1e-3)


def test_it_waits_for_the_current_stream(cuda):
    arrays = problem(200, widths=(128, 128))
    inputs = tensors(arrays, cuda)
    ops.gated_delta_rule(**inputs)  # so that starting the back end does not pass for waiting
    late, values = torch.zeros_like(inputs["v"]), inputs["v"]
    torch.cuda.synchronize(cuda)
    with torch.cuda.stream(torch.cuda.Stream(cuda)):
        torch.cuda._sleep(200_000_000)
        late.copy_(values)
        results = numbers(ops.gated_delta_rule(**inputs | {"v": late}))
    assert_close(results, expected(arrays), tolerance(cuda))


def test_devices_must_agree(cuda):
    inputs = tensors(problem(5), cuda)
    with pytest.raises(ValueError, match=r"^beta is on cpu"):
        ops.gated_delta_rule(**inputs | {"beta": inputs["beta"].cpu()})
    with pytest.raises(ValueError, match=r"^device is cpu"):
        ops.gated_delta_rule(**inputs, device="cpu")


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize(
    "spoil",
    [torch.Tensor.double, torch.Tensor.numpy, torch.Tensor.to_sparse, lambda x: x.to("meta")],
)
def test_a_wrong_tensor_is_named(name, spoil):
    inputs = tensors(problem(5))
    with pytest.raises(ValueError, match=f"^{name} must"):
        chunk_gated_delta_rule(**inputs | {name: spoil(inputs[name])})


def test_raw_gates_and_transposed_states():
    arrays = problem(20, widths=(16, 32))
    inputs, (a_log, dt_bias) = tensors(arrays), torch.linspace(-2, 1, 8).split(4)
    inputs["initial_state"] = inputs["initial_state"].mT
    flags = (
        "use_beta_sigmoid_in_kernel",
        "allow_neg_eigval",
        "state_v_first",
        "use_gate_in_kernel",
    )
    out, state = chunk_gated_delta_rule(
        **inputs,
        **dict.fromkeys(flags, True),
        A_log=a_log,
        dt_bias=dt_bias,
        output_final_state=True,
    )
    arrays["g"] = -np.exp(a_log.numpy()) * np.logaddexp(0, arrays["g"] + dt_bias.numpy())
    arrays["beta"] = 2 / (1 + np.exp(-arrays["beta"]))
    assert_close(numbers([out, state.mT]), expected(arrays), 1e-4)


def test_in_a_compiled_function():
    inputs = tensors(problem(20))
    compiled = torch.compile(lambda: 2 * chunk_gated_delta_rule(**inputs)[0], backend="eager")
    assert torch.equal(compiled(), 2 * chunk_gated_delta_rule(**inputs)[0])


def test_an_option_that_changes_the_result_is_refused():
    with pytest.raises(ValueError, match="head_first"):
        chunk_gated_delta_rule(**tensors(problem(5)), head_first=True)


def small_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3NextConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        mlp_only_layers=[0, 1],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
    )
    torch.manual_seed(0)
    return transformers.Qwen3NextForCausalLM(config)


def train(patch):
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    tokens = torch.randint(64, (2, 70))
    losses = []
    with patch(model):
        for _ in range(20):
            loss = model(tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


def test_transformers_trains_the_same(monkeypatch):
    calls = []
    backward = ops.gated_delta_rule_backward
    monkeypatch.setattr(
        ops, "gated_delta_rule_backward", lambda *a, **k: calls.append(1) or backward(*a, **k)
    )
    ours = train(patch_transformers)
    theirs = train(contextlib.nullcontext)
    assert len(calls) == 20
    assert theirs[-1] < theirs[0] / 2
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_only_a_delta_net_can_be_patched():
    with pytest.raises(ValueError, match="no gated delta net"), patch_transformers(torch.nn.ReLU()):
        pass
