"""Text from files and pipes, and to the terminal."""

import argparse
import io
import json
import sys
from typing import Any

from .._base import text


def read_text(name: str) -> str:
    """A file's text, or standard input's for "-".

    One final newline is dropped, as llama.cpp drops it: editors add it unasked.
    """
    where = "standard input" if name == "-" else name
    try:
        content = text.decode(text.read_bytes(name))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _not_text(where, f"line {line}", error) from None
    if "\0" in content:
        raise ValueError(f"{where} has NUL bytes, so it is not text. Save it as UTF-8.")
    return content.removesuffix("\n")


def prepare_input() -> None:
    """Makes `read_line` read a pipe as `read_text` reads a file. Waits for its first bytes."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        piped = isinstance(sys.stdin.buffer, io.BufferedReader) and not sys.stdin.isatty()
        encoding = text.encoding_of(sys.stdin.buffer.peek(4)) if piped else None
        sys.stdin.reconfigure(encoding=encoding, errors="strict", newline=None)


def read_line(prompt: str) -> str:
    if not sys.stdout.isatty():  # there, `input` would write its prompt among the replies
        print(prompt, end="", file=sys.stderr, flush=True)
        prompt = ""
    try:
        return input(prompt)
    except UnicodeDecodeError as error:
        raise _not_text("standard input", "a line", error) from None


def text_argument(value: str) -> str:
    """Python keeps a command line's undecodable bytes as lone surrogates."""
    try:
        value.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError(f"{value!a} is not UTF-8") from None
    return value


def parse_json(content: str, kind: type, source: str) -> Any:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not JSON: {error}") from None
    if not isinstance(value, kind):
        raise ValueError(f"{source} must be a JSON {'list' if kind is list else 'object'}")
    return value


def use_utf8() -> None:
    """A model writes any character, whatever the locale would have a pipe or a file carry."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")


def note(message: str, end: str = "\n") -> None:
    """Tells the user something that is no part of the result."""
    dim = sys.stderr.isatty() and sys.platform != "win32"
    print(f"\x1b[2m{message}\x1b[0m" if dim else message, end=end, file=sys.stderr, flush=True)


def _not_text(source: str, place: str, error: UnicodeDecodeError) -> ValueError:
    return ValueError(
        f"{source} is not {error.encoding.upper()}: {place} has the byte "
        f"{error.object[error.start]:#04x}. Save it as UTF-8."
    )
