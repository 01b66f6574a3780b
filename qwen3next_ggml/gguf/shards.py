"""The names and keys that tie the files of a split model together."""

import re
from pathlib import Path

from gguf.constants import GGUFValueType as Kind

from .header import Value

INDEX_KEY, COUNT_KEY, TENSORS_KEY = "split.no", "split.count", "split.tensors.count"
MAX_SHARDS = 99_999
SHARD_SUFFIX = re.compile(r"-([0-9]{5})-of-([0-9]{5})\.gguf$")


def shard_paths(path: Path, count: int) -> list[Path]:
    """The files of a set, given its plain name or that of any shard."""
    if count == 1:
        return [path]
    stem = SHARD_SUFFIX.sub(".gguf", path.name).removesuffix(".gguf")
    return [path.with_name(f"{stem}-{i + 1:05}-of-{count:05}.gguf") for i in range(count)]


def split_keys(index: int, count: int, tensors: int) -> dict[str, Value]:
    return {
        INDEX_KEY: Value.of(index, Kind.UINT16),
        COUNT_KEY: Value.of(count, Kind.UINT16),
        TENSORS_KEY: Value.of(tensors, Kind.INT32),
    }
