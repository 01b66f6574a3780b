"""How many threads to run by default."""

import os
import subprocess
import sys
from pathlib import Path

from .containers import cpu_quotas, read

# With fewer performance cores, as in thin laptops, most of the throughput is the other cores'.
_ENOUGH_FAST_CORES = 4
# Of the largest capacity. ARM's little cores have under half of it, and its middle ones over 0.7.
_SLOW_CAPACITY = 0.6


def default_threads() -> int:
    """The physical cores that this process may use, within its container's CPU quota.

    Threads meet at a barrier after every op, so one that has to share a core stalls all the others.
    So does one on an efficiency core, and those are left out if there are enough others.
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

    def count(some: set[int]) -> int:
        return len({read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in some})

    fast = count(allowed - _efficiency_cpus(allowed, root))
    cores = fast if fast >= _ENOUGH_FAST_CORES else count(allowed)
    return max(1, int(min([cores, *cpu_quotas(root)])))


def _efficiency_cpus(allowed: set[int], root: Path) -> set[int]:
    """Intel's are listed, as in "16-23,26". Elsewhere the scheduler's capacities tell."""
    if listed := read(root / "sys/devices/cpu_atom/cpus"):
        ranges = [part.split("-") for part in listed.split(",")]
        return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}
    cpus = root / "sys/devices/system/cpu"
    capacities = {cpu: int(read(cpus / f"cpu{cpu}/cpu_capacity") or 1024) for cpu in allowed}
    least = _SLOW_CAPACITY * max(capacities.values(), default=0)
    return {cpu for cpu, capacity in capacities.items() if capacity < least}


def _performance_cores() -> int:
    """Apple's efficiency cores would hold up the others. Zero if the system does not say."""
    command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
    try:
        return int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    except (OSError, ValueError, subprocess.CalledProcessError):
        return 0
