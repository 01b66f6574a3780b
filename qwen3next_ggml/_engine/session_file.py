"""The session file. docs/sessions.md specifies it."""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._base.atomic import replacing
from .._native import Context, allocate
from ..errors import SessionFileError
from .checkpoints import State
from .sequence import TokenSequence, check_room

MAGIC = b"QN-STATE"
VERSION = 1
KV_BLOCK = 1024  # tokens

_HEADER = struct.Struct("<8sI6s6sQQQIII")
_CHECKSUM = struct.Struct("<I")
_READ_BYTES = 1 << 20


class _Header(NamedTuple):
    magic: bytes
    version: int
    type_k: bytes
    type_v: bytes
    fingerprint: int
    state_bytes: int
    kv_bytes_per_token: int
    n_tokens: int
    n_checkpoints: int
    metadata_bytes: int

    @classmethod
    def of(cls, context: Context, fingerprint: int) -> "_Header":
        """That of an empty session."""
        k, v = (
            t.encode().ljust(6, b"\0") for t in (context.options.type_k, context.options.type_v)
        )
        sizes = (context.info.state_bytes, context.kv_bytes_per_token)
        return cls(MAGIC, VERSION, k, v, fingerprint, *sizes, 0, 0, 0)

    @property
    def file_bytes(self) -> int:
        tokens = self.n_tokens * (4 + self.kv_bytes_per_token)
        states = self.n_checkpoints * (4 + self.state_bytes) + self.state_bytes
        return _HEADER.size + self.metadata_bytes + tokens + states + _CHECKSUM.size


def save(sequence: TokenSequence, fingerprint: int, path: Path, metadata: Any) -> None:
    checksum = 0
    try:
        _check_replaceable(path)
        with replacing(path) as file:
            for part in _parts(sequence, fingerprint, json.dumps(metadata).encode()):
                file.write(part)
                checksum = zlib.crc32(part, checksum)
            file.write(_CHECKSUM.pack(checksum))
    except OSError as error:
        raise SessionFileError(f"{path} cannot be written: {error.strerror}.") from None


def load(sequence: TokenSequence, fingerprint: int, path: Path) -> Any:
    """Returns the file's metadata. Nothing changes until the whole file has been checked."""
    try:
        if path.exists() and not path.is_file():  # opening a pipe would hang
            raise SessionFileError("is not a file.")
        with path.open("rb") as file:
            header = _verify(file)
            _check_match(header, _Header.of(sequence.context, fingerprint))
            check_room(header.n_tokens, sequence.context.options.n_ctx)
            metadata, tokens, positions = _read_index(file, header, sequence.context.info.n_vocab)
            _restore(file, sequence, tokens, positions)
            return metadata
    except OSError as error:
        raise SessionFileError(f"{path} cannot be read: {error.strerror}.") from None
    except SessionFileError as error:
        raise SessionFileError(f"{path} {error}") from None


def _check_replaceable(path: Path) -> None:
    """A slip of the tab key must not cost anyone their model."""
    if path.is_file():
        with path.open("rb") as file:
            if not MAGIC.startswith(file.read(len(MAGIC))):
                raise SessionFileError(
                    f"{path} exists and is not a session file. Choose another name."
                )


def _parts(
    sequence: TokenSequence, fingerprint: int, metadata: bytes
) -> Iterator[bytes | memoryview]:
    context, tokens, checkpoints = sequence.context, sequence.tokens, sequence.checkpoints.kept
    header = _Header.of(context, fingerprint)._replace(
        n_tokens=len(tokens), n_checkpoints=len(checkpoints), metadata_bytes=len(metadata)
    )
    yield _HEADER.pack(*header)
    yield metadata
    yield np.array([*tokens, *(position for position, _ in checkpoints)], "<u4").data
    for first, count, block in _kv_blocks(context, len(tokens)):
        context.read_kv(sequence.slot, first, count, block)
        yield block.data
    state = allocate(header.state_bytes, np.uint8)
    context.read_state(sequence.slot, state)
    yield state.data
    yield from (state.data for _, state in checkpoints)


def _verify(file: BinaryIO) -> _Header:
    """Checks that the file is whole, and leaves it just past its header."""
    start = file.read(_HEADER.size)
    if not start.startswith(MAGIC):
        raise SessionFileError("is not a session file." if start else "is empty.")
    header = _Header(*_HEADER.unpack(start.ljust(_HEADER.size, b"\0")))
    if header.version > VERSION:
        raise SessionFileError(
            f"has format version {header.version}, which is newer than {VERSION}. "
            "Upgrade qwen3next-ggml."
        )
    size = os.fstat(file.fileno()).st_size
    if size != header.file_bytes:
        raise _damaged(f"it has {size:,} bytes, not {header.file_bytes:,}")
    checksum = zlib.crc32(start)
    for left in range(size - _HEADER.size - _CHECKSUM.size, 0, -_READ_BYTES):
        checksum = zlib.crc32(file.read(min(left, _READ_BYTES)), checksum)
    if file.read() != _CHECKSUM.pack(checksum):
        raise _damaged("its checksum is wrong")
    file.seek(_HEADER.size)
    return header


def _check_match(found: _Header, ours: _Header) -> None:
    if (found.fingerprint, found.state_bytes) != (ours.fingerprint, ours.state_bytes):
        raise SessionFileError("is from another model, or another quantisation of this one.")
    if (found.type_k, found.type_v) != (ours.type_k, ours.type_v):
        k, v = (ascii(name.rstrip(b"\0"))[1:] for name in (found.type_k, found.type_v))
        raise SessionFileError(
            f"has another type of KV cache. It needs type_k={k} and type_v={v} (-ctk, -ctv)."
        )
    if (found.version, found.kv_bytes_per_token) != (ours.version, ours.kv_bytes_per_token):
        raise _damaged("its header is wrong")


def _read_index(file: BinaryIO, header: _Header, n_vocab: int) -> tuple[Any, list[int], list[int]]:
    """The metadata, the tokens and the checkpoints' positions."""
    try:
        metadata = json.loads(file.read(header.metadata_bytes))
    except (ValueError, RecursionError):
        raise _damaged("its metadata is not JSON") from None
    tokens = np.frombuffer(file.read(4 * header.n_tokens), "<u4").tolist()
    positions = np.frombuffer(file.read(4 * header.n_checkpoints), "<u4").tolist()
    if max(tokens, default=0) >= n_vocab:
        raise _damaged("a token is out of range")
    if positions != sorted({position for position in positions if 0 < position <= len(tokens)}):
        raise _damaged("its checkpoints are out of place")
    return metadata, tokens, positions


def _restore(
    file: BinaryIO, sequence: TokenSequence, tokens: list[int], positions: list[int]
) -> None:
    """If this is interrupted, the sequence is empty, or whole but for some checkpoints."""

    def fill(buffer: State) -> None:
        if file.readinto(buffer.data) != buffer.nbytes:  # type: ignore[attr-defined]
            raise SessionFileError("changed while it was being read.")

    context = sequence.context
    state = allocate(context.info.state_bytes, np.uint8)
    sequence.clear()
    for first, count, block in _kv_blocks(context, len(tokens)):
        fill(block)
        context.write_kv(sequence.slot, first, count, block)
    fill(state)
    sequence.tokens.extend(tokens)
    context.write_state(sequence.slot, len(tokens), state)
    for position in positions:
        sequence.checkpoints.add(position, fill)


def _kv_blocks(context: Context, n_tokens: int) -> Iterator[tuple[int, int, State]]:
    """Each block's first token and token count, with room for its rows."""
    buffer = allocate(min(n_tokens, KV_BLOCK) * context.kv_bytes_per_token, np.uint8)
    for first in range(0, n_tokens, KV_BLOCK):
        count = min(KV_BLOCK, n_tokens - first)
        yield first, count, buffer[: count * context.kv_bytes_per_token]


def _damaged(reason: str) -> SessionFileError:
    return SessionFileError(f"is damaged: {reason}. Delete it, and evaluate the text again.")
