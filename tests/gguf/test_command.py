import json
import subprocess
import sys

import pytest

from qwen3next_ggml.cli import main

from . import raw
from .faults import faulty_model, good_model


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main(["gguf", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def faulty(tmp_path):
    return faulty_model("shared gate").write(tmp_path / "faulty.gguf")


def test_check_repair_check(run, faulty, tmp_path):
    status, out, _ = run("check", faulty)
    assert status == 1 and "16-bit-vector (repairable)" in out and "blk.0.ffn_gate_inp_shexp" in out
    fixed = tmp_path / "fixed.gguf"
    status, out, _ = run("repair", faulty, "-o", fixed, "--dry-run")
    assert status == 0 and f"Would write {fixed}" in out and not fixed.exists()
    status, out, err = run("repair", faulty, "-o", fixed)
    assert status == 0 and f"Wrote {fixed}" in out and err == ""
    assert run("check", fixed, "--deep")[0] == 0
    status, _, err = run("repair", faulty, "-o", fixed)
    assert status == 2 and "--force" in err


def test_json_lists_every_tensor(run, faulty):
    (finding,) = json.loads(run("check", faulty, "--json")[1])["findings"]
    assert (finding["rule"], finding["repairable"]) == ("16-bit-vector", True)
    assert finding["tensors"] == [f"blk.{i}.ffn_gate_inp_shexp.weight" for i in range(4)]
    report = json.loads(run("repair", faulty, "--in-place", "--json")[1])
    assert report == {"repaired": [finding], "remaining": [], "written": [str(faulty.resolve())]}


def test_an_unusable_file_exits_with_2(run, tmp_path):
    page = raw.write(tmp_path / "page.gguf", b"<html>")
    for command in (["check"], ["info"], ["repair", "--in-place"]):
        status, out, err = run(*command, page)
        assert (status, out) == (2, "") and "HTML page" in err
    status, out, _ = run("check", page, "--json")
    assert status == 2 and json.loads(out)["findings"][0]["repairable"] is False


def test_repair_exits_with_1_if_a_fault_is_beyond_it(run, tmp_path):
    draft = faulty_model("conv")
    del draft.tensors["output_norm.weight"]
    status, out, _ = run("repair", draft.write(tmp_path / "model.gguf"), "--in-place")
    assert status == 1 and "16-bit-conv (repaired)" in out and "missing-tensor (remains)" in out


def test_info(run, tmp_path):
    path = good_model().write(tmp_path / "model.gguf", shards=2)
    info = json.loads(run("info", path, "-c", 1000, "--json")[1])
    assert (info["architecture"], len(info["files"])) == ("qwen3next", 2)
    assert info["shapes"]["attention_layers"] == 2 and list(info["types"]) == ["Q8_0", "F32"]
    # Two layers of each kind: 2 KV heads of 64; 6 states of 32 x 32, and 3 taps of 320 channels.
    assert info["memory"]["kv_cache"] == 2 * 1000 * (2 * 2 * 64) * 2
    assert info["memory"]["recurrent_state"] == 2 * (6 * 32 * 32 + 3 * 320) * 4
    status, out, _ = run("info", path, "-c", 1000)
    assert status == 0 and "Memory for 1,000 tokens" in out and "1.0 MB" in out
    assert run("info", path, "-c", 0)[0] == 2


def test_check_takes_several_files(run, faulty, tmp_path, caplog):
    good_model().write(tmp_path / "split.gguf", shards=2)
    shards = sorted(tmp_path.glob("split-*"))
    foreign = good_model().set("general.architecture", "llama").write(tmp_path / "llama.gguf")
    status, out, _ = run("check", *shards, foreign)
    assert status == 0 and out.count("none found") == 2 and "does not run it" in caplog.text
    assert run("check", faulty, foreign)[0] == 1
    files = [tmp_path / "absent.gguf", faulty, shards[1]]
    status, out, _ = run("check", *files, "--json")
    found = [(report["file"], len(report["findings"])) for report in json.loads(out)]
    assert status == 2 and found == list(zip(map(str, files), [1, 1, 0], strict=True))


def test_info_shows_what_a_chat_will_use(run, tmp_path):
    draft = good_model(prediction_block=True).set("general.sampling.top_p", 0.95)
    template = "{{ tools }}\n\t<think>"
    path = draft.set("tokenizer.chat_template", template).write(tmp_path / "model.gguf")
    info = json.loads(run("info", path, "--json")[1])
    assert (info["chat_template"], info["sampling"]) == (template, {"top_p": 0.95})
    assert info["end_tokens"] == {"509": "<|endoftext|>", "511": "<|im_end|>"}
    block = [draft.tensors[name].rows.size for name in draft.shapes.prediction_tensors()]
    assert (info["prediction_block"]["bytes"], info["shapes"]["layers"]) == (sum(block), 4)
    out = run("info", path)[1]
    assert "tools, reasoning" in out and "<|im_end|> (511)" in out and "0.95" in out
    assert run("info", path, "--template")[1] == template


def test_names_cannot_control_the_terminal(run, tmp_path, caplog):
    name = "\x1b]0;x\x07\n\x9b\N{RIGHT-TO-LEFT OVERRIDE}[red]".encode() + b"\xff"
    keys = [raw.architecture(name), raw.key(b"general.name", raw.STRING, raw.text(name))]
    tensors = [(name, (1,), raw.F16, b"\xff\xff"), (name * 2, (1,), raw.FUTURE, b"1")]
    path = raw.write(tmp_path / "model.gguf", raw.gguf(keys, tensors))
    twice = raw.write(tmp_path / "twice.gguf", raw.gguf([], tensors[:1] * 2))
    for command in (["check", "--deep"], ["info"], ["repair", "--dry-run"]):
        for file in (path, twice):
            printed = "".join(run(*command, file)[1:])
            assert r"\x1b]0;x\x07\n\x9b\u202e[red]\xff" in printed
            printed += "".join(run(*command, file, "--json")[1:]) + caplog.text
            assert printed.replace("\n", "").isprintable()


def test_no_native_library_is_loaded(faulty):
    script = (
        "import sys; from qwen3next_ggml.cli import main; main(sys.argv[1:]); "
        "assert not {'cffi', 'llama_cpp', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, "gguf", "check", faulty], check=True)
