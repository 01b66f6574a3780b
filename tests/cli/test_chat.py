import io
import json
import sys
from unittest.mock import Mock

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml._engine.generation import Generation
from qwen3next_ggml.cli import main

from ..server import scripted


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat(light_path, monkeypatch, capsys, tmp_path):
    """Types the lines. Returns the output, and the messages and options of each request."""
    requests, stream = [], qn.Session.stream

    def record(session, messages, **options):
        requests.append(([message["content"] for message in messages], options))
        return stream(session, messages, **options)

    def run(lines, *flags, status=0, terminal=False, endless=True):
        requests.clear()
        if terminal:
            stdin = Terminal("\n".join(lines))
        else:
            data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
            stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)), "ascii")
        monkeypatch.setattr(sys, "stdin", stdin)
        common = ["chat", "-m", str(light_path), "-dev", "cpu", "-t", "1", "-n", "8", "-s", "1"]
        assert main([*common, *["--ignore-eos"] * endless, *flags]) == status
        return capsys.readouterr(), requests[1:]  # the first only checks the flags

    monkeypatch.setattr(qn.Session, "stream", record)
    monkeypatch.chdir(tmp_path)
    return run


def test_a_conversation(chat):
    (out, err), requests = chat(
        ["one", "", "two\\", "lines", "/usr/bin is", "//help", "/exit", "x"]
    )
    history = requests[-1][0]
    assert history[::2] == ["one", "two\nlines", "/usr/bin is", "/help"]
    assert out.startswith("".join(f"{reply}\n" for reply in history[1::2]))
    assert (err.count("reply: 8 tokens"), err.count("cached")) == (4, 3)


def test_reasoning_and_calls_are_shown_as_such(chat, tmp_path):
    model = str(scripted.scripted_model(tmp_path / "scripted.gguf"))
    tools = [{"name": "read_file", "parameters": scripted.SCHEMA}]
    (tmp_path / "tools").write_text(json.dumps(tools))
    flags = ["-m", model, "--tools", "tools", "-n", "99"]
    (out, err), _ = chat(["Hi", "/tool 7"], *flags, endless=False)
    call = f"[tool call] read_file {json.dumps(scripted.ARGUMENTS)}"
    assert out == f"{scripted.ANNOUNCEMENT}\n{call}\n{scripted.ANSWER}\n"
    assert f"[thinking] {scripted.FIRST_THOUGHT}\n" in err
    assert f"[thinking] {scripted.SECOND_THOUGHT}\n" in err


def test_retry_undo_and_clear(chat):
    _, requests = chat(["a", "b", "/retry", "c", "/undo", "/undo", "d", "/clear", "e"])
    assert ["".join(messages[::2]) for messages, _ in requests] == [
        "a",
        "ab",
        "ab",
        "abc",
        "ad",
        "e",
    ]
    assert [options["seed"] for _, options in requests[:4]] == [1, 1, 2, 1]


def test_save_and_load(chat):
    _, first = chat(["a", '/save "my chat"', "b"], "-sys", "Be brief.")
    (_, err), second = chat(["/load my chat", "b"])
    assert second == first[1:]
    assert "cached" in err
    (_, err), _ = chat(["a"], "--prompt-cache", "my chat", status=2)
    assert "would overwrite" in err


@pytest.mark.parametrize("existing", [False, True])
@pytest.mark.parametrize("name", ["c", "./link"])
def test_a_prompt_cache_never_replaces_a_saved_conversation(chat, tmp_path, name, existing):
    (tmp_path / "link").symlink_to("c")
    if existing:
        chat(["x"], "--prompt-cache", "c")
    _, first = chat(["a", f"/save {name}", "b"], "--prompt-cache", "c")
    assert chat(["/load c", "b"])[1] == first[1:]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["-p", "/help"], ["/help"]),
        (["-p", "x", "-cnv"], ["x", "a", "b"]),
        (["-st"], ["a"]),
        (["-f", "-"], ["a\nb"]),
    ],
)
def test_a_single_answer(chat, flags, said):
    assert [messages[-1] for messages, _ in chat(["a", "b"], *flags)[1]] == said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pipe_reads_as_a_file_does(chat, encoding):
    _, requests = chat("café\r\n天气\r\n".encode(encoding))
    assert requests[-1][0][::2] == ["café", "天气"]


def test_a_pipe_in_an_unknown_encoding_is_refused(chat):
    (_, err), requests = chat("café\n".encode("cp1252"), status=2)
    assert "not UTF-8" in err and "0xe9" in err and not requests


def test_a_prompt_cache_changes_no_reply(chat):
    first, second = (chat(["a"], "--prompt-cache", "c")[0] for _ in range(2))
    assert first.out == second.out
    assert "cached" in second.err


def test_template_flags(chat, tmp_path):
    (tmp_path / "tools").write_text('[{"name": "f"}]')
    (tmp_path / "template").write_text("{{ x, tools }}")
    flags = ["--tools", "tools", "--chat-template-file", "template", "-rea", "off"]
    _, [(_, options)] = chat(["a"], *flags, "--chat-template-kwargs", '{"x": 1}')
    expected = {"tools": [{"name": "f"}], "enable_thinking": False, "template_args": {"x": 1}}
    assert options == options | expected | {"chat_template": "{{ x, tools }}"}


def test_ctrl_c_stops_the_reply_and_keeps_what_was_said(chat, monkeypatch):
    accept = Generation.accept

    def interrupt(generation, *arguments):
        if len(generation.tokens) == 5:
            raise KeyboardInterrupt
        return accept(generation, *arguments)

    monkeypatch.setattr(Generation, "accept", interrupt)
    (out, err), requests = chat(["a", "b"], terminal=True)
    said = requests[1][0][1]
    assert said and out.startswith(said + "\n")
    assert err.count("stopped") == 2


def test_ctrl_c_before_the_reply_takes_the_message_back(chat, monkeypatch):
    monkeypatch.setattr(Generation, "accept", Mock(side_effect=KeyboardInterrupt))
    _, requests = chat(["a", "b"], terminal=True)
    assert [messages for messages, _ in requests] == [["a"], ["b"]]


MISTAKES = ["/undo", "/retry", "/load absent", "/save", "/sav x", "/tool 7", "1" * 99]


def test_a_mistake_at_a_terminal_loses_nothing(chat):
    (_, err), requests = chat([*MISTAKES, "a"], "-c", "64", terminal=True)
    assert err.count("error: ") == len(MISTAKES)
    assert requests[-1][0] == ["a"]


def test_a_mistake_ends_a_script(chat):
    assert chat(["/load absent", "a"], status=2)[1] == []


@pytest.mark.parametrize("flags", [["--temp", "-1"], ["--chat-template-kwargs", "[]"]])
def test_a_wrong_flag_fails_before_any_input(chat, flags):
    assert chat([], *flags, status=2)[0].err.startswith("error: ")
