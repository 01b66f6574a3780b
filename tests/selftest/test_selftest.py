"""The self-test passes on right kernels, and fails on wrong ones.

A wrong kernel is stood in for by giving the engine a file that differs from the reference's in
something that one op alone reads.
"""

from dataclasses import replace

import numpy as np
import pytest

from qwen3next_ggml import cli
from qwen3next_ggml._peer.quantize import dequantize, quantize
from qwen3next_ggml.selftest import agreement, device, noise
from qwen3next_ggml.selftest.files import Stored, map_file
from qwen3next_ggml.selftest.op_checks import UNTRACED, WHOLE_MODEL, check_ops
from qwen3next_ggml.selftest.random_model import TYPE_IDS
from qwen3next_ggml.selftest.recording import record
from qwen3next_ggml.selftest.weights import load_weights

from ..engines import open_model
from ..models import Draft, make_model

ON_CPU = ["selftest", "--device", "cpu", "-t", "2"]


def scaled(*arguments, **options):
    return lambda draft: draft.scale(*arguments, **options)


def failed_ops(weights, recording, whole_model=False):
    return {f.op for f in check_ops(weights, recording, whole_model) if f.failed}


@pytest.mark.parametrize(
    ("op", "types", "damage"),
    [
        ("embedding", "F32", scaled("token_embd.weight", 1.0001)),
        ("norm_project", "F32", scaled("blk.0.attn_norm.weight", 1.0001)),
        ("norm_project", "Q8_0", scaled("blk.0.attn_qkv.weight", 0, rows=-1)),
        ("norm_project", "Q4_K", scaled("blk.1.attn_norm.weight", 1.05)),
        ("delta_net", "Q4_K", scaled("blk.0.ssm_a", 1.001)),
        ("delta_net", "Q4_K", scaled("blk.0.ssm_conv1d.weight", 1.01, rows=-1)),
        ("qk_norm_rope", "Q4_K", lambda draft: draft.set(".rope.freq_base", 1.001e7)),
        ("qk_norm_rope", "Q4_K", scaled("blk.1.attn_k_norm.weight", 1.005)),
        ("project_add", "Q8_0", scaled("blk.1.attn_output.weight", 0, rows=0)),
        ("route", "Q4_K", scaled("blk.0.ffn_gate_inp.weight", 1.01)),
        ("experts", "Q4_K", lambda draft: draft.set(".expert_used_count", 2)),
        ("experts", "Q8_0", scaled("blk.1.ffn_down_exps.weight", 1.2, rows=5)),
        ("output", "BF16", scaled("output_norm.weight", 1.02)),
    ],
)
def test_a_wrong_op_is_named(tmp_path, op, types, damage):
    draft = Draft.random(types=types)
    weights = load_weights(draft.write(tmp_path / "right.gguf"))
    with open_model(damage(draft).write(tmp_path / "wrong.gguf")) as model:
        assert failed_ops(weights, record(model, device.STEPS)) == {op}


@pytest.fixture(scope="module")
def right(model_path):
    with open_model(model_path) as model:
        return load_weights(model_path), record(model, device.STEPS)


@pytest.mark.parametrize("factor", [1.2, np.nan])
def test_one_wrong_number_from_attention_is_found(right, factor):
    weights, recording = right
    result = recording.traced["blk.1.attention"].copy()
    result[72, np.abs(result[72]).argmax()] *= factor
    wrong = replace(recording, traced=recording.traced | {"blk.1.attention": result})
    failures = [f for f in check_ops(weights, wrong) if f.failed and f.op == "attention"]
    assert [(f.kind, f.position) for f in failures] == [("decode", 72)]


def test_a_lost_state_is_found(right):
    weights, recording = right
    wrong = replace(recording, states=recording.states[::-1])
    assert failed_ops(weights, wrong) == {"delta_net"}


def test_logits_that_are_wrong_only_without_tracing_are_found(right):
    weights, recording = right
    assert failed_ops(weights, recording, whole_model=True) == set()
    wrong = replace(recording, untraced_logits=recording.untraced_logits * 1.02)
    assert failed_ops(weights, wrong, whole_model=True) == {UNTRACED, WHOLE_MODEL}


def test_either_of_two_tied_experts_is_right(tmp_path):
    draft = Draft.random()
    router = draft.tensors["blk.0.ffn_gate_inp.weight"]
    draft.tensors["blk.0.ffn_gate_inp.weight"] = Stored(
        router.type, router.rows[[0, 1, 2, 3, 4, 4]]
    )
    weights = load_weights(draft.write(tmp_path / "m.gguf"))
    # With the two swapped, the engine seems to choose the other one.
    for name in (f"blk.0.{role}.weight" for role in device.ROUTED):
        tensor = draft.tensors[name]
        draft.tensors[name] = Stored(tensor.type, tensor.rows[[0, 1, 2, 3, 5, 4]])
    with open_model(draft.write(tmp_path / "swapped.gguf")) as model:
        assert failed_ops(weights, record(model, device.STEPS)) == set()


@pytest.mark.parametrize("type_name", ["F16", "BF16", "Q8_0"])
def test_the_noise_of_a_format_is_what_rounding_to_it_gives(type_name):
    x, type_ = np.random.default_rng(0).normal(size=(64, 1024)), TYPE_IDS[type_name]
    measured = np.std(dequantize(quantize(x, type_), type_) - x)
    estimated = noise.int8(x, 32) if type_name == "Q8_0" else getattr(noise, type_name)
    assert measured == pytest.approx(np.mean(estimated), rel=0.2)


def test_the_command_passes_and_names_each_ops_tier(monkeypatch, capsys):
    monkeypatch.setattr(device, "CASES", device.CASES[:2])
    assert cli.main([*ON_CPU, "--kernels", "portable"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    for op in ("norm_project", "delta_net", "qk_norm_rope", "attention", "route", "experts"):
        assert [op, "portable"] in [line[:2] for line in lines]
    assert lines[-1] == ["PASSED"]


def test_the_command_fails_when_a_kernel_is_wrong(monkeypatch, capsys, tmp_path):
    def wrong_model(path, **options):
        header, tensors = map_file(path)
        draft = Draft(None, header.metadata, tensors).scale("blk.0.ssm_dt.bias", 1.01)
        return open_model(draft.write(tmp_path / "wrong.gguf"), **options)

    monkeypatch.setattr(device, "CASES", device.CASES[3:4])
    monkeypatch.setattr(device, "Model", wrong_model)
    assert cli.main(ON_CPU) == 1
    report = capsys.readouterr().out
    assert "blk.0.delta_net is off by" in report
    assert report.endswith("FAILED: delta_net\n")


def test_an_unknown_device_is_unusable_input(capsys):
    assert cli.main(["selftest", "--device", "abacus"]) == 2
    assert "abacus" in capsys.readouterr().err


# ---- selftest -m FILE ----


def test_the_engines_agree_on_the_reference_model(tiny_path, capsys):
    assert cli.main([*ON_CPU, "-m", str(tiny_path)]) == 0
    report = capsys.readouterr().out
    for figure in ("KL divergence", "top-1 agreement", "perplexity", "all 32 match"):
        assert figure in report


def test_the_engines_agree_on_a_file_without_a_tokenizer(tmp_path):
    path = make_model(tmp_path / "m.gguf", tokenizer=False, types=device.Q4_K_M)
    assert cli.main([*ON_CPU, "-m", str(path)]) == 0


@pytest.mark.parametrize(
    ("factor", "cause"), [(-1, "KL divergence"), (np.nan, "qwen3next-ggml gave logits")]
)
def test_a_disagreement_exits_with_1(monkeypatch, capsys, tmp_path, model_path, factor, cause):
    wrong = Draft.random().scale("blk.0.ssm_norm.weight", factor).write(tmp_path / "wrong.gguf")
    monkeypatch.setattr(agreement, "Model", lambda _, **options: open_model(wrong, **options))
    assert cli.main([*ON_CPU, "-m", str(model_path), "-p", "Some words to read."]) == 1
    assert cause in capsys.readouterr().out.splitlines()[-1]


def test_our_model_is_closed_before_llama_cpp_loads(monkeypatch, model_path):
    models, start_peer = [], agreement.Isolated

    def keep(*args, **options):
        models.append(open_model(*args, **options))
        return models[-1]

    def start(*args):
        assert [model._native.closed for model in models] == [True]
        return start_peer(*args)

    monkeypatch.setattr(agreement, "Model", keep)
    monkeypatch.setattr(agreement, "Isolated", start)
    assert agreement.measure_agreement(model_path, "Some words.").disagreements() == []


@pytest.mark.parametrize("arguments", [["-p", "text"], ["-m", "absent.gguf"], ["-f", "absent.txt"]])
def test_unusable_input_exits_with_2(arguments):
    assert cli.main([*ON_CPU, *arguments]) == 2
