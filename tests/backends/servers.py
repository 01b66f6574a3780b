"""ggml's RPC server on this machine, and impostors."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

LOOPBACK = "127.0.0.1"


def free_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def rpc_server(port=None):
    """Yields its endpoint and its process."""
    site = Path(importlib.util.find_spec("llama_cpp").origin).parents[1]
    program = shutil.which("ggml-rpc-server", path=site / "bin")
    if not program:
        pytest.skip("ggml-rpc-server is absent: docs/backends.md says how to install it")
    port = port or free_port()
    libraries = dict.fromkeys(["LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"], str(site / "lib"))
    with subprocess.Popen(
        [program, "-H", LOOPBACK, "-p", str(port), "-t", "1", "-d", "CPU"],
        env=os.environ | libraries,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            while not is_listening(port):
                assert process.poll() is None, "the server did not start"
                time.sleep(0.02)
            yield f"{LOOPBACK}:{port}", process
        finally:
            process.kill()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0


@contextlib.contextmanager
def impostor(reply):
    """Yields the endpoint of a server that sends `reply` and waits; for None it hangs up."""

    def serve():
        for _ in ("an empty call", "a greeting"):
            with contextlib.suppress(OSError), listener.accept()[0] as client:
                if client.recv(4096) and reply is not None:
                    client.sendall(reply)
                    client.recv(4096)

    with socket.create_server((LOOPBACK, 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"{LOOPBACK}:{listener.getsockname()[1]}"
