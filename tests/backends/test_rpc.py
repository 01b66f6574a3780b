"""Models split over two RPC servers on this machine."""

import contextlib
import os
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.selftest.agreement import peer_options
from qwen3next_ggml.selftest.device import Q4_K_M, Case

from ..engine.test_accuracy import error
from ..engine.test_ops import assert_right
from ..engines import accuracy_bound, last_report, logits_of, open_model, peer_logits
from ..models import make_model, random_tokens
from ..sessions import assert_close, assert_holds, fresh_logits
from .servers import LOOPBACK, free_port, impostor, rpc_server

stock = pytest.mark.parametrize("stock", ["portable", "chunked"])


@pytest.fixture(scope="module")
def servers():
    with rpc_server() as (first, _), rpc_server() as (second, _):
        yield [first, second]


def split(path, servers, kernels="portable", **options):
    return open_model(path, [f"rpc:{server}" for server in servers], kernels, **options)


def layers_on(model):
    """The number of layers that each device runs."""
    with model.session(8) as session:
        session.eval([1])
        ops = last_report(model)["ops"]
    return {op["device"]: op["calls"] for op in ops if op["name"] == "route"}


# ---- Results ----


@stock
def test_the_accuracy_bound(servers, tiny_path, tiny_reference, stock):
    tokens, expected = tiny_reference["tokens"][:400].tolist(), tiny_reference["logprobs"][:399]
    with split(tiny_path, servers, stock) as model:
        assert len(layers_on(model)) == 2
        options = peer_options(model)
        errors = [error(logits_of(model, tokens, size), tokens, expected) for size in (1, 65, None)]
    assert max(errors) <= accuracy_bound(
        error(peer_logits(tiny_path, tokens, options), tokens, expected), "cpu"
    )


@stock
def test_ops_match_the_reference(servers, stock):
    case = Case("two servers", Q4_K_M, whole_model=True)
    assert_right(case, device=[f"rpc:{server}" for server in servers], kernels=stock)


@stock
def test_checkpoints_and_session_files(servers, light_path, model, tmp_path, stock):
    tokens = random_tokens(140)
    with split(light_path, servers, stock, checkpoint_bytes=1 << 28) as remote:
        with remote.session() as session:
            session.eval(tokens[:70])
            session.eval(tokens[70:])
            session.rewind(75)
            session.save(tmp_path / "s")
            assert_holds(remote, session, tokens[:75])
        with remote.session() as session:
            session.load(tmp_path / "s")
            assert_close(remote, session.eval([7]), fresh_logits(model, [*tokens[:75], 7]))


@stock
def test_batches(servers, light_path, model, stock):
    prompts = [random_tokens(n) for n in (4, 70, 9, 1, 21)]
    options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
    with split(light_path, servers, stock) as remote:
        replies = remote.generate_batch(prompts, n_parallel=3, **options)
    assert [r.tokens for r in replies] == [model.generate(p, **options).tokens for p in prompts]


@pytest.mark.parametrize(("shares", "counts"), [(None, [4, 4]), ([1, 3], [2, 6]), ([0, 1], [0, 8])])
def test_layers_are_split_by_memory_or_as_asked(servers, tmp_path, shares, counts):
    path = make_model(tmp_path / "m.gguf", types="Q8_0", layers=8, attention_interval=1)
    with split(path, servers, tensor_split=shares) as model:
        found = layers_on(model)
    assert [found.get(f"rpc:{server}", 0) for server in servers] == counts


def test_this_machine_can_take_a_share(servers, light_path, model):
    with open_model(light_path, "cpu", rpc=servers[:1], tensor_split=[1, 1]) as shared:
        assert set(layers_on(shared)) == {f"rpc:{servers[0]}", "cpu"}
        assert_close(shared, fresh_logits(shared, [1, 2, 3]), fresh_logits(model, [1, 2, 3]))


# ---- Sharing a server ----


def test_a_session_outlives_other_sessions_and_models(servers, light_path, model):
    tokens = random_tokens(6)
    renamed = [server.replace(LOOPBACK, "localhost") for server in servers]
    with split(light_path, servers) as first, first.session() as session:
        session.eval(tokens[:1])
        session.eval(tokens[1:2])
        fresh_logits(first, tokens)
        session.eval(tokens[2:3])
        with split(light_path, renamed) as second, second.session() as other:
            other.eval(tokens[:1])
            session.eval(tokens[3:4])
            other.eval(random_tokens(100))
            session.eval(tokens[4:5])
        assert_close(first, session.eval(tokens[5:]), fresh_logits(model, tokens))


def test_threads_share_the_servers(servers, light_path, model):
    tokens = random_tokens(12)
    expected = logits_of(model, tokens)
    with split(light_path, servers) as remote, ThreadPoolExecutor(3) as pool:
        for run in pool.map(lambda _: logits_of(remote, tokens, 1), range(9)):
            assert_close(remote, run, expected)


# ---- Servers that cannot serve ----


def assert_unusable(path, endpoint, cause):
    with pytest.raises(qn.DeviceError) as raised:
        qn.Model(path, rpc=[endpoint])
    if "no RPC back end" in str(raised.value):
        pytest.skip("ggml was built without RPC")
    raised.match(f"{endpoint}.*{cause}")


@pytest.mark.parametrize(
    "endpoint",
    [LOOPBACK, ":1", "::1:1"]
    + [f"{LOOPBACK}:{port}" for port in ("", "0", "65536", "-1", "1x", "1:1", " 1", "9" * 20)],
)
def test_a_malformed_endpoint(light_path, endpoint):
    with pytest.raises(ValueError, match="HOST:PORT"):
        qn.Model(light_path, rpc=[endpoint])


def test_no_server(light_path):
    assert_unusable(light_path, f"{LOOPBACK}:{free_port()}", "refused")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (None, "does not speak"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak"),
        (struct.pack("<Q4B24x", 28, 3, 6, 0, 0), r"version 3\.6\.0"),
        (struct.pack("<Q", 28), "does not answer"),
    ],
    ids=["hangs up", "foreign", "old", "falls silent"],
)
def test_an_impostor(light_path, reply, cause):
    with impostor(reply) as endpoint:
        assert_unusable(light_path, endpoint, cause)


def test_a_busy_server_serves_once_it_is_free(servers, light_path):
    host, port = servers[0].split(":")
    with socket.create_connection((host, port)):
        assert_unusable(light_path, servers[0], "one client at a time")
    with split(light_path, servers[:1]) as model:
        assert layers_on(model) == {f"rpc:{servers[0]}": 2}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no list of a process's sockets")
def test_connections_notice_a_machine_that_vanishes(servers, light_path):
    options = []
    with split(light_path, servers[:1]):
        for name in os.listdir("/dev/fd"):  # noqa: PTH208
            with (
                contextlib.suppress(OSError),
                socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as copy,
            ):
                if copy.getpeername() == (LOOPBACK, int(servers[0].split(":")[1])):
                    options.append(copy.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
    assert options and all(options)
