"""What the built graphs hold, and how often they are built."""

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml._native import Context, ContextOptions
from qwen3next_ggml.gguf.layout import ARCHITECTURES
from qwen3next_ggml.selftest.device import COMMON_TYPES, EXPERT_TYPES, LOW_BIT, Q4_K_M, experts_in
from qwen3next_ggml.selftest.random_model import WIDE

from ..engines import THREADS, open_model
from ..models import make_model, random_tokens

OPS = {"norm_project", "delta_net", "qk_norm_rope", "attention", "project_add", "route", "output"}
OPS |= {"experts_up", "experts_down"}
MIXES = {"Q4_K_M": Q4_K_M, "low-bit": LOW_BIT}
MIXES |= {name: name for name in COMMON_TYPES} | {name: experts_in(name) for name in EXPERT_TYPES}


def open_context(model):
    return Context(model._native, ContextOptions(1024, 200, THREADS, n_slots=3))


def reports(path, device, kernels):
    """Of a prompt of several chunks, a short prompt, a single token and a batch."""
    with open_model(path, device, kernels) as model, open_context(model) as context:
        for count, n_seqs in ((130, 1), (2, 1), (1, 1), (3, 3)):
            context.eval(random_tokens(count), n_seqs=n_seqs, logits="all")
            yield context.report()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_graph_concatenates_or_repeats(tmp_path, device, kernels, architecture):
    path = make_model(tmp_path / "m.gguf", architecture=architecture, types=Q4_K_M)
    for report in reports(path, device, kernels):
        ops = {node["op"] for node in report["nodes"]}
        assert kernels == "auto" or {"MUL_MAT", "RMS_NORM"} <= ops
        assert ops
        assert not ops & {"CONCAT", "REPEAT"}


def test_chunked_kernels_leave_ggmls_delta_rule_out_of_prompts(model_path, device):
    prompt, *_ = reports(model_path, device, "chunked")
    assert "GATED_DELTA_NET" not in {node["op"] for node in prompt["nodes"]}


@pytest.mark.parametrize("n_seqs", [1, 3])
def test_decoding_builds_one_graph_for_each_bucket(model_path, device, kernels, n_seqs):
    with open_model(model_path, device, kernels) as model, open_context(model) as context:
        context.eval(random_tokens(200))
        builds = []
        for _ in range(100):
            context.eval(random_tokens(n_seqs), n_seqs=n_seqs)
            builds.append(context.report()["builds"])
    assert builds[0] > 0
    assert len(set(builds[:55])) == len(set(builds[56:])) == 1
    assert builds[-1] <= builds[0] + 1


@pytest.mark.parametrize("mix", MIXES)
def test_tuned_kernels_serve_every_op_at_the_80b_models_widths(tmp_path, device, mix):
    if not any(found.tuned and device in (found.name, found.name[:-2]) for found in qn.devices()):
        pytest.skip(f"{device} has no tuned kernels")
    path = make_model(tmp_path / "m.gguf", WIDE, types=MIXES[mix], experts=2, experts_used=2)
    for report in reports(path, device, "auto"):
        tiers = [(op["name"], op["tier"]) for op in report["ops"] if op["name"] in OPS]
        assert {name for name, _ in tiers} == OPS
        assert [name for name, tier in tiers if tier == "portable"] == []


@pytest.mark.parametrize("stock", ["portable", "chunked"])
def test_other_kernels_values_use_no_tuned_kernel(model_path, device, stock):
    for report in reports(model_path, device, stock):
        assert {op["tier"] for op in report["ops"] if op["name"] in OPS} == {"portable"}
