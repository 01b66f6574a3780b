"""Loading the prediction block. Its fingerprint shows which weights were taken for it."""

import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml import _native
from qwen3next_ggml._peer.quantize import dequantize, quantize
from qwen3next_ggml.gguf.layout import ARCHITECTURES
from qwen3next_ggml.selftest.files import Stored
from qwen3next_ggml.selftest.random_model import TYPE_IDS

from ..backends.servers import rpc_server
from ..engines import open_native
from .test_loader import narrow

BLOCK = "blk.2."


def predicting(**options):
    return narrow(prediction_block=True, **options)


def block_of(path, draft_path=None):
    with open_native(path, load_draft=True, draft_path=draft_path) as model:
        assert model.info.has_prediction_block == (model.draft_fingerprint() != 0)
        return model.draft_fingerprint()


def split(tmp_path, draft):
    separate = draft.split_off_prediction_block()
    return draft.write(tmp_path / "trunk.gguf"), separate


def converted(tensor, type_name):
    type_ = TYPE_IDS[type_name]
    return Stored(type_, quantize(dequantize(tensor.rows, tensor.type), type_))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_tensor_of_the_block_is_loaded_wherever_it_lies(tmp_path, architecture):
    draft = predicting(architecture=architecture)
    inside = block_of(draft.write(tmp_path / "m.gguf"))
    trunk, separate = split(tmp_path, draft)
    assert block_of(trunk) == 0
    assert block_of(trunk, separate.write(tmp_path / "mtp.gguf")) == inside != 0
    names = separate.shapes.prediction_tensors()
    changed = {block_of(trunk, separate.scale(n, 2).write(tmp_path / "mtp.gguf")) for n in names}
    assert len(changed | {inside}) == len(names) + 1


def test_the_block_leaves_the_trunk_as_it_is(tmp_path):
    path = predicting().write(tmp_path / "m.gguf")
    with open_native(path) as plain, open_native(path, load_draft=True) as full:
        assert (plain.info.has_prediction_block, full.info.has_prediction_block) == (False, True)
        assert plain.info.weight_bytes_per_token == full.info.weight_bytes_per_token
        assert plain.fingerprint() == full.fingerprint()
        assert plain.fingerprint_v1() == full.fingerprint_v1()


def test_the_block_may_be_in_any_dialect(tmp_path):
    draft = predicting(architecture="qwen35moe")
    plain = block_of(draft.write(tmp_path / "m.gguf"))
    merged = draft.with_merged_attention().with_merged_experts()
    assert BLOCK + "attn_qkv.weight" in merged.tensors
    assert block_of(merged.write(tmp_path / "merged.gguf", shards=3)) == plain


@pytest.mark.parametrize("type_name", ["BF16", "Q8_0", "Q6_K", "Q4_K", "Q4_0", "MXFP4", "Q2_K"])
def test_tables_that_repeat_the_trunks_are_not_loaded_again(tmp_path, type_name):
    draft = predicting(width=256)
    inside = block_of(draft.write(tmp_path / "m.gguf"))
    trunk, separate = split(tmp_path, draft)
    for name in ("token_embd.weight", "output.weight"):
        separate.tensors[name] = converted(separate.tensors[name], type_name)
    assert block_of(trunk, separate.write(tmp_path / "mtp.gguf")) == inside


@pytest.mark.parametrize(
    ("own", "shared"), [("embed_tokens", "token_embd"), ("shared_head_head", "output")]
)
def test_tables_of_its_own_are_loaded(tmp_path, own, shared):
    draft = predicting()
    sharing = block_of(draft.write(tmp_path / "m.gguf"))
    name = f"{BLOCK}nextn.{own}.weight"
    draft.tensors[name] = draft.tensors[f"{shared}.weight"]
    owning = block_of(draft.scale(name, 1.05).write(tmp_path / "m.gguf"))
    table = draft.tensors.pop(name)
    trunk, separate = split(tmp_path, draft)
    separate.tensors[f"{shared}.weight"] = table
    assert block_of(trunk, separate.write(tmp_path / "mtp.gguf")) == owning != sharing


def test_a_separate_file_takes_the_place_of_the_models_own_block(tmp_path):
    draft = predicting()
    whole = draft.write(tmp_path / "m.gguf")
    trunk, separate = split(tmp_path, draft)
    other = separate.scale(BLOCK + "attn_q.weight", 2).write(tmp_path / "mtp.gguf")
    assert block_of(whole, other) == block_of(trunk, other) != block_of(whole)


DAMAGE = {
    "eh_proj": lambda tensors: tensors.pop(BLOCK + "nextn.eh_proj.weight"),
    "ffn_down_exps": lambda tensors: tensors.pop(BLOCK + "ffn_down_exps.weight"),
    "attn_k": lambda t: t.update({BLOCK + "attn_k.weight": t[BLOCK + "attn_q.weight"]}),
    "attn_v.scale": lambda t: t.update({BLOCK + "attn_v.scale": t["output_norm.weight"]}),
}


@pytest.mark.parametrize("named", DAMAGE)
def test_a_damaged_block_is_a_warning_unless_it_was_asked_for(tmp_path, caplog, named):
    draft = predicting()
    with open_native(draft.write(tmp_path / "sound.gguf")) as model:
        sound = model.fingerprint()
    DAMAGE[named](draft.tensors)
    damaged = draft.write(tmp_path / "m.gguf")
    with open_native(damaged, load_draft=True) as model:
        assert not model.info.has_prediction_block and model.fingerprint() == sound
    (warning,) = caplog.messages
    assert "without the prediction block" in warning and named in warning
    with pytest.raises(qn.ModelFileError, match=named):
        block_of(tmp_path / "sound.gguf", damaged)


def test_ollamas_block_is_a_warning(tmp_path, caplog):
    draft = narrow()
    draft.tensors["mtp.fc.weight"] = Stored(TYPE_IDS["F32"], np.ones((2, 32), np.uint8))
    assert block_of(draft.write(tmp_path / "m.gguf")) == 0 and "mtp.*" in caplog.text


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"architecture": "qwen35moe"}, "architecture is qwen35moe"),
        ({"width": 128}, "width is 128"),
        ({"layers": 4}, "layers is 4"),
        ({"heads": 2}, "query heads is 2"),
        ({"experts": 5}, "experts is 5"),
        ({"expert_width": 64}, "ffn_gate_exps"),
        ({"vocab": 320}, "size is 320"),
    ],
)
def test_another_models_block_is_refused(tmp_path, sizes, cause):
    other = predicting(**sizes).split_off_prediction_block().write(tmp_path / "mtp.gguf")
    with pytest.raises(qn.ModelFileError, match=f"mtp.gguf.*{cause}"):
        block_of(narrow().write(tmp_path / "m.gguf"), other)


def test_files_in_the_wrong_role_are_refused(tmp_path):
    trunk, separate = split(tmp_path, predicting())
    with pytest.raises(qn.ModelFileError, match=r"only a prediction block.*-md"):
        block_of(separate.write(tmp_path / "mtp.gguf"))
    with pytest.raises(qn.ModelFileError, match="has no prediction block"):
        block_of(trunk, trunk)
    with pytest.raises(qn.ModelFileError, match=r"absent\.gguf"):
        block_of(trunk, tmp_path / "absent.gguf")
    tokens = separate.metadata["tokenizer.ggml.tokens"].decode()
    other = separate.set("tokenizer.ggml.tokens", tokens[::-1]).write(tmp_path / "mtp.gguf")
    with pytest.raises(qn.ModelFileError, match="another model: its token"):
        block_of(trunk, other)


def test_fitting_counts_the_blocks_cache_and_does_without_if_it_must(tmp_path, caplog):
    draft = predicting()
    whole = draft.write(tmp_path / "m.gguf")
    trunk, separate = split(tmp_path, draft)
    # A server on the CPU offers all of the RAM. A token takes 512 bytes in each attention layer,
    # and as much for a copy of one.
    (ram,) = (device.total_bytes for device in qn.devices() if device.name == "cpu")

    def fits(path, share_of_ram, **options):
        context = _native.ContextOptions(int(share_of_ram * ram / 512), 8, 1)
        options |= {"kernels": "auto", "n_gpu_layers": 3, "n_cpu_moe": -1, "load_draft": True}
        with _native.Model(path, devices=f"rpc:{server}", context=context, **options) as model:
            return model.info.has_prediction_block

    with rpc_server() as (server, _):
        assert fits(whole, 0.3) and not caplog.messages
        assert not fits(whole, 0.4) and "fits the GPU only without it" in caplog.text
        with pytest.raises(qn.DeviceError, match="too little memory"):
            fits(trunk, 0.4, draft_path=separate.write(tmp_path / "mtp.gguf"))


def test_the_trained_block_loads(agent_path):
    assert block_of(agent_path)
