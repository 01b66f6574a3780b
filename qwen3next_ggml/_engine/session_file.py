"""The session file. docs/internals/session-file.md specifies it."""

import functools
import json
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.atomic import replacing
from .._native import Model, Sequence, allocate
from ..errors import SessionFileError
from .branch import Branch, check_room
from .checkpoints import Checkpoint, Checkpoints, with_room
from .scheduler import Scheduler

MAGIC = b"QN-STATE"
VERSION = 2
KV_BLOCK = 1024  # tokens

_HEADERS = {1: struct.Struct("<8sI6s6sQQQIII"), 2: struct.Struct("<8sI6s6sQQQIIIQII")}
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
    # Since version 2, and zero without a prediction block:
    block_fingerprint: int = 0
    block_bytes_per_token: int = 0
    hidden_bytes: int = 0

    @property
    def file_bytes(self) -> int:
        tokens = self.n_tokens * (4 + self.kv_bytes_per_token + self.block_bytes_per_token)
        states = (self.n_checkpoints + 1) * (self.state_bytes + self.hidden_bytes)
        index = _HEADERS[self.version].size + self.metadata_bytes + 4 * self.n_checkpoints
        return index + tokens + states + _CHECKSUM.size


class SessionFiles:
    """Saves and loads a branch. It takes the scheduler a block at a time, so steps go on."""

    def __init__(self, model: Model, scheduler: Scheduler, branch: Branch) -> None:
        self._model = model
        self._alone = scheduler.alone
        self._context = scheduler.context
        self._branch = branch

    def save(self, path: Path, metadata: Any) -> None:
        checksum = 0
        try:
            _check_replaceable(path)
            with replacing(path) as file:
                for part in self._parts(json.dumps(metadata).encode()):
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
                file.write(_CHECKSUM.pack(checksum))
        except OSError as error:
            raise SessionFileError(f"{path} cannot be written: {error.strerror}.") from None

    def load(self, path: Path) -> Any:
        """Returns the file's metadata. Nothing changes until the whole file has been read."""
        try:
            if path.exists() and not path.is_file():  # opening a pipe would hang
                raise SessionFileError("is not a file.")
            with path.open("rb") as file:
                header = _verify(file)
                ours = self._alone(self._empty_header)
                if header.version == 1:
                    ours = ours._replace(fingerprint=self._model.fingerprint_v1())
                _check_match(header, ours)
                check_room(header.n_tokens, self._branch.limits.n_ctx)
                metadata, tokens, positions = _read_index(file, header, self._model.info.n_vocab)
                has_block = header[-3:] == ours[-3:]
                self._restore(_Reader(file, header, has_block), tokens, positions)
                return metadata
        except OSError as error:
            raise SessionFileError(f"{path} cannot be read: {error.strerror}.") from None
        except SessionFileError as error:
            raise SessionFileError(f"{path} {error}") from None

    def _empty_header(self) -> _Header:
        k, v = (name.encode().ljust(6, b"\0") for name in self._branch.limits.types)
        state, kv, block, hidden = (
            self._context.part_bytes(self._branch.sequence, part)
            for part in ("state", "kv", "prediction_kv", "hidden")
        )
        model, draft = self._model.fingerprint(), self._model.draft_fingerprint()
        return _Header(MAGIC, VERSION, k, v, model, state, kv, 0, 0, 0, draft, block, hidden)

    def _parts(self, metadata: bytes) -> Iterator[bytes | memoryview]:
        def read(sequence: Sequence, part: str, rows: range = range(0)) -> memoryview:
            return self._alone(lambda: self._context.read(sequence, part, rows)).data

        branch = self._branch
        tokens, checkpoints = branch.tokens, branch.checkpoints
        header = self._alone(self._empty_header)._replace(
            n_tokens=len(tokens), n_checkpoints=len(checkpoints), metadata_bytes=len(metadata)
        )
        yield _HEADERS[VERSION].pack(*header)
        yield metadata
        yield np.array([*tokens, *(checkpoint.position for checkpoint in checkpoints)], "<u4").data
        for rows in _blocks(len(tokens)):
            yield read(branch.sequence, "kv", rows)
            yield read(branch.sequence, "prediction_kv", rows)
        for sequence in (branch.sequence, *(checkpoint.sequence for checkpoint in checkpoints)):
            yield read(sequence, "state")
            yield read(sequence, "hidden")

    def _restore(self, reader: "_Reader", tokens: list[int], positions: list[int]) -> None:
        context, limits = self._context, self._branch.limits

        def write(sequence: Sequence, parts: _Parts, rows: range = range(0)) -> None:
            for part, data in parts.items():
                self._alone(functools.partial(context.write, sequence, part, data, rows))

        sequence = self._alone(lambda: context.open(limits.types))
        self._alone(lambda: context.resize(sequence, len(tokens)))
        for rows in _blocks(len(tokens)):
            write(sequence, reader.rows(len(rows)), rows)
        write(sequence, reader.state())
        checkpoints: Checkpoints = ()
        for position in positions if limits.n_checkpoints else ():
            checkpoints = with_room(checkpoints, limits.n_checkpoints, position)
            earlier = self._alone(lambda: context.fork(sequence, parked=True))
            self._alone(functools.partial(context.resize, earlier, position))
            write(earlier, reader.state())
            checkpoints = (*checkpoints, Checkpoint(position, earlier))
        self._alone(lambda: self._branch.replace(sequence, tokens, checkpoints))


_Parts = dict[str, NDArray[np.uint8]]


class _Reader(NamedTuple):
    """What another prediction block has left is skipped: it would only spoil the drafts."""

    file: BinaryIO
    header: _Header
    has_block: bool

    def rows(self, count: int) -> _Parts:
        trunk = self._read(count * self.header.kv_bytes_per_token)
        block = self._read(count * self.header.block_bytes_per_token)
        return {"kv": trunk, "prediction_kv": block} if self.has_block else {"kv": trunk}

    def state(self) -> _Parts:
        state, hidden = self._read(self.header.state_bytes), self._read(self.header.hidden_bytes)
        return {"state": state, "hidden": hidden} if self.has_block else {"state": state}

    def _read(self, size: int) -> NDArray[np.uint8]:
        data = allocate(size, np.uint8)
        if self.file.readinto(data.data) != size:  # type: ignore[attr-defined]
            raise SessionFileError("changed while it was being read.")
        return data


def _check_replaceable(path: Path) -> None:
    """A slip of the tab key must not cost anyone their model."""
    if path.is_file():
        with path.open("rb") as file:
            if not MAGIC.startswith(file.read(len(MAGIC))):
                raise SessionFileError(
                    f"{path} exists and is not a session file. Choose another name."
                )


def _verify(file: BinaryIO) -> _Header:
    """Checks that the file is whole, and leaves it just past its header."""
    start = file.read(_HEADERS[VERSION].size)
    if not start.startswith(MAGIC):
        raise SessionFileError("is not a session file." if start else "is empty.")
    version = int.from_bytes(start[len(MAGIC) : len(MAGIC) + 4], "little")
    if version > VERSION:
        raise SessionFileError(
            f"has format version {version}, which is newer than {VERSION}. Upgrade qwen3next-ggml."
        )
    if version not in _HEADERS:
        raise _damaged("its header is wrong")
    layout = _HEADERS[version]
    header = _Header(*layout.unpack_from(start.ljust(layout.size, b"\0")))
    size = os.fstat(file.fileno()).st_size
    if size != header.file_bytes:
        raise _damaged(f"it has {size:,} bytes, not {header.file_bytes:,}")
    file.seek(0)
    checksum = 0
    for left in range(size - _CHECKSUM.size, 0, -_READ_BYTES):
        checksum = zlib.crc32(file.read(min(left, _READ_BYTES)), checksum)
    if file.read() != _CHECKSUM.pack(checksum):
        raise _damaged("its checksum is wrong")
    file.seek(layout.size)
    return header


def _check_match(found: _Header, ours: _Header) -> None:
    if (found.fingerprint, found.state_bytes) != (ours.fingerprint, ours.state_bytes):
        raise SessionFileError(
            "is from another model, or another quantisation or RoPE setting of this one."
        )
    if (found.type_k, found.type_v) != (ours.type_k, ours.type_v):
        k, v = (ascii(name.rstrip(b"\0"))[1:] for name in (found.type_k, found.type_v))
        raise SessionFileError(
            f"has another type of KV cache. It needs type_k={k} and type_v={v} (-ctk, -ctv)."
        )
    if found.kv_bytes_per_token != ours.kv_bytes_per_token:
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


def _blocks(n_tokens: int) -> Iterator[range]:
    return (range(n_tokens)[first : first + KV_BLOCK] for first in range(0, n_tokens, KV_BLOCK))


def _damaged(reason: str) -> SessionFileError:
    return SessionFileError(f"is damaged: {reason}. Delete it, and evaluate the text again.")
