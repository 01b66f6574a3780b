"""Finds NaN and infinity in tensor data.

A quantised block can only hold them in its scales, so those are all that is looked at: the scan
runs as fast as the file is read.
"""

import logging
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from .._base.printable import printable
from .files import ModelFiles, StoredTensor, read_chunks
from .findings import Finding, listing
from .storage import Progress
from .tensor_types import TYPES, type_name

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20

Blocks = NDArray[np.uint8]  # [blocks, bytes in a block]
Test = Callable[[Blocks], NDArray[np.bool_]]


def _all_set(mask: int, size: int, first: int = 0, count: int = 1) -> Test:
    """Tests `count` numbers of `size` bytes from byte `first` on. `mask` is their exponent."""

    def test(blocks: Blocks) -> NDArray[np.bool_]:
        start = first % blocks.shape[1]
        numbers = blocks[:, start : start + count * size].view(f"<u{size}")
        found: NDArray[np.bool_] = numbers & mask == mask
        return found

    return test


def _halves(first: int, count: int = 1) -> Test:
    return _all_set(0x7C00, 2, first, count)


_TESTS: dict[str, Test] = {
    "F64": _all_set(0x7FF << 52, 8),
    "BF16": _all_set(0x7F80, 2),
    "F8_E4M3": _all_set(0x7F, 1),
    "MXFP4": _all_set(0xFF, 1),
    "NVFP4": _all_set(0x7F, 1, count=4),
    "Q2_K": _halves(-4, count=2),
    # Its scale is spread over the top four bits of its last four 16-bit words.
    "IQ1_M": _all_set(0x7000_C000 << 32, 8, first=-8),
    **dict.fromkeys(("F32", "Q8_K"), _all_set(0xFF << 23, 4)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q8_1", "Q4_K", "Q5_K"), _halves(0, count=2)),
    **dict.fromkeys(("Q3_K", "Q6_K", "TQ1_0", "TQ2_0"), _halves(-2)),
    **dict.fromkeys(("F16", "Q1_0", "Q2_0", "Q4_0", "Q5_0", "Q8_0", "IQ1_S"), _halves(0)),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), _halves(0)),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS"), _halves(0)),
}
_INTEGERS = ("I8", "I16", "I32", "I64")


def scan(model: ModelFiles, progress: Progress | None) -> Finding | None:
    names = {tensor: type_name(tensor.type) for tensor in model.tensors.values()}
    if skipped := [t.name for t, name in names.items() if name not in (*_TESTS, *_INTEGERS)]:
        log.warning("Not scanned, being of unknown types: %s.", printable(listing(skipped)))
    tensors = [tensor for tensor, name in names.items() if name in _TESTS]
    done, total = 0, sum(tensor.size for tensor in tensors)
    counts: dict[str, int] = {}
    for tensor in tensors:
        for blocks in _blocks(tensor):
            if count := int(np.count_nonzero(_TESTS[names[tensor]](blocks))):
                counts[tensor.name] = counts.get(tensor.name, 0) + count
            done += blocks.size
            if progress:
                progress(done, total)
    if not counts:
        return None
    places = listing([f"{count:,} in {name}" for name, count in counts.items()])
    message = (
        f"Weights or block scales are NaN or infinite, which ruins the output: {places}. "
        "If the file's checksum differs from the published one, download it again; "
        "if not, it was quantised badly, so take another."
    )
    return Finding("not-finite", message, tensors=tuple(counts))


def _blocks(tensor: StoredTensor) -> Iterator[Blocks]:
    size = TYPES[tensor.type].block_bytes
    with tensor.path.open("rb") as file:
        for chunk in read_chunks(file, tensor.extents[0], _CHUNK_BYTES // size * size):
            yield np.frombuffer(chunk, np.uint8).reshape(-1, size)
