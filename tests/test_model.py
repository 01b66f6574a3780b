import gc
import logging
import os
import subprocess
import sys
import weakref
from unittest.mock import ANY, Mock

import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.gguf import diagnosis

from .models import Draft, make_model, random_tokens
from .sessions import user


def test_the_reference_prompt_gets_the_reference_reply(tiny_path, tiny_reference, device):
    prompt, greedy = tiny_reference["prompt"], tiny_reference["greedy"].tolist()
    with qn.Model(tiny_path, device) as model:
        text = model.detokenize(prompt)
        message = text.split("\n")[1].removesuffix("<|im_end|>")
        for given in (prompt, text, [user(message)]):
            reply = model.generate(given, temperature=0, max_tokens=64)
            assert (reply.tokens, reply.finish_reason) == (greedy, "stop")
            assert reply.text == model.detokenize(greedy[:-1])


@pytest.mark.parametrize("text", ["", "plain", "naïve 天气 🙂", " \t\r\n", "a\0b", "<|im_end|>x"])
def test_text_survives_tokenizing(model, text):
    assert model.detokenize(model.tokenize(text)) == text


def test_control_tokens_can_be_left_alone(model):
    assert model.tokenize("<|im_end|>") == [model.info.eos_token]
    assert model.info.eos_token not in model.tokenize("<|im_end|>", special=False)
    assert model.detokenize([97, model.info.eos_token], special=False) == "a"


def test_a_file_without_a_tokenizer_takes_ids(tmp_path):
    with qn.Model(make_model(tmp_path / "m.gguf", tokenizer=False), "cpu") as model:
        assert np.isfinite(model.session(16).eval([1, 2, 3])).all()
        (reply,) = model.generate_batch([[1, 2, 3]], max_tokens=2, temperature=0)
        assert (reply.text, len(reply.tokens)) == ("", 2)
        assert reply.tokens[0] == model.session(16).eval([1, 2, 3]).argmax()
        for call in (model.tokenize, model.generate):
            with pytest.raises(qn.ModelFileError, match="no tokenizer"):
                call("text")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"kernels": "fast"}, ValueError),
        ({"n_threads": 0}, ValueError),
        ({"n_threads": 10**6}, ValueError),
        ({"n_threads": 1.5}, TypeError),
        ({"n_cpu_moe": -1}, ValueError),
        ({"n_cpu_moe": "all"}, TypeError),
        ({"n_ctx": 2**31}, ValueError),
        ({"n_ubatch": 0}, ValueError),
        ({"type_k": "q4_0"}, ValueError),
        ({"tensor_split": [float("nan")]}, ValueError),
        ({"checkpoint_bytes": -1}, ValueError),
        ({"device": 0}, TypeError),
        ({"device": []}, ValueError),
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(light_path, options, error):
    with pytest.raises(error, match=next(iter(options))):
        qn.Model(light_path, **options)


def test_a_missing_device_is_a_device_error(light_path):
    with pytest.raises(qn.DeviceError, match="cuda"):
        qn.Model(light_path, "cuda:63")


def test_load_errors_are_worded_as_check_words_them(light_path, tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(light_path.read_bytes()[:-1000])
    for path in (cut, tmp_path / "absent.gguf"):
        with pytest.raises(qn.ModelFileError) as caught:
            qn.Model(path)
        assert str(caught.value) == diagnosis.diagnose(path)


def test_a_file_cannot_drive_the_terminal(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnosis, "diagnose", lambda path: None)
    path = Draft.random().set("general.architecture", "x\x1b[2J").write(tmp_path / "m.gguf")
    with pytest.raises(qn.ModelFileError, match=r"x\\x1b\[2J"):
        qn.Model(path)


def test_native_warnings_reach_logging(tmp_path, caplog):
    path = make_model(tmp_path / "m.gguf", types={"ffn_gate_inp_shexp": "BF16"})
    with caplog.at_level(logging.WARNING, "qwen3next_ggml"):
        qn.Model(path, "cpu").close()
    assert ["gguf repair" in message for message in caplog.messages] == [True]


def test_ctrl_c_stops_a_load(tmp_path):
    path = make_model(tmp_path / "m.gguf", types={"ffn_gate_inp_shexp": "BF16"})  # gets copied
    progress = Mock(side_effect=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        qn.Model(path, "cpu", progress=progress)
    progress.assert_called_once_with("load", ANY, ANY)


def test_a_path_may_have_any_characters(light_path, tmp_path):
    path = tmp_path / "模型 é.gguf"
    path.write_bytes(light_path.read_bytes())
    qn.Model(path, "cpu").close()
    with pytest.raises(ValueError, match="NUL"):
        qn.Model(f"{path}\0")


def test_a_context_of_zero_is_the_trained_one(model):
    assert model.session(0).n_ctx == model.info.n_ctx_train
    assert model.session().n_ctx == model.n_ctx == 1024


def test_use_after_close(model):
    session, stream = model.session(), model.stream("a", ignore_eos=True)
    next(stream)
    model.close()
    model.close()
    calls = [
        model.session,
        lambda: model.tokenize("a"),
        lambda: model.generate("a"),
        lambda: model.generate_batch(["a"]),
        lambda: model.render_chat([user("a")]),
        lambda: next(stream),
        lambda: session.eval([1]),
        lambda: session.tokens,
        lambda: session.rewind(0),
        lambda: session.stream("a"),
        session.reset,
    ]
    for call in calls:
        with pytest.raises(ValueError, match="closed"):
            call()


def test_a_dropped_model_is_freed_at_once_and_its_sessions_live_on(light_path):
    gc.disable()
    try:
        model = qn.Model(light_path, "cpu", n_ctx=64)
        model.chat([user("a")], max_tokens=2)
        session, native = model.session(), weakref.ref(model._native)
        del model
        assert session.generate("a", max_tokens=2).tokens
        del session
        assert native() is None
    finally:
        gc.enable()


def _resident_bytes():
    with open("/proc/self/statm") as statm:  # noqa: PTH123
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_open_and_close(light_path):
    sizes = []
    for _ in range(110):
        with qn.Model(light_path, "cpu", n_threads=1, n_ctx=256) as model:
            model.generate(random_tokens(4), max_tokens=2)
        sizes.append(_resident_bytes())
    assert min(sizes[-10:]) - max(sizes[:10]) < 4e6


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_too_little_memory_is_a_device_error(light_path):
    script = """
import resource, sys, pytest, qwen3next_ggml as qn
model = qn.Model(sys.argv[1], "cpu", n_threads=1)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
with pytest.raises(qn.DeviceError, match="memory"):
    model.session(2**20, 2**15).eval([1] * 2**20)
model.session(16).eval([1])
"""
    subprocess.run([sys.executable, "-c", script, light_path], check=True)
