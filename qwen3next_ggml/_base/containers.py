"""What Linux's control groups leave this process of the machine. `root` holds /proc and /sys."""

import re
from collections.abc import Iterator
from pathlib import Path


def cpu_quotas(root: Path) -> Iterator[float]:
    """In cores."""
    for folder in _groups("cpu", root):
        version_1 = [read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        limit = read(folder / "cpu.max").split() or version_1
        if len(limit) == 2 and all(map(str.isdigit, limit)):
            yield int(limit[0]) / int(limit[1])


def available_ram(root: Path = Path("/")) -> int:
    """Bytes that can be had without swapping. Cached files give way, and so count as free."""
    import psutil

    return min([int(psutil.virtual_memory().available), *_unused_ram(root)])


def _unused_ram(root: Path) -> Iterator[int]:
    for folder in _groups("memory", root):
        limit = read(folder / "memory.max") or read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            counts = dict(re.findall(r"^(\w+) (\d+)$", read(folder / "memory.stat"), re.MULTILINE))
            names = ("total_rss", "total_shmem") if "total_rss" in counts else ("anon", "shmem")
            yield max(int(limit) - sum(int(counts.get(name, 0)) for name in names), 0)


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")  # version 1 or 2
            path = Path(group.lstrip("/"))
            yield from (mount / level for level in (path, *path.parents))


def read(path: Path) -> str:
    """Empty if the system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
