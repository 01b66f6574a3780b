"""What the built graphs hold, and how often they are built."""

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.gguf.layout import ARCHITECTURES
from qwen3next_ggml.selftest.device import COMMON_TYPES, EXPERT_TYPES, LOW_BIT, Q4_K_M, experts_in
from qwen3next_ggml.selftest.random_model import WIDE

from ..engines import Stepper, open_model
from ..models import make_model

OPS = {"norm_project", "delta_net", "qk_norm_rope", "attention", "project_add", "route", "output"}
OPS |= {"experts_up", "experts_down"}
MIXES = {"Q4_K_M": Q4_K_M, "low-bit": LOW_BIT}
MIXES |= {name: name for name in COMMON_TYPES} | {name: experts_in(name) for name in EXPERT_TYPES}


def reports(path, device, kernels):
    """Of a prompt of several chunks, a short prompt, a single token, a batch and a mixed step."""
    with open_model(path, device, kernels) as model:
        stepper = Stepper(model)
        for lengths in ((130,), (2,), (1,), (1, 1, 1), (1, 20, 3)):
            yield stepper.step(*lengths)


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
    with open_model(model_path, device, kernels) as model:
        stepper = Stepper(model)
        stepper.step(200)
        builds = [stepper.step(*[1] * n_seqs)["builds"] for _ in range(100)]
    assert builds[0] > 0
    assert len(set(builds[:55])) == len(set(builds[56:])) == 1
    assert builds[-1] <= builds[0] + 1


def test_requests_that_come_and_go_rebuild_nothing(model_path, device):
    if not any(found.tuned and device in (found.name, found.name[:-2]) for found in qn.devices()):
        pytest.skip(f"{device} has no tuned kernels")
    with open_model(model_path, device) as model:
        stepper = Stepper(model)
        widths = [5, 4, 3, 2, 1]
        warm = [stepper.step(*[1] * width)["builds"] for width in widths * 2][-1]
        for width in [*widths, *reversed(widths)]:
            del stepper.sequences[width - 1]
            assert stepper.step(*[1] * width)["builds"] == warm


@pytest.mark.parametrize("mix", MIXES)
def test_tuned_kernels_serve_every_op_at_the_80b_models_widths(tmp_path, device, mix):
    if not any(found.tuned and device in (found.name, found.name[:-2]) for found in qn.devices()):
        pytest.skip(f"{device} has no tuned kernels")
    path = make_model(tmp_path / "m.gguf", WIDE, types=MIXES[mix], experts=2, experts_used=2)
    for step, report in enumerate(reports(path, device, "auto")):
        tiers = [(op["name"], op["tier"]) for op in report["ops"] if op["name"] in OPS]
        may_fuse = device.startswith("cuda") and step in (2, 3)  # lone tokens, within a page
        assert OPS - {name for name, _ in tiers} <= ({"qk_norm_rope"} if may_fuse else set())
        assert [name for name, tier in tiers if tier == "portable"] == []


@pytest.mark.parametrize("stock", ["portable", "chunked"])
def test_other_kernels_values_use_no_tuned_kernel(model_path, device, stock):
    for report in reports(model_path, device, stock):
        assert {op["tier"] for op in report["ops"] if op["name"] in OPS} == {"portable"}
