"""Text files, as editors and shells save them."""

import io
import json
import sys
from pathlib import Path


def read_bytes(name: str | Path) -> bytes:
    """A file's bytes, or standard input's for "-"."""
    return sys.stdin.buffer.read() if str(name) == "-" else Path(name).read_bytes()


def encoding_of(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, from a text's first bytes. The codec drops a byte order mark."""
    return json.detect_encoding(start)


def decode(data: bytes, errors: str = "strict") -> str:
    """The text, with every line end as a newline."""
    return io.TextIOWrapper(io.BytesIO(data), encoding_of(data), errors).read()
