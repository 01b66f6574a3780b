"""`qwen3next-ggml chat`: a conversation in the terminal."""

import argparse
import contextlib
import importlib
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import Error, SessionFileError
from . import running
from .progress import ProgressBar
from .text import note, read_text

if TYPE_CHECKING:
    from .. import Session

HELP = """\
/retry      answer the last message again
/undo       drop the last message and its reply
/clear      start again
/save FILE  save the conversation, with the model's state
/load FILE  go on with a saved one
/exit       leave (or Ctrl-D)
Ctrl-C stops a reply. End a line with \\ to add another. Start with // to send a /."""


def configure(parser: argparse.ArgumentParser) -> None:
    running.add_arguments(parser)
    group = parser.add_argument_group("chat template")
    system = group.add_mutually_exclusive_group()
    system.add_argument("-sys", "--system-prompt", "--system", metavar="TEXT")
    system.add_argument("-sysf", "--system-prompt-file", metavar="FILE")
    add = group.add_argument
    add(
        "-rea",
        "--reasoning",
        choices=("on", "off", "auto"),
        default="auto",
        help="sets the template's enable_thinking",
    )
    add("--tools", metavar="FILE", help="a JSON list of the tools that the model may call")
    add("--chat-template-kwargs", metavar="JSON", help="an object of further template arguments")
    add(
        "--chat-template-file", metavar="FILE", help="a Jinja template to use instead of the file's"
    )


def run(args: argparse.Namespace) -> int:
    system = read_text(args.system_prompt_file) if args.system_prompt_file else args.system_prompt
    options = running.generation_options(args) | _template_options(args)
    cache = args.prompt_cache
    with (
        ProgressBar() as progress,
        running.open_session(args, progress, checkpoints=True) as session,
    ):
        # A wrong flag should fail now, not after the first message has been typed.
        session.stream([{"role": "user", "content": "Hi"}], system=system, **options).close()
        running.load_cache(session, cache)
        try:
            Chat(session, system, options, progress).loop()
        finally:
            if cache:
                session.save(cache)
    return 0


class Chat:
    def __init__(
        self, session: "Session", system: str | None, options: dict[str, Any], progress: ProgressBar
    ) -> None:
        self._session = session
        self._options = options
        self._progress = progress
        self._system = system
        self._messages: list[dict[str, str]] = []  # the user's and the assistant's, in turn
        self._retries = 0

    def loop(self) -> None:
        """Runs until the input ends. A script's first error ends it too, with that error."""
        interactive = sys.stdin.isatty()
        if interactive:
            _enable_line_editing()
            note("Type a message, or /help.")
        while True:
            try:
                if not self._handle(_read_message(interactive)):
                    return
            except EOFError:
                if interactive:
                    print(file=sys.stderr)
                return
            except KeyboardInterrupt:
                if not interactive:
                    raise
                note("\nLeave with /exit or Ctrl-D.")
            except (Error, ValueError) as error:
                if not interactive:
                    raise
                print(f"error: {error}", file=sys.stderr)

    def _handle(self, line: str) -> bool:
        """Returns whether to go on."""
        # A word, not a path or a comment: "/usr/bin is slow" and "/* a */" are messages.
        command = re.fullmatch(r"/([a-z?]+)(?:\s+(.*?))?\s*", line)
        if not command:
            if line.strip():
                text = line[1:] if re.match(r"//[a-z]", line) else line
                self._retries = 0
                self._answer([*self._messages, {"role": "user", "content": text}])
            return True
        match command.groups():
            case ("exit" | "quit", None):
                return False
            case ("help" | "?", None):
                note(HELP)
            case ("retry" | "undo", None) if not self._messages:
                raise ValueError("there is no message yet")
            case ("retry", None):
                self._retries += 1
                self._answer(self._messages[:-1])
            case ("undo", None):
                del self._messages[-2:]
                note("Dropped the last message and its reply.")
            case ("clear", None):
                self._messages = []
                note("Started again.")
            case ("save" | "load", None):
                raise ValueError(f"/{command[1]} needs a file's name")
            case ("save", name):
                self._session.save(
                    _path(name), {"system": self._system, "messages": self._messages}
                )
                note(f"Saved {len(self._messages)} messages.")
            case ("load", name):
                self._load(_path(name))
            case _:
                raise ValueError(f"{line.strip()!r} is not a command: see /help")
        return True

    def _answer(self, messages: list[dict[str, str]]) -> None:
        options = self._options
        if options["seed"] is not None:  # or a retry would repeat the reply
            options = options | {"seed": (options["seed"] + self._retries) % 2**32}
        stream = self._session.stream(messages, system=self._system, **options)
        if running.print_reply(stream, self._progress, end="\n") or stream.reply.tokens:
            self._messages = [*messages, {"role": "assistant", "content": stream.reply.text}]
        running.print_timings(stream.reply, self._session.n_ctx)

    def _load(self, path: Path) -> None:
        match self._session.load(path):
            case {"system": str() | None as system, "messages": list(messages)}:
                self._system, self._messages = system, messages
                note(f"Loaded {len(messages)} messages.")
            case _:
                raise SessionFileError(f"{path} holds no conversation: /save did not write it.")


def _enable_line_editing() -> None:
    with contextlib.suppress(ImportError):  # Windows consoles edit lines by themselves
        readline = importlib.import_module("readline")
        if "libedit" not in (readline.__doc__ or ""):
            # Python turns this off, and each line of pasted code would be a message of its own.
            readline.parse_and_bind("set enable-bracketed-paste on")


def _read_message(interactive: bool) -> str:
    lines: list[str] = []
    while not lines or lines[-1].endswith("\\"):
        prompt = (". " if lines else "> ") if interactive else ""
        if not sys.stdout.isatty():  # there, `input` would write its prompt among the replies
            print(prompt, end="", file=sys.stderr, flush=True)
            prompt = ""
        lines.append(input(prompt).removesuffix("\r"))
    return "\n".join(line.removesuffix("\\") for line in lines)


def _path(name: str) -> Path:
    path = Path(name.strip("\"'"))
    return Path.home().joinpath(*path.parts[1:]) if path.parts[:1] == ("~",) else path


def _template_options(args: argparse.Namespace) -> dict[str, Any]:
    options: dict[str, Any] = {"enable_thinking": {"on": True, "off": False}.get(args.reasoning)}
    if args.tools:
        options["tools"] = _parse_json(read_text(args.tools), list, args.tools)
    if text := args.chat_template_kwargs:
        options["template_args"] = _parse_json(text, dict, "--chat-template-kwargs")
    if args.chat_template_file:
        options["chat_template"] = read_text(args.chat_template_file)
    return options


def _parse_json(text: str, kind: type, source: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{source} is not JSON: {error}") from None
    if not isinstance(value, kind):
        raise ValueError(f"{source} must be a JSON {'list' if kind is list else 'object'}")
    return value
