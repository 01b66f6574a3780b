import io
import json
import signal
import subprocess
import sys

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.cli import main
from qwen3next_ggml.cli.progress import ProgressBar


@pytest.fixture
def generate(light_path, capsys):
    def run(*flags, status=0):
        common = ["generate", "-m", light_path, "-dev", "cpu", "-t", 1, "-n", 12, "--ignore-eos"]
        assert main(list(map(str, [*common, *flags]))) == status
        return capsys.readouterr()

    return run


def test_the_reference_reply(tiny_path, tiny_reference, capsys):
    with qn.Model(tiny_path) as model:
        prompt, reply = (model.detokenize(tiny_reference[key]) for key in ("prompt", "greedy"))
    assert main(["generate", "-m", str(tiny_path), "-p", prompt, "--temp", "0"]) == 0
    assert capsys.readouterr().out + "<|im_end|>" == reply


def test_stdout_has_the_text_and_nothing_else(generate, model):
    out, err = generate("-p", "abc", "-s", 5, "--temp", 1.5, "--top-k", 9, "--repeat-penalty", 2)
    options = {"seed": 5, "temperature": 1.5, "top_k": 9, "repeat_penalty": 2, "ignore_eos": True}
    assert out == model.generate("abc", max_tokens=12, **options).text
    assert "reply: 12 tokens" in err


def test_a_prompt_from_a_file_or_standard_input(generate, tmp_path, monkeypatch):
    (tmp_path / "p").write_text("abc\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"abc")))
    sources = (["-p", "abc"], ["-f", tmp_path / "p"], ["-f", "-"])
    assert len({generate(*source, "-s", 1).out for source in sources}) == 1


def test_a_prompt_cache(generate, tmp_path):
    flags = ("-p", "1234567890", "--temp", 0, "-ctk", "q8_0", "--prompt-cache", tmp_path / "c")
    first, second = generate(*flags), generate(*flags)
    assert first.out == second.out
    assert "cached" not in first.err
    assert "(9 cached)" in second.err


def test_a_foreign_file_is_not_taken_for_a_cache(generate, tmp_path):
    (tmp_path / "c").write_text("notes")
    assert (
        "not a session file" in generate("-p", "a", "--prompt-cache", tmp_path / "c", status=2).err
    )
    assert (tmp_path / "c").read_text() == "notes"


def test_a_full_context_is_pointed_out(generate):
    assert "raise -c" in generate("-p", "a", "-c", 8).err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-p", ""], "empty"),
        (["-f", "absent.txt"], "absent.txt"),
        (["-p", "a", "-m", "absent.gguf"], "absent.gguf"),
        (["-p", "a", "--top-p", 2], "top_p"),
        (["-p", "123456789", "-c", 4], "context is full"),
        (["-p", "a", "--prompt-cache", "absent/c"], "folder is missing"),
    ],
)
def test_unusable_input(generate, flags, words):
    out, err = generate(*flags, status=2)
    assert not out
    assert err.startswith("error: ") and words in err


def test_a_model_from_the_hub(light_path, monkeypatch, capsys):
    monkeypatch.setattr(qn, "download", {"u/r:F32": light_path}.__getitem__, raising=False)
    monkeypatch.setattr("qwen3next_ggml.gguf.hub.download_draft", {"u/r:F32": None}.__getitem__)
    assert main(["generate", "-hf", "u/r:F32", "-p", "a", "-n", "1"]) == 0
    assert "reply: 1 token" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("ending", ["ctrl-c", "closed pipe"])
def test_it_ends_quietly(light_path, ending):
    flags = ["generate", "-m", light_path, "-dev", "cpu", "-t", "1", "-p", "a", "--ignore-eos"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "qwen3next_ggml", *flags], **pipes) as process:
        process.stdout.read(1)
        if ending == "ctrl-c":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait() == {"ctrl-c": 130, "closed pipe": 141}[ending]
        assert b"rror" not in process.stderr.read()


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(monkeypatch, capsys, terminal):
    monkeypatch.setattr("qwen3next_ggml.cli.progress._DELAY_SECONDS", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with ProgressBar() as bar:
        for done in range(5):
            bar("prompt", done, 4)
    out, err = capsys.readouterr()
    assert (out, "Reading the prompt" in err) == ("", terminal)


def test_devices(capsys):
    assert main(["devices"]) == main(["devices", "--json"]) == 0
    table, _, listing = capsys.readouterr().out.partition("\n[")
    names = [device.name for device in qn.devices()]
    assert [line.split()[0] for line in table.splitlines()[1:]] == names
    assert [device["name"] for device in json.loads("[" + listing)] == names


@pytest.mark.parametrize("prompt", ["-1,2", "-->", "---", "-"])
def test_a_value_may_start_with_a_dash(generate, model, prompt):
    expected = model.generate(prompt, max_tokens=12, temperature=0, ignore_eos=True).text
    assert generate("-p", prompt, "--temp", 0, "-ngl", -1).out == expected
