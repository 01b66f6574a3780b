"""This process's peak resident size."""

import contextlib
import re
import sys
from pathlib import Path


def reset_peak() -> None:
    """Start from the present size. Only Linux can; elsewhere the peak covers earlier tests too."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    else:
        import resource

        # Linux's ru_maxrss starts from the parent's and cannot be reset.
        with contextlib.suppress(OSError):
            if peak := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes()):
                return int(peak[1]) * 1024
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
