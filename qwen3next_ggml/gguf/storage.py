"""Sizes on disk, and whether there is room for them."""

import errno
import shutil
from collections.abc import Callable
from pathlib import Path

# Called with the bytes that are done, and their total.
Progress = Callable[[int, int], None]


def format_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"


def require_space(folder: Path, size: int, advice: str) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        sizes = f"{format_size(size)} is needed in {folder}, which has {format_size(free)} free"
        raise OSError(errno.ENOSPC, f"{sizes}. {advice}")
