import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml import gguf
from qwen3next_ggml.gguf.diagnosis import diagnose
from qwen3next_ggml.gguf.reader import read_model
from qwen3next_ggml.selftest.files import Stored

from ..engines import peer_logits
from ..models import random_tokens
from . import raw
from .faults import CASES, faulty_model, good_model, rules

TOKENS = random_tokens(12)


def our_logits(path):
    with qn.Model(path, device="cpu", n_threads=1) as model:
        return model.session(n_ctx=256).eval(TOKENS, logits="all")


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module", params=[1, 3], ids=["one file", "shards"])
def files(request, case, tmp_path_factory):
    """A good model, its faulty copy, and that copy repaired."""
    folder = tmp_path_factory.mktemp("rule")
    good = good_model(CASES[case][0]).write(folder / "good.gguf")
    faulty = faulty_model(case).write(folder / "faulty.gguf", shards=request.param)
    return good, faulty, gguf.repair(faulty, folder / "fixed.gguf", drop_extras=True).written[0]


def test_only_the_faulty_file_has_findings(case, files):
    good, faulty, fixed = files
    findings = gguf.check(faulty, deep=True)
    assert rules(findings) == sorted(CASES[case][1])
    assert all(finding.repairable and (finding.tensors or finding.keys) for finding in findings)
    assert gguf.check(good, deep=True) == gguf.check(fixed, deep=True) == []
    assert diagnose(faulty) is None


def test_llama_cpp_gives_the_good_logits_after_repair(files):
    good, _, fixed = files
    np.testing.assert_array_equal(peer_logits(fixed, TOKENS), peer_logits(good, TOKENS))


def test_the_engine_needs_no_repair(files):
    good, faulty, fixed = map(our_logits, files)
    np.testing.assert_array_equal(faulty, fixed)
    np.testing.assert_array_equal(faulty, good)


def test_a_second_repair_changes_nothing(files, tmp_path):
    fixed = files[2]
    again = gguf.repair(fixed, tmp_path, drop_extras=True)
    assert again.repaired == ()
    for path in again.written:
        assert path.read_bytes() == fixed.with_name(path.name).read_bytes()


@pytest.mark.parametrize("name", ["shared gate", "norms", "conv", "router", "ollama"])
def test_repair_restores_the_good_file_exactly(name, tmp_path):
    good = good_model(CASES[name][0]).write(tmp_path / "good.gguf")
    faulty = faulty_model(name).write(tmp_path / "faulty.gguf")
    gguf.repair(faulty, in_place=True, drop_extras=True)
    assert faulty.read_bytes() == good.read_bytes()


def test_extras_are_dropped_only_on_request(tmp_path):
    path = faulty_model("ollama").write(tmp_path / "model.gguf")
    assert rules(gguf.repair(path, in_place=True).remaining) == ["ollama-extras"]
    assert "mtp.fc.weight" in read_model(path).tensors


def test_four_rope_sections_are_no_per_layer_array(tmp_path):
    draft = good_model("qwen35", layers=3).set(".block_count", 4).set(".nextn_predict_layers", 1)
    path = draft.write(tmp_path / "model.gguf")
    gguf.repair(path, in_place=True)
    header = read_model(path).header
    assert header.get("qwen35.block_count") == 3
    assert len(header.get("qwen35.rope.dimension_sections")) == 4


@pytest.mark.parametrize("name", ["conv", "router", "ssm_in", "ollama", "absent prediction"])
def test_other_architectures_get_only_the_general_rules(name, tmp_path, caplog):
    draft = faulty_model(name)
    own = draft.shapes.architecture
    draft.metadata = {key.replace(own, "mamba"): value for key, value in draft.metadata.items()}
    path = draft.set("general.architecture", "mamba").write(tmp_path / "model.gguf")
    assert rules(gguf.check(path)) == sorted({"16-bit-vector"} & set(CASES[name][1]))
    assert "'mamba', so this engine does not run it" in caplog.text


@pytest.mark.parametrize("architecture", ["qwen35moe", "qwen35"])
def test_merged_and_tied_tensors_are_no_fault(architecture, tmp_path):
    draft = good_model(architecture).with_merged_qkv_gate().with_merged_beta_alpha()
    draft.with_merged_attention().with_tied_embeddings().with_prediction_block()
    if draft.shapes.has_experts:
        draft.with_merged_experts()
    assert gguf.check(draft.write(tmp_path / "model.gguf")) == []


def test_an_incomplete_model_is_named_and_cannot_be_repaired(tmp_path):
    draft = good_model()
    del draft.tensors["blk.2.ssm_out.weight"]
    draft.tensors["blk.1.attn_k.weight"] = draft.tensors["blk.1.attn_q.weight"]
    path = draft.write(tmp_path / "model.gguf")
    missing, wrong = gguf.check(path)
    assert (missing.rule, missing.tensors) == ("missing-tensor", ("blk.2.ssm_out.weight",))
    assert (wrong.rule, wrong.tensors) == ("wrong-shape", ("blk.1.attn_k.weight",))
    assert gguf.repair(path, in_place=True).remaining == (missing, wrong)
    with pytest.raises(qn.ModelFileError) as error:
        qn.Model(path)
    assert missing.message in str(error.value)


def test_a_missing_key_is_named(tmp_path):
    path = good_model().set(".ssm.state_size", None).write(tmp_path / "model.gguf")
    (finding,) = gguf.check(path)
    assert (finding.rule, finding.keys) == ("missing-key", ("qwen3next.ssm.state_size",))


def test_an_ssm_in_of_the_wrong_shape_is_left_alone(tmp_path):
    draft = faulty_model("ssm_in")
    for name in ("blk.0.ssm_in.weight", "blk.2.ssm_in.weight"):
        draft.tensors[name] = Stored(raw.Q8_0, draft.tensors[name].rows[1:])
    assert rules(gguf.check(draft.write(tmp_path / "model.gguf"))) == ["wrong-shape"]


def _rebuilt(draft, keys=(), tensors=(), **options):
    own_keys = [raw.key(k.encode(), v.kind, v.raw) for k, v in draft.metadata.items()]
    own = [(name.encode(), t.shape, t.type, t.rows.tobytes()) for name, t in draft.tensors.items()]
    return raw.gguf([*own_keys, *keys], [*tensors, *own], **options)


def test_scattered_data_runs_and_is_packed(tmp_path):
    good = good_model().write(tmp_path / "good.gguf")
    path = raw.write(tmp_path / "model.gguf", _rebuilt(good_model(), backwards=True))
    assert rules(gguf.check(path)) == ["scattered-data"]
    np.testing.assert_array_equal(our_logits(path), our_logits(good))
    gguf.repair(path, in_place=True)
    assert path.read_bytes() == good.read_bytes()


def test_the_engine_passes_over_what_it_does_not_need(tmp_path):
    keys = [
        raw.key(b"nested", raw.ARRAY, raw.array(raw.ARRAY, raw.array(raw.STRING, raw.text(b"a")))),
        raw.key(b"general.alignment", raw.U32, raw.pack("I", 128)),
    ]
    future = (b"v.future.weight", (7, 3), raw.FUTURE, raw.noise(50))
    content = _rebuilt(faulty_model("conv"), keys, [future], alignment=128, version=2)
    path = raw.write(tmp_path / "model.gguf", content)
    good = good_model().write(tmp_path / "good.gguf")
    np.testing.assert_array_equal(our_logits(path), our_logits(good))
