"""A model on disk: its files, their headers, and where each tensor's bytes lie."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from .findings import unusable
from .header import Header, Tensor, Value
from .layout import ARCHITECTURES


@dataclass(frozen=True)
class StoredTensor(Tensor):
    """A tensor and its source. A repair may gather it from pieces, or widen it on the way."""

    path: Path
    extents: tuple[range, ...]  # positions in the file
    stored_type: int

    @property
    def start(self) -> int:
        return self.extents[0].start


@dataclass(frozen=True)
class Shard:
    path: Path
    size: int
    header: Header[StoredTensor]
    packed: bool  # tensors lie back to back in the header's order, as ggml demands


@dataclass(frozen=True)
class ModelFiles:
    shards: tuple[Shard, ...]

    @property
    def header(self) -> Header[StoredTensor]:
        """The first file's header, which has the model's keys."""
        return self.shards[0].header

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return {tensor.name: tensor for shard in self.shards for tensor in shard.header.tensors}

    @cached_property
    def architecture(self) -> str | None:
        return self.header.text("general.architecture")

    @property
    def is_qwen(self) -> bool:
        return self.architecture in ARCHITECTURES

    def key(self, suffix: str) -> str:
        return f"{self.architecture}.{suffix}"

    def edited(
        self, keys: Mapping[str, Value], tensors: Mapping[str, Sequence[StoredTensor]]
    ) -> "ModelFiles":
        """Replace keys and tensors in their places. New keys go after the first file's others."""
        shards: list[Shard] = []
        for shard in self.shards:
            old = shard.header
            own = {key: value for key, value in keys.items() if not shards or key in old.metadata}
            new = [part for tensor in old.tensors for part in tensors.get(tensor.name, [tensor])]
            shards.append(replace(shard, header=Header(old.metadata | own, new, old.version)))
        return ModelFiles(tuple(shards))


def read_chunks(file: BinaryIO, extent: range, chunk_bytes: int) -> Iterator[bytes]:
    for start in extent[::chunk_bytes]:
        size = min(chunk_bytes, extent.stop - start)
        file.seek(start)
        if len(chunk := file.read(size)) < size:
            raise unusable("truncated", f"{file.name} was truncated while it was being read.")
        yield chunk
