"""Streams tensor data from one file to another, in constant memory."""

import contextlib
import os
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
from gguf.constants import GGMLQuantizationType
from gguf.quants import dequantize

from .files import StoredTensor, read_chunks

_BUFFER_BYTES = 1 << 20
_STEP_BYTES = 32 << 20  # between reports of progress, and chances for Ctrl-C


class Copier:
    """Appends to `target`, and calls `advance` with the number of bytes after each step."""

    def __init__(self, source: BinaryIO, target: BinaryIO, advance: Callable[[int], None]) -> None:
        self._source, self._target, self._advance = source, target, advance
        self._written_back = 0

    def copy_tensor(self, tensor: StoredTensor) -> None:
        for extent in tensor.extents:
            if tensor.type == tensor.stored_type:
                self.copy(extent)
            else:
                self._widen(extent, GGMLQuantizationType(tensor.stored_type))

    def copy(self, extent: range) -> None:
        for start in range(0, len(extent), _STEP_BYTES):
            step = extent[start : start + _STEP_BYTES]
            rest = step[self._copy_in_kernel(step) :]
            self._target.writelines(read_chunks(self._source, rest, _BUFFER_BYTES))
            self._start_writing_back()
            self._advance(len(step))

    def _widen(self, extent: range, stored_type: GGMLQuantizationType) -> None:
        for chunk in read_chunks(self._source, extent, _BUFFER_BYTES):
            values = dequantize(np.frombuffer(chunk, np.uint8), stored_type)
            self._advance(self._target.write(values.astype("<f4", copy=False).data))

    def _copy_in_kernel(self, extent: range) -> int:
        """How much the system could copy by itself. A real error recurs in the plain copy."""
        copied = 0
        if hasattr(os, "copy_file_range"):
            self._target.flush()
            files, position = (self._source.fileno(), self._target.fileno()), self._target.tell()
            with contextlib.suppress(OSError):
                copied = os.copy_file_range(*files, len(extent), extent.start, position)
            self._target.seek(position + copied)
        return copied

    def _start_writing_back(self) -> None:
        """Have the disk work while we copy, rather than all at once in the final flush."""
        size = self._target.tell() - self._written_back
        if size >= _STEP_BYTES and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                descriptor = self._target.fileno()
                os.posix_fadvise(descriptor, self._written_back, size, os.POSIX_FADV_DONTNEED)
            self._written_back += size
