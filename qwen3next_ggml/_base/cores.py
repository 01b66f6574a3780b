"""How many threads to run by default."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


def default_threads() -> int:
    """The physical cores that this process may use, within its container's CPU quota.

    Threads meet at a barrier after every op, so one that has to share a core stalls all the others.
    """
    if sys.platform == "linux":
        return linux_cores(os.sched_getaffinity(0), Path("/"))
    elif sys.platform == "darwin" and (cores := _performance_cores()):
        return cores
    else:
        import psutil

        return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def linux_cores(allowed: set[int], root: Path) -> int:
    """As `default_threads`, for the CPUs in `allowed` and the /sys and /proc under `root`."""
    cpus = root / "sys/devices/system/cpu"
    cores = {_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed}
    return max(1, int(min([len(cores), *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quotas of this process's control group and of those above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents):
            if controllers:  # version 1
                folder = root / "sys/fs/cgroup/cpu" / level
                limit = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            else:
                limit = _read(root / "sys/fs/cgroup" / level / "cpu.max").split()
            if len(limit) == 2 and all(map(str.isdigit, limit)):
                yield int(limit[0]) / int(limit[1])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _performance_cores() -> int:
    """Apple's efficiency cores would hold up the others. Zero if the system does not say."""
    command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
    try:
        return int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    except (OSError, ValueError, subprocess.CalledProcessError):
        return 0
