"""Text from files and to the terminal."""

import codecs
import io
import sys
from pathlib import Path

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(name: str) -> str:
    """A file's text, or standard input's for "-", however an editor saved it.

    One final newline is dropped, as llama.cpp drops it: editors add it unasked.
    """
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    where = "standard input" if name == "-" else name
    encoding = next((codec for mark, codec in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise ValueError(
            f"{where} is not {encoding.upper()}: line {line} has the byte "
            f"{data[error.start]:#04x}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{where} has NUL bytes, so it is binary or UTF-16. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


def use_utf8() -> None:
    """A model writes any character, whatever the locale would have a pipe or a file carry."""
    for stream, encoding in ((sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else encoding, errors="replace")


def note(text: str) -> None:
    """Tells the user something that is no part of the result."""
    dim = sys.stderr.isatty() and sys.platform != "win32"
    print(f"\x1b[2m{text}\x1b[0m" if dim else text, file=sys.stderr)
