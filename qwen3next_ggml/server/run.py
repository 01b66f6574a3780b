"""Listening, and stopping cleanly."""

import asyncio
import gc
import ipaddress
import logging
import socket
import sys
from types import FrameType

import uvicorn

from ..model import Model
from .app import create_app
from .dispatcher import Dispatcher
from .settings import Settings

_log = logging.getLogger("qwen3next_ggml.server")

# How long a thread that renders a prompt may keep the GIL from the worker. Python's own 5 ms are
# four steps on a GPU.
_SWITCH_SECONDS = 0.0002
_GRACE_SECONDS = 3  # for clients that do not read the end of their streams
_IDLE_SECONDS = 120  # longer than clients keep a connection, so that none is closed as they use it


def listen(host: str, port: int, *, loopback_only: bool) -> socket.socket:
    """Clients that connect before `serve` is called wait for it."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
            raise ValueError(
                f"--host {host} opens the server to other machines. Give it an --api-key, or add "
                "--allow-unauthenticated if everyone who can reach it may use it."
            )
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(
            f"cannot listen on {host} port {port}: {error.strerror}. Change --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def serve(
    model: Model,
    settings: Settings,
    listener: socket.socket,
    certificate: str | None = None,
    private_key: str | None = None,
) -> None:
    """Returns after SIGTERM or Ctrl-C."""
    host, port = listener.getsockname()[:2]
    dispatcher = Dispatcher(model, settings)
    config = uvicorn.Config(
        create_app(dispatcher, loopback=ipaddress.ip_address(host).is_loopback),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        ssl_certfile=certificate,
        ssl_keyfile=private_key,
    )
    config.load()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # or each full collection would walk the libraries while every stream waits
    _log.info(
        "Serving %s at %s://%s:%d, with %d tokens of context and %d requests at once.",
        settings.names[0],
        "https" if certificate else "http",
        f"[{host}]" if ":" in host else host,
        port,
        model.n_ctx,
        model.n_parallel,
    )
    with dispatcher.worker:
        asyncio.run(_Server(config, dispatcher).serve([listener]))


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, dispatcher: Dispatcher) -> None:
        super().__init__(config)
        self._dispatcher = dispatcher

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again: stopping is no failure."""
        self.force_exit = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._dispatcher.worker.refuse_all()
        await super().shutdown(sockets)
