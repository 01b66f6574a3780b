"""Synthetic models: real shapes and weight types with random values, made once and cached."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from ...gguf.layout import Shapes
from ...gguf.shards import shard_paths
from ...gguf.storage import Progress, require_space
from .headers import SYNTHETIC_KEY, plan_headers
from .mixes import MIXES
from .weights import RandomWeights
from .writer import write_files

__all__ = ["DEFAULT_SHAPES", "MIXES", "SHAPES", "SYNTHETIC_KEY", "cache_folder", "synthetic_model"]

_DENSE = Shapes("qwen35", vocab=248_320)
_SPARSE = Shapes("qwen35moe", vocab=248_320, experts=256, experts_used=8)
_LARGE = replace(_SPARSE, heads=32, value_heads=64, expert_width=1024, shared_width=1024)
DEFAULT_SHAPES = "80b"
SHAPES = {
    "0.8b": replace(_DENSE, layers=24, width=1024, heads=8, value_heads=16, dense_width=3584),
    "2b": replace(_DENSE, layers=24, width=2048, heads=8, value_heads=16, dense_width=6144),
    "4b": replace(_DENSE, layers=32, width=2560, kv_heads=4, dense_width=9216),
    "9b": replace(_DENSE, layers=32, width=4096, kv_heads=4, dense_width=12288),
    "27b": replace(
        _DENSE, layers=64, width=5120, heads=24, kv_heads=4, value_heads=48, dense_width=17408
    ),
    "35b": replace(_SPARSE, layers=40),
    "80b": Shapes(),
    "122b": replace(_LARGE, layers=48, width=3072),
    "397b": replace(_LARGE, layers=60, width=4096, experts=512, experts_used=10),
}
MAX_LAYERS = 256
# Raise this when the files' contents change, so that results are never from a stale cache.
_REVISION = 2


def cache_folder() -> Path:
    """$QWEN3NEXT_CACHE, or a folder in the user's cache."""
    if folder := os.environ.get("QWEN3NEXT_CACHE"):
        return Path(folder)
    usual = {"win32": "AppData/Local", "darwin": "Library/Caches"}.get(sys.platform, ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / usual) / "qwen3next-ggml"


def synthetic_model(
    layers: int = 4,
    shapes: str = DEFAULT_SHAPES,
    mix: str = "q4_k_m",
    *,
    prediction_block: bool = False,
    cache: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Path:
    """The path of a synthetic model (its first shard, if it has several), written if it is absent.

    The vocabulary is scaled with the depth, so that the output layer's share of the work is the
    real model's. `progress(done, total)` is called with bytes while the model is written.
    """
    if shapes not in SHAPES:
        raise ValueError(f"shapes must be one of {', '.join(SHAPES)}, not {shapes!r}")
    if mix not in MIXES:
        raise ValueError(f"mix must be one of {', '.join(MIXES)}, not {mix!r}")
    if not 1 <= layers <= MAX_LAYERS:
        raise ValueError(f"a synthetic model has 1 to {MAX_LAYERS} layers, not {layers}")
    real = SHAPES[shapes]
    vocab = 128 * round(real.vocab * layers / real.layers / 128)
    name = f"synthetic-{shapes}-{layers}l-{mix}{'-mtp' if prediction_block else ''}"
    planned = replace(real, layers=layers, vocab=vocab, prediction_block=prediction_block)
    headers = plan_headers(name, planned, MIXES[mix])
    sizes = [header.file_size() for header in headers]

    root = (cache_folder() if cache is None else Path(cache)).absolute()
    folder = root / f"{name}-r{_REVISION}"
    paths = shard_paths(folder / f"{name}.gguf", len(headers))
    if _is_complete(paths, sizes):
        return paths[0]
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if _is_complete(paths, sizes):
            return paths[0]
        partial = Path(f"{folder}.partial")
        for leftover in (folder, partial):
            shutil.rmtree(leftover, ignore_errors=True)
        require_space(root, sum(sizes), "Use fewer layers, or set QWEN3NEXT_CACHE to another disk.")
        partial.mkdir()
        try:
            weights = RandomWeights(layers, MIXES[mix].uneven_routing)
            write_files([partial / path.name for path in paths], headers, weights, progress)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return paths[0]


def _is_complete(paths: Sequence[Path], sizes: list[int]) -> bool:
    return [path.stat().st_size for path in paths if path.is_file()] == sizes
