"""A GGUF header in memory, and its encoding.

Values stay as the bytes that the file had, so that whatever is read can be written back exactly.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, Generic, TypeVar, cast

from gguf.constants import GGUF_DEFAULT_ALIGNMENT, GGUF_VERSION
from gguf.constants import GGUFValueType as Kind

MAGIC = b"GGUF"
SCALARS = {
    Kind.UINT8: "B",
    Kind.INT8: "b",
    Kind.UINT16: "H",
    Kind.INT16: "h",
    Kind.UINT32: "I",
    Kind.INT32: "i",
    Kind.UINT64: "Q",
    Kind.INT64: "q",
    Kind.FLOAT32: "f",
    Kind.FLOAT64: "d",
    Kind.BOOL: "?",
}
_INTEGERS = set(SCALARS) - {Kind.FLOAT32, Kind.FLOAT64, Kind.BOOL}
_MAX_SETTING_BYTES = 1 << 16
_USUAL_KINDS = {bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32, str: Kind.STRING}


def decode_text(raw: bytes) -> str:
    """Bytes that are not UTF-8 become lone surrogates, which encode back to the same bytes."""
    return raw.decode("utf-8", "surrogateescape")


def _encode_text(text: str) -> bytes:
    raw = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(raw)) + raw


def _decode(kind: Kind, count: int, raw: bytes, at: int) -> tuple[list[Any], int]:
    """`count` values from `raw[at:]`, and where they end."""
    if kind in SCALARS:
        layout = struct.Struct(f"<{count}{SCALARS[kind]}")
        return list(layout.unpack_from(raw, at)), at + layout.size
    values: list[Any] = []
    if kind == Kind.STRING:  # a vocabulary's worth, for every check
        length_at = struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = at + 8
            at = start + length_at(raw, at)[0]
            values.append(decode_text(raw[start:at]))
        return values, at
    for _ in range(count):
        item_kind, length = struct.unpack_from("<IQ", raw, at)
        items, at = _decode(Kind(item_kind), length, raw, at + 12)
        values.append(items)
    return values, at


@dataclass(frozen=True)
class Value:
    """The value of a metadata key."""

    kind: Kind
    raw: bytes

    @classmethod
    def of(cls, value: Any, kind: Kind | None = None) -> "Value":
        """Encode a scalar, a string or a flat list; `kind` is that of the scalar or the items."""
        items = value if isinstance(value, list) else [value]
        kind = _USUAL_KINDS[type(items[0])] if kind is None else kind
        if kind == Kind.STRING:
            raw = b"".join(map(_encode_text, items))
        else:
            raw = struct.pack(f"<{len(items)}{SCALARS[kind]}", *items)
        if isinstance(value, list):
            return cls(Kind.ARRAY, struct.pack("<IQ", kind, len(items)) + raw)
        return cls(kind, raw)

    @property
    def item_kind(self) -> Kind:
        """The kind of an array's items, or of the value itself."""
        return Kind(struct.unpack_from("<I", self.raw)[0]) if self.kind == Kind.ARRAY else self.kind

    @property
    def length(self) -> int | None:
        """An array's length, or None for any other value."""
        return struct.unpack_from("<Q", self.raw, 4)[0] if self.kind == Kind.ARRAY else None

    def decode(self) -> Any:
        return _decode(self.kind, 1, self.raw, 0)[0][0]


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # in ggml's order: the length of a row comes first
    type: int
    size: int  # in bytes


TensorT = TypeVar("TensorT", bound=Tensor, covariant=True)


@dataclass(frozen=True)
class Header(Generic[TensorT]):
    """What one file declares. Its tensors' data follows in the same order, back to back."""

    metadata: dict[str, Value]
    tensors: Sequence[TensorT]
    version: int = GGUF_VERSION

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata[key].decode() if key in self.metadata else default

    # A file can give any key any type, so these three return None for what they don't expect.

    def integer(self, key: str) -> int | None:
        return cast("int | None", self._typed(key, _INTEGERS, array=False))

    def integers(self, key: str) -> list[int] | None:
        return cast("list[int] | None", self._typed(key, _INTEGERS | {Kind.BOOL}, array=True))

    def text(self, key: str) -> str | None:
        return cast("str | None", self._typed(key, {Kind.STRING}, array=False))

    def _typed(self, key: str, kinds: set[Kind], array: bool) -> Any:
        value = self.metadata.get(key)
        if value is None or len(value.raw) > _MAX_SETTING_BYTES:
            return None
        fits = value.item_kind in kinds and (value.kind == Kind.ARRAY) == array
        return value.decode() if fits else None

    @cached_property
    def alignment(self) -> int:
        return int(self.get("general.alignment", GGUF_DEFAULT_ALIGNMENT))

    def aligned(self, size: int) -> int:
        return size + -size % self.alignment

    def file_size(self) -> int:
        sizes = [sum(map(len, self._encode())), *(tensor.size for tensor in self.tensors)]
        return sum(map(self.aligned, sizes))

    def write(self, file: BinaryIO, write_data: Callable[[int], object]) -> None:
        """Write a whole GGUF to an empty file. `write_data(i)` appends tensor i's bytes to it."""
        file.writelines(self._encode())
        for index in range(len(self.tensors)):
            file.seek(self.aligned(file.tell()))
            write_data(index)
        file.truncate(self.aligned(file.tell()))

    def _encode(self) -> list[bytes]:
        parts = [MAGIC, struct.pack("<IQQ", self.version, len(self.tensors), len(self.metadata))]
        for key, value in self.metadata.items():
            parts += [_encode_text(key), struct.pack("<I", value.kind), value.raw]
        offset = 0
        for tensor in self.tensors:
            rank = len(tensor.shape)
            parts.append(_encode_text(tensor.name))
            parts.append(struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, tensor.type, offset))
            offset += self.aligned(tensor.size)
        return parts
