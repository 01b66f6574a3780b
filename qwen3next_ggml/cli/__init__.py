"""The `qwen3next-ggml` command.

Each command is a module here with `configure(parser)` and `run(args) -> int`. Only the one that is
named gets imported, so that none pays for another's dependencies.
"""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence

from ..errors import Error
from .parser import Parser

COMMANDS = {
    "generate": "continue a text",
    "chat": "talk with a model",
    "serve": "serve OpenAI's and Anthropic's APIs",
    "bench": "measure tokens per second",
    "compare": "compare benchmark results",
    "gguf": "check, repair or describe a GGUF file",
    "devices": "list the devices",
    "selftest": "check a device or a model file for wrong results",
}


class _Version(argparse.Action):
    """Looks the version up only when asked, as that would slow every command's start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from .._base.version import version

        print(parser.prog, version())
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0 on success, 1 on findings or a regression, 2 on unusable input."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = Parser(prog="qwen3next-ggml")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = importlib.import_module(f".{name}", __name__)
            module.configure(command)
            command.set_defaults(run=module.run, argv=argv)
    args = parser.parse_args(argv)
    logging.basicConfig(format="%(message)s")
    try:
        return int(args.run(args))
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python's last flush would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
