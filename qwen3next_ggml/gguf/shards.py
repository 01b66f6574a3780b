"""The names and keys that tie the files of a split model together."""

from pathlib import Path

from gguf.constants import GGUFValueType as Kind

from .header import Value


def shard_paths(path: Path, count: int) -> list[Path]:
    """The files of a set that is called `path`."""
    if count == 1:
        return [path]
    stem = path.name.removesuffix(".gguf")
    return [path.with_name(f"{stem}-{i + 1:05}-of-{count:05}.gguf") for i in range(count)]


def split_keys(index: int, count: int, tensors: int) -> dict[str, Value]:
    return {
        "split.no": Value.of(index, Kind.UINT16),
        "split.count": Value.of(count, Kind.UINT16),
        "split.tensors.count": Value.of(tensors, Kind.INT32),
    }
