"""GGUF files as plain dictionaries of metadata and of encoded tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..gguf.header import Header, Tensor, Value
from ..gguf.reader import read_model
from ..gguf.tensor_types import TYPES, data_size


@dataclass(frozen=True)
class Stored:
    type: int
    rows: NDArray[np.uint8]  # in NumPy's order: [..., bytes in a row]

    @property
    def shape(self) -> tuple[int, ...]:
        """In ggml's order."""
        *outer, row_bytes = self.rows.shape
        block = TYPES[self.type]
        return (row_bytes // block.block_bytes * block.block_values, *outer[::-1])


def map_file(path: Path) -> tuple[Header[Any], dict[str, Stored]]:
    """A model's header, and its tensors mapped into memory."""
    model = read_model(path)
    files = {name: np.memmap(name, mode="r") for name in {t.path for t in model.tensors.values()}}
    tensors = {}
    for name, t in model.tensors.items():
        data = np.asarray(files[t.path][t.start : t.start + t.size])
        tensors[name] = Stored(
            t.type, data.reshape(*t.shape[:0:-1], data_size(t.shape[:1], t.type))
        )
    return model.header, tensors


def write_file(path: Path, metadata: dict[str, Value], tensors: Mapping[str, Stored]) -> Path:
    entries = [Tensor(name, t.shape, t.type, t.rows.size) for name, t in tensors.items()]
    data = [np.ascontiguousarray(t.rows).data for t in tensors.values()]
    with path.open("wb") as file:
        Header(metadata, entries).write(file, lambda index: file.write(data[index]))
    return path
