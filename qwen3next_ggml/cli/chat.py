"""`qwen3next-ggml chat`: a conversation in the terminal."""

import argparse
import contextlib
import importlib
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import Error, SessionFileError
from . import running
from .printers import Transcript
from .progress import ProgressBar
from .reply_options import add_template_arguments, sampling_options, template_options
from .text import note, parse_json, prepare_input, read_line, read_text, text_argument

if TYPE_CHECKING:
    from .. import Session

HELP = """\
/retry      answer the last message again
/undo       drop the last message and its reply
/tool TEXT  give the result of the last reply's tool call
/clear      start again
/save FILE  save the conversation, with the model's state
/load FILE  go on with a saved one
/exit       leave (or Ctrl-D)
Ctrl-C stops a reply. End a line with \\ to add another. Start with // to send a /."""


def configure(parser: argparse.ArgumentParser) -> None:
    running.add_arguments(parser, "answer this message, and leave", required=False)
    add_template_arguments(parser)
    group = parser.add_argument_group("conversation")
    add = group.add_mutually_exclusive_group().add_argument
    add("-sys", "--system-prompt", "--system", type=text_argument, metavar="TEXT")
    add("-sysf", "--system-prompt-file", metavar="FILE")
    add = group.add_argument
    add("--tools", metavar="FILE", help="a JSON list of the tools that the model may call")
    add(
        *("-cnv", "--conversation", "-i", "--interactive", "-if", "--interactive-first"),
        action="store_true",
        help="go on after the answer to -p",
    )
    add("-st", "--single-turn", action="store_true", help="leave after the first answer")


def run(args: argparse.Namespace) -> int:
    prompt = running.read_prompt(args)
    system = read_text(args.system_prompt_file) if args.system_prompt_file else args.system_prompt
    options = sampling_options(args) | template_options(args)
    if args.tools:
        options["tools"] = parse_json(read_text(args.tools), list, args.tools)
    with (
        ProgressBar() as progress,
        running.open_session(args, progress, checkpoints=True) as session,
    ):
        # A wrong flag should fail now, not after the first message has been typed.
        session.stream([{"role": "user", "content": "Hi"}], system=system, **options).close()
        with running.prompt_cache(session, args.prompt_cache):
            chat = Chat(session, system, options, progress)
            if prompt is not None:
                finished = chat.say(prompt)
                if args.single_turn or not args.conversation or args.file == "-":
                    return 0 if finished else 130
            chat.loop(args.single_turn)
    return 0


class Chat:
    def __init__(
        self, session: "Session", system: str | None, options: dict[str, Any], progress: ProgressBar
    ) -> None:
        self._session = session
        self._options = options
        self._progress = progress
        self._system = system
        self._messages: list[dict[str, Any]] = []  # the assistant's are every second one
        self._retries = 0

    def say(self, text: str, role: str = "user") -> bool:
        """Prints the answer to a message. Returns False if Ctrl-C stopped it."""
        self._retries = 0
        return self._answer([*self._messages, {"role": role, "content": text}])

    def loop(self, single_turn: bool) -> None:
        """Runs until the input ends. A script's first error ends it too, with that error."""
        prepare_input()
        interactive = sys.stdin.isatty()
        if interactive:
            _enable_line_editing()
            note("Type a message, or /help.")
        while not (single_turn and self._messages):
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
                self.say(line[1:] if re.match(r"//[a-z]", line) else line)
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
            case ("tool", text):
                if not (self._messages and self._messages[-1].get("tool_calls")):
                    raise ValueError("the last reply called no tool")
                self.say(text or "", role="tool")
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

    def _answer(self, messages: list[dict[str, Any]]) -> bool:
        options = self._options
        if "seed" in options:  # or a retry would repeat the reply
            options = options | {"seed": (options["seed"] + self._retries) % 2**32}
        stream = self._session.stream(messages, system=self._system, **options)
        finished = running.print_reply(stream, self._progress, Transcript())
        if finished or stream.reply.tokens:
            self._messages = [*messages, stream.reply.message]
        running.print_timings(stream.reply, self._session.n_ctx)
        return finished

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
        lines.append(read_line((". " if lines else "> ") if interactive else ""))
    return "\n".join(line.removesuffix("\\") for line in lines)


def _path(name: str) -> Path:
    path = Path(name.strip("\"'"))
    return Path.home().joinpath(*path.parts[1:]) if path.parts[:1] == ("~",) else path
