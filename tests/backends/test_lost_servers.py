"""An RPC server that dies or freezes costs only the models that it holds."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml import _native

from ..engines import logits_of, open_model, open_native
from ..models import random_tokens
from .servers import rpc_server

TOKENS = random_tokens(5)

can_freeze = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")


@pytest.fixture
def server():
    with rpc_server() as (endpoint, process):
        process.device, process.port = f"rpc:{endpoint}", int(endpoint.split(":")[1])
        yield process


def kill(server):
    server.kill()
    server.wait()


def test_a_dead_server_costs_only_its_model(server, light_path, model):
    local = logits_of(model, TOKENS)
    with rpc_server() as (endpoint, _):
        devices = [server.device, f"rpc:{endpoint}"]
        with open_model(light_path, devices) as lost, open_model(light_path, devices[1]) as kept:
            expected, before = logits_of(lost, TOKENS), logits_of(kept, TOKENS)
            session = lost.session()
            session.eval(TOKENS)
            kill(server)
            for attempt in (lambda: session.eval([1]), lambda: logits_of(lost, TOKENS)):
                with pytest.raises(qn.DeviceError, match=f"{server.device} hung up"):
                    attempt()
            np.testing.assert_array_equal(logits_of(kept, TOKENS), before)
            with rpc_server(server.port), open_model(light_path, devices) as again:
                np.testing.assert_array_equal(logits_of(again, TOKENS), expected)
    np.testing.assert_array_equal(logits_of(model, TOKENS), local)


def test_a_restart_that_nothing_has_noticed(server, light_path):
    with open_model(light_path, server.device) as old:
        expected = logits_of(old, TOKENS)
        kill(server)
        with rpc_server(server.port), open_model(light_path, server.device) as new:
            np.testing.assert_array_equal(logits_of(new, TOKENS), expected)


@pytest.mark.parametrize("delay", [0.003, 0.02, 0.05])
def test_death_in_the_middle_of_a_step_gives_no_wrong_logits(server, light_path, delay):
    tokens = random_tokens(200)
    with open_model(light_path, server.device) as remote:
        expected = logits_of(remote, tokens)
        threading.Timer(delay, server.kill).start()
        with pytest.raises(qn.DeviceError, match="hung up"):
            for _ in range(10_000):
                assert np.array_equal(logits_of(remote, tokens), expected)


def test_death_during_the_load(server, light_path):
    with pytest.raises(qn.DeviceError, match="hung up"):
        open_native(light_path, server.device, progress=lambda *_: kill(server))


def test_the_delta_rule_alone_notices_too(server):
    with _native.DeltaRule(server.device, "portable", 1) as rule:
        kill(server)
        with pytest.raises(qn.DeviceError, match="hung up"):
            rule.prepare(_native.DeltaShape(1, 4, 1, 1, 32, 32, 1.0))


@can_freeze
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_closing_needs_no_server(server, light_path, fate):
    with open_model(light_path, server.device) as remote:
        remote.session().eval(TOKENS)
        server.send_signal(getattr(signal, fate))
    assert remote._native.closed


@can_freeze
def test_a_frozen_server_times_out(server, light_path, monkeypatch):
    monkeypatch.setenv("QWEN3NEXT_RPC_TIMEOUT", "1")
    with open_model(light_path, server.device) as remote, remote.session() as session:
        session.eval(TOKENS)
        server.send_signal(signal.SIGSTOP)
        with pytest.raises(qn.DeviceError, match="stopped answering"):
            session.eval([1])


@can_freeze
def test_ctrl_c_ends_the_wait_for_a_frozen_server(server, light_path, monkeypatch):
    monkeypatch.setenv("QWEN3NEXT_RPC_TIMEOUT", "10")
    with open_model(light_path, server.device) as remote, remote.session() as session:
        session.eval(TOKENS)
        server.send_signal(signal.SIGSTOP)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            session.eval([1])
        with pytest.raises(qn.DeviceError, match="did not answer after Ctrl-C"):
            logits_of(remote, TOKENS)


@can_freeze
def test_ctrl_c_spares_a_server_that_is_only_slow(server, light_path):
    def interrupt_and_resume():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.3)
        server.send_signal(signal.SIGCONT)

    with open_model(light_path, server.device) as remote:
        expected = logits_of(remote, TOKENS)
        server.send_signal(signal.SIGSTOP)
        threading.Timer(0.3, interrupt_and_resume).start()
        with pytest.raises(KeyboardInterrupt):
            logits_of(remote, TOKENS)
        np.testing.assert_array_equal(logits_of(remote, TOKENS), expected)
