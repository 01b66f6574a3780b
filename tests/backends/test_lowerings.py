"""The lowerings that only some back ends take, held to the reference."""

from dataclasses import replace

import pytest

from qwen3next_ggml import ops
from qwen3next_ggml.selftest.device import Case
from qwen3next_ggml.selftest.random_model import SMALL
from qwen3next_ggml.selftest.recording import Step

from ..engine.test_ops import assert_right, sized
from ..engines import Stepper, open_model
from ..models import make_model
from ..ops.problems import HARD, assert_close, expected, problem

AVOIDABLE = ("SSM_CONV", "GATED_DELTA_NET", "CUMSUM", "SOLVE_TRI", "FLASH_ATTN_EXT")
STEPS = (Step(70), Step(), Step(), Step(2, slot=1), Step(n_seqs=3), Step(n_seqs=3))
ODD_HEADS = {"state_width": 32, "head_width": 64, "key_heads": 1, "value_heads": 3}
CASES = [
    Case(
        "whole model",
        "F32",
        replace(SMALL, layers=4, attention_interval=4),
        STEPS,
        whole_model=True,
    ),
    sized("sparse experts", "F32", STEPS, experts=16, experts_used=3),
    sized("tiled heads", "F16", STEPS, architecture="qwen35moe", value_heads=6, conv_kernel=2),
    replace(sized("misaligned", "F32", STEPS, conv_kernel=6, **ODD_HEADS), type_v="q8_0"),
]
cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.fixture
def avoiding_all(monkeypatch):
    monkeypatch.setenv("QWEN3NEXT_AVOID_OPS", ",".join(AVOIDABLE))


def ops_used(path, kernels="portable", steps=((70, 1), (1, 1))):
    with open_model(path, "cpu", kernels) as model:
        stepper = Stepper(model)
        reports = [stepper.step(*[count // n_seqs] * n_seqs) for count, n_seqs in steps]
    return {node["op"] for report in reports for node in report["nodes"]}


@cases
@pytest.mark.parametrize("back_end", ["cuda", "metal", "vulkan", "rpc"])
def test_each_back_ends_graph_is_right(back_end, case, monkeypatch):
    monkeypatch.setenv("QWEN3NEXT_LOWER_AS", back_end)
    assert_right(case, device="cpu", kernels="portable")


@cases
def test_the_other_lowerings_are_right(avoiding_all, device, case):
    assert_right(case, device=device, kernels="portable")


@pytest.mark.parametrize("kind", HARD)
def test_the_other_lowerings_survive_hard_inputs(avoiding_all, kind):
    arrays = problem(139, kind)
    results = ops.gated_delta_rule(**arrays, device="cpu", kernels="chunked", n_threads=1)
    assert_close(results, expected(arrays), 1e-4)


@pytest.mark.parametrize("op", AVOIDABLE)
def test_only_the_named_op_is_avoided(light_path, op, monkeypatch):
    monkeypatch.setenv("QWEN3NEXT_AVOID_OPS", op)
    assert set(AVOIDABLE) - ops_used(light_path) - ops_used(light_path, "chunked") == {op}


@pytest.mark.parametrize("variable", ["QWEN3NEXT_AVOID_OPS", "QWEN3NEXT_LOWER_AS"])
def test_an_unknown_name_is_refused(light_path, variable, monkeypatch):
    monkeypatch.setenv(variable, "MUL_MAT")
    with pytest.raises(ValueError, match=f"{variable}.*'MUL_MAT'"):
        ops_used(light_path)


@pytest.mark.parametrize("back_end", ["cuda", "vulkan"])
def test_the_longest_lowerings_fit_the_graph(avoiding_all, tmp_path, back_end, monkeypatch):
    """ggml aborts when a graph outgrows its room. Many layers use up the room's fixed part."""
    monkeypatch.setenv("QWEN3NEXT_LOWER_AS", back_end)
    widths = {"width": 8, "state_width": 4, "head_width": 8, "rope_width": 4, "shared_width": 8}
    experts = {"experts": 33, "experts_used": 33, "expert_width": 4}
    heads = {"key_heads": 1, "value_heads": 3, "conv_kernel": 16}
    layers = {"layers": 24, "attention_interval": 24}
    path = make_model(tmp_path / "m.gguf", **widths, **experts, **heads, **layers)
    assert "SUM_ROWS" in ops_used(path, steps=[(1, 1), (2, 1), (16, 16), (513, 1)])
