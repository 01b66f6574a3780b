"""Who is let in, the limits, and clients that leave, stall or wait."""

import contextlib
import json
import socket

import pytest

from qwen3next_ggml.cli import main

from .running import PATIENCE, Server, frames

TEXT = "/v1/completions"
ENDLESS = {"prompt": "a", "stream": True}
SHORT = {"prompt": "a", "max_tokens": 2}
HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "stream": True}
PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def narrow(scripted_path):
    """With keys, one place and a queue of one. An endless reply there takes minutes."""
    flags = ["--api-key", "first,second", "--cors-origins", PAGE, "--allowed-hosts", "box.test"]
    flags += ["-np", "1", "--max-queue", "1", "--sse-ping-interval", "0.05", "-c", "200000"]
    with Server(scripted_path, scripted_path.with_name("narrow.log"), *flags) as server:
        server.headers = {"Authorization": "Bearer second"}
        yield server


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"Origin": PAGE}, f"--cors-origins {PAGE}"),
        ({"Origin": "null"}, "--cors-origins"),
        ({"Host": "box.test:9931"}, "--allowed-hosts box.test"),
        ({"Host": "localhost.box.test"}, "--allowed-hosts"),
        ({"Host": "127.0.0.1.box.test"}, "--allowed-hosts"),
    ],
)
def test_other_pages_are_refused_with_the_flag_that_admits_them(server, headers, flag):
    with server.open(TEXT, SHORT, headers) as response:
        assert response.status == 403
        assert flag in json.load(response)["error"]["message"]
        assert not response.getheader("access-control-allow-origin")


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:9931", "[::1]:9931"])
def test_this_machines_names_are_let_in(server, host):
    assert server.ask("/health", headers={"Host": host})[0] == 200


def test_flags_admit_only_the_page_and_host_that_they_name(narrow):
    preflight = {"Origin": PAGE, "Access-Control-Request-Method": "POST", "Authorization": ""}
    with narrow.open(TEXT, headers=preflight, method="OPTIONS") as response:
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, PAGE)
    assert narrow.ask(TEXT, SHORT, {"Origin": PAGE, "Host": "box.test:80"})[0] == 200
    assert narrow.ask(TEXT, SHORT, {"Origin": PAGE + "0"})[0] == 403


def test_everything_but_health_needs_a_key(narrow):
    for wrong in ("", "Bearer", "Bearer third", "Bearer é", "first"):
        for path, body in (TEXT, SHORT), ("/v1/messages", HI), ("/metrics", None), ("/props", None):
            status, answer = narrow.ask(path, body, {"Authorization": wrong})
            assert (status, answer["error"]["type"]) == (401, "authentication_error")
    assert narrow.ask("/health", headers={"Authorization": ""})[0] == 200
    assert narrow.ask(TEXT, SHORT, {"Authorization": "", "x-api-key": "first"})[0] == 200


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--host", "0.0.0.0"], "--allow-unauthenticated"), (["--api-key", ""], "empty")],
)
def test_it_does_not_start_open_to_others_by_accident(flags, message, capsys):
    assert main(["serve", "-m", "unread.gguf", "--port", "0", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_reported_before_the_model_is_read(server, capsys):
    assert main(["serve", "-m", "unread.gguf", "--port", str(server.port)]) == 2
    assert "--port" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not JSON"),
        (b"\xff{", "not JSON"),
        (b"[]", "object"),
        (b'{"temperature": NaN}', "finite"),
        (b'{"temperature": 1e999}', "finite"),
        (b'{"x":' * 65 + b"1" + b"}" * 65, "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=range(7),
)
def test_a_bad_body_is_a_400(server, body, message):
    status, answer = server.ask(TEXT, body)
    assert status == 400
    assert message in answer["error"]["message"]


def test_a_large_body_is_refused_whether_it_is_announced_or_not(server):
    assert server.ask(TEXT, b"", {"Content-Length": str(1 << 30)})[0] == 413
    assert server.ask(TEXT, iter([b" " * (1 << 20)] * 17))[0] == 413


def test_a_full_queue_is_a_429_and_leaving_frees_a_place(narrow):
    with narrow.open(TEXT, ENDLESS) as running:
        next(frames(running))
        with narrow.open(TEXT, ENDLESS):
            narrow.wait_for_requests(running=1, waiting=1)
            with narrow.open(TEXT, SHORT) as refused:
                assert (refused.status, refused.getheader("retry-after")) == (429, "1")
        narrow.wait_for_requests(running=1)
    assert narrow.ok(TEXT, SHORT)["choices"][0]["text"] == "bc"
    narrow.wait_for_requests(running=0)


def test_leaving_frees_the_place_of_a_request_that_does_not_stream(narrow):
    body = json.dumps({"prompt": "a"})
    head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nx-api-key: first\r\n"
    with socket.create_connection(("127.0.0.1", narrow.port)) as client:
        client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        narrow.wait_for_requests(running=1)
    narrow.wait_for_requests(running=0)
    assert f"{TEXT} 499" in narrow.log.read_text()


def test_a_client_that_does_not_read_holds_nobody_up(narrow):
    # Some 10 MB, more than the sockets' buffers take.
    large = HI | {"max_tokens": 600, "ignore_eos": True, "logprobs": True, "top_logprobs": 256}
    with narrow.open("/v1/chat/completions", large) as unread:
        assert narrow.ok(TEXT, SHORT)["choices"][0]["text"] == "bc"
        narrow.wait_for_requests(running=0)
        assert list(frames(unread))[-1]["timings"]["predicted_n"] == 600


@pytest.mark.parametrize(
    ("path", "is_ping"),
    [
        ("/v1/chat/completions", lambda frame: frame["choices"][0]["delta"] == {}),
        ("/v1/responses", lambda frame: frame["type"] == "response.in_progress"),
        ("/v1/messages", lambda frame: frame == {"type": "ping"}),
    ],
)
def test_a_stream_that_waits_is_kept_alive(narrow, path, is_ping):
    with narrow.open(TEXT, ENDLESS) as running:
        next(frames(running))
        with narrow.open(path, HI) as waiting:
            stream = frames(waiting)
            _opening, *pings = (next(stream) for _ in range(4))
            assert all(map(is_ping, pings))
    narrow.wait_for_requests(running=0)


def test_sigterm_ends_open_streams_and_the_log_has_no_prompt(scripted_path, tmp_path):
    secret = [{"role": "user", "content": "SECRET"}, {"role": "assistant", "content": "a"}]
    body = HI | {"messages": secret, "input": secret}
    paths = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
    with (
        Server(scripted_path, tmp_path / "log", "-c", "200000") as server,
        contextlib.ExitStack() as stack,
    ):
        assert server.ask(paths[0], {"messages": [{"role": "SECRET"}], "stop": 1})[0] == 400
        streams = [stack.enter_context(server.open(path, body)) for path in paths]
        server.wait_for_requests(running=3)
        server.process.terminate()
        chat, responses, messages = (stream.read() for stream in streams)  # raises if cut off
        assert server.process.wait(PATIENCE) == 0
    assert b"shutting down" in chat
    assert chat.endswith(b"data: [DONE]\n\n")
    assert b"event: response.failed" in responses
    assert b"event: error" in messages
    assert "SECRET" not in server.log.read_text()
    assert "Traceback" not in server.log.read_text()
