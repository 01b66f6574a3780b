"""Walks the bytes of a header, refusing every count and length before anything is allocated."""

import struct
from pathlib import Path
from typing import Any, BinaryIO

from gguf.constants import GGUFValueType as Kind

from .findings import DOWNLOAD_AGAIN, UnusableFileError, unusable
from .header import SCALARS, Value, decode_text
from .storage import format_size

# Several times what any published model has, yet walked in well under a second.
MAX_HEADER_BYTES = 100_000_000
MAX_NAME_BYTES = 1024
MAX_STRINGS = 2_000_000
MAX_ARRAYS = 50_000
MAX_NESTING = 16

_WINDOW_BYTES = 1 << 20


class Cursor:
    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self.path, self.size, self.position = path, size, 0
        self._file = file
        self._strings = self._arrays = 0

    def damaged(self, fault: str) -> UnusableFileError:
        return unusable("damaged", f"{self.path} has a damaged header: {fault}. {DOWNLOAD_AGAIN}")

    def limit(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self.damaged(f"it declares {count:,} {what}, and the limit is {limit:,}")

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def name(self) -> str:
        (length,) = self.unpack("<Q")
        self.limit(length, MAX_NAME_BYTES, "bytes in a name")
        return decode_text(self._take(length))

    def value(self) -> Value:
        kind = self._kind()
        start = self.position
        self._skip_values(kind, 1, depth=0)
        size, self.position = self.position - start, start
        return Value(kind, self._take(size))

    def _kind(self) -> Kind:
        (number,) = self.unpack("<I")
        try:
            return Kind(number)
        except ValueError:
            raise self.damaged(f"a value has the unknown type {number}") from None

    def _skip_values(self, kind: Kind, count: int, depth: int) -> None:
        if kind in SCALARS:
            self._skip(count * struct.calcsize(f"<{SCALARS[kind]}"))
        elif kind == Kind.STRING:
            self._skip_strings(count)
        else:
            self._arrays += count
            self.limit(self._arrays, MAX_ARRAYS, "arrays")
            self.limit(depth + 1, MAX_NESTING, "levels of nested arrays")
            for _ in range(count):
                self._skip_values(self._kind(), self.unpack("<Q")[0], depth + 1)

    def _skip_strings(self, count: int) -> None:
        """A vocabulary has 300,000 strings, so this loop decides how long a header takes."""
        self._strings += count
        self.limit(self._strings, MAX_STRINGS, "strings")
        length_at = struct.Struct("<Q").unpack_from
        while count:
            start = self.position
            window = self._take(min(8 * count, _WINDOW_BYTES))
            at, last = 0, len(window) - 8
            while count and at <= last:
                at += 8 + length_at(window, at)[0]
                count -= 1
            self.position = start
            self._skip(at)

    def _skip(self, size: int) -> None:
        self.position += size
        self.limit(self.position, MAX_HEADER_BYTES, "bytes of header")
        if self.position > self.size:
            raise self._truncated()

    def _take(self, size: int) -> bytes:
        self._file.seek(self.position)
        self._skip(size)
        if len(raw := self._file.read(size)) < size:
            raise self._truncated()
        return raw

    def _truncated(self) -> UnusableFileError:
        fault = f"it ends within its header, after {format_size(self.size)}"
        return unusable("truncated", f"{self.path} is truncated: {fault}. {DOWNLOAD_AGAIN}")
