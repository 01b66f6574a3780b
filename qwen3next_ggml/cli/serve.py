"""`qwen3next-ggml serve`: OpenAI's and Anthropic's APIs over HTTP, with llama-server's flags."""

import argparse
import logging
import os
import ssl

from ..server.settings import HOST, PORT, Settings
from .options import add_model_arguments, open_model
from .progress import ProgressBar
from .reply_options import (
    add_sampling_arguments,
    add_template_arguments,
    sampling_options,
    template_options,
)
from .text import read_text


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_sampling_arguments(parser)
    add_template_arguments(parser)

    add = parser.add_argument_group("server").add_argument
    add("--host", default=HOST, help=f"address to listen on (default: {HOST})")
    add("--port", type=_port, default=PORT, help=f"default: {PORT}; 0: any that is free")
    add("-a", "--alias", metavar="NAME,...", help="the model's names (default: its file's)")
    add("--api-key", metavar="KEY,...", help="demand one of these (default: $LLAMA_API_KEY)")
    add("--api-key-file", metavar="FILE", help="the same, with a key on each line")
    add("--allow-unauthenticated", action="store_true", help="let other machines in without a key")
    add("--allowed-hosts", metavar="NAME,...", help="further names that clients call this server")
    add("--cors-origins", metavar="ORIGIN,...", help="web pages that may use it (default: none)")
    add("--ssl-cert-file", metavar="FILE", help="serve HTTPS with this PEM certificate")
    add("--ssl-key-file", metavar="FILE", help="its private key")
    add(
        "--max-queue",
        type=int,
        default=Settings.max_queue,
        metavar="N",
        help="replies that may wait for a place (default: %(default)s)",
    )
    add(
        "--sse-ping-interval",
        type=float,
        default=Settings.ping_seconds,
        metavar="SECONDS",
        help="longest silence in a stream (default: %(default)s; -1: no limit)",
    )
    add(
        "--no-prefill-assistant",
        action="store_true",
        help="answer after a final message of the assistant's, instead of continuing it",
    )
    add("--metrics", "--prefill-assistant", action="store_true", help=argparse.SUPPRESS)  # always


def run(args: argparse.Namespace) -> int:
    from ..server.run import listen, serve

    keys = _keys(args)
    if args.max_queue < 0:
        raise ValueError(f"--max-queue must be at least 0, not {args.max_queue}")
    _check_certificate(args.ssl_cert_file, args.ssl_key_file)
    defaults = sampling_options(args) | template_options(args)
    logging.getLogger("qwen3next_ggml.server").setLevel(logging.INFO)
    context = {"n_ctx": "auto"} if args.ctx_size is None else {}
    loopback_only = not (keys or args.allow_unauthenticated)
    with (
        listen(args.host, args.port, loopback_only=loopback_only) as listener,
        ProgressBar() as progress,
        open_model(args, progress=progress, **context) as model,
    ):
        progress.close()
        settings = Settings(
            names=_items(args.alias) or [args.hf_repo or model.path.name],
            api_keys=keys,
            allowed_hosts=_items(args.allowed_hosts),
            cors_origins=_items(args.cors_origins),
            max_queue=args.max_queue,
            ping_seconds=args.sse_ping_interval if args.sse_ping_interval > 0 else None,
            prefill=not args.no_prefill_assistant,
            options=defaults,
        )
        serve(model, settings, listener, args.ssl_cert_file, args.ssl_key_file)
    return 0


def _keys(args: argparse.Namespace) -> list[str]:
    """An unset shell variable must not leave the server open."""
    keys = _items(os.environ.get("LLAMA_API_KEY") if args.api_key is None else args.api_key)
    if args.api_key_file is not None:
        lines = map(str.strip, read_text(args.api_key_file).splitlines())
        keys += [line for line in lines if line and not line.startswith("#")]
    if not keys and (args.api_key, args.api_key_file) != (None, None):
        raise ValueError("the API key is empty")
    return keys


def _check_certificate(certificate: str | None, private_key: str | None) -> None:
    """Now, rather than after the model has loaded."""
    if (certificate, private_key) != (None, None):
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate or "", private_key)
        except OSError as error:
            raise ValueError(
                f"--ssl-cert-file and --ssl-key-file must be a PEM certificate and its key: {error}"
            ) from None


def _items(text: str | None) -> list[str]:
    return [item for item in map(str.strip, (text or "").split(",")) if item]


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 65535, not {text!r}")
    return int(text)
