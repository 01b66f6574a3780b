"""Reads and validates the header of one file."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gguf.constants import GGUFValueType as Kind

from .cursor import Cursor
from .files import Shard, StoredTensor
from .findings import DOWNLOAD_AGAIN, unusable
from .header import Header, Value
from .identify import SNIFFED_BYTES, require_gguf, require_regular_file
from .storage import format_size
from .tensor_types import TYPES, data_size

MAX_KEYS = 10_000
MAX_TENSORS = 50_000
MAX_RANK = 4
MAX_ALIGNMENT = 1 << 30
MAX_FILE_BYTES = 1 << 44


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: int
    offset: int


def read_shard(path: Path) -> Shard:
    try:
        size = require_regular_file(path)
        with path.open("rb") as file:
            require_gguf(path, file.read(SNIFFED_BYTES))
            return _parse(Cursor(path, file, size))
    except OSError as error:
        raise unusable("unreadable", f"{path} cannot be read: {error.strerror}.") from None


def _parse(cursor: Cursor) -> Shard:
    _, version, tensor_count, key_count = cursor.unpack("<4sIQQ")
    cursor.limit(tensor_count, MAX_TENSORS, "tensors")
    cursor.limit(key_count, MAX_KEYS, "keys")
    header = Header[StoredTensor](_metadata(cursor, key_count), (), version)
    if "general.alignment" in header.metadata:
        _check_alignment(cursor, header.metadata["general.alignment"])
    entries: dict[str, _Entry] = {}
    for _ in range(tensor_count):
        entry = _entry(cursor, header.alignment)
        if entries.setdefault(entry.name, entry) is not entry:
            raise cursor.damaged(f"it has two tensors named {entry.name}")

    data_start = header.aligned(cursor.position)
    extents = _extents(cursor, list(entries.values()), data_start)
    tensors, packed, expected = [], True, 0
    for name, shape, type_, offset in entries.values():
        extent = extents[name]
        tensors.append(StoredTensor(name, shape, type_, len(extent), cursor.path, (extent,), type_))
        packed &= offset == expected
        expected += header.aligned(len(extent))
    return Shard(cursor.path, cursor.size, replace(header, tensors=tensors), packed)


def _metadata(cursor: Cursor, count: int) -> dict[str, Value]:
    metadata = {}
    for _ in range(count):
        key = cursor.name()
        if not key or key in metadata:
            raise cursor.damaged(f"it has the key {key} twice" if key else "a key has no name")
        metadata[key] = cursor.value()
    return metadata


def _check_alignment(cursor: Cursor, value: Value) -> None:
    if value.kind != Kind.UINT32 or value.decode().bit_count() != 1:
        raise cursor.damaged("general.alignment is not a power of two of type uint32")
    cursor.limit(value.decode(), MAX_ALIGNMENT, "bytes of alignment")


def _entry(cursor: Cursor, alignment: int) -> _Entry:
    name = cursor.name()
    (rank,) = cursor.unpack("<I")
    cursor.limit(rank, MAX_RANK, f"dimensions for {name}")
    *shape, type_, offset = cursor.unpack(f"<{rank}QIQ")
    cursor.limit(math.prod(filter(None, shape)), MAX_FILE_BYTES, f"values in {name}")
    cursor.limit(offset, MAX_FILE_BYTES, f"bytes before {name}")
    if offset % alignment:
        raise cursor.damaged(f"the offset of {name} is not a multiple of {alignment}")
    row = shape[0] if shape else 1
    if type_ in TYPES and row % TYPES[type_].block_values:
        raise cursor.damaged(f"{name} has rows of {row}, not whole blocks of {TYPES[type_].name}")
    return _Entry(name, tuple(shape), type_, offset)


def _extents(cursor: Cursor, entries: list[_Entry], data_start: int) -> dict[str, range]:
    """Where each tensor lies. One of a type that we don't know reaches up to the next."""
    entries.sort(key=lambda entry: (entry.offset, 0 not in entry.shape))
    extents, needed = {}, 0
    for index, (name, shape, type_, offset) in enumerate(entries):
        start = data_start + offset
        following = entries[index + 1] if index + 1 < len(entries) else None
        room = following.offset - offset if following else cursor.size - start
        size = data_size(shape, type_) if type_ in TYPES else 0 if 0 in shape else max(room, 1)
        if following and size > room:
            raise cursor.damaged(f"the data of {name} overlaps that of {following.name}")
        extents[name] = range(start, needed := start + size)
    if needed > cursor.size:
        if sum(map(len, extents.values())) + data_start <= cursor.size < start:
            raise cursor.damaged(f"the offset of {name} lies beyond the end of the file")
        has, of = format_size(cursor.size), format_size(needed)
        amount = f"it has {has} of {of}"
        if has == of:
            amount = f"it lacks the last {format_size(needed - cursor.size)} of {of}"
        raise unusable("truncated", f"{cursor.path} is truncated: {amount}. {DOWNLOAD_AGAIN}")
    return extents
