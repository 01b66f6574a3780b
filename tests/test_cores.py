from types import SimpleNamespace

import psutil
import pytest

from qwen3next_ggml._base.containers import available_ram
from qwen3next_ggml._base.cores import linux_cores

V1 = "sys/fs/cgroup/cpu/cpu.cfs"
ATOMS = "sys/devices/cpu_atom/cpus"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def capacities(*each):
    return {f"sys/devices/system/cpu/cpu{i}/cpu_capacity": str(c) for i, c in enumerate(each)}


@pytest.mark.parametrize(
    ("allowed", "files", "expected"),
    [
        (range(16), {}, 8),
        ([0, 8, 1], {}, 2),
        (range(16), {ATOMS: "5-7,13-15"}, 5),
        (range(8), {ATOMS: "6,7"}, 6),
        (range(8), {ATOMS: "2-7"}, 8),
        ([6, 7], {ATOMS: "4-7"}, 2),
        (range(8), capacities(400, 400, 400, 800, 800, 800, 1024, 1024), 5),
        (range(8), capacities(*[400] * 6, 1024, 1024), 8),
        (range(16), {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        (range(16), {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        (range(16), {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (range(16), {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "300 100"}, 3),
        (
            range(16),
            {
                "proc/self/cgroup": "2:cpu,cpuacct:/docker/x",
                f"{V1}_quota_us": "400",
                f"{V1}_period_us": "100",
            },
            4,
        ),
        (
            range(16),
            {"proc/self/cgroup": "2:cpu:/", f"{V1}_quota_us": "-1", f"{V1}_period_us": "100"},
            8,
        ),
    ],
)
def test_physical_cores_within_affinity_and_quota(tmp_path, allowed, files, expected):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    topology = {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    write(tmp_path, topology | files)
    assert linux_cores(set(allowed), tmp_path) == expected


def test_without_a_topology_every_cpu_counts(tmp_path):
    assert linux_cores({0, 1, 2}, tmp_path) == 3


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("", {}, 5000),
        ("0::/", {"memory.max": "max", "memory.stat": "anon 100"}, 5000),
        ("0::/", {"memory.max": "9000", "memory.stat": "anon 100"}, 5000),
        ("0::/", {"memory.max": "1000", "memory.stat": "anon 100\nfile 800\nshmem 50"}, 850),
        ("0::/a/b", {"a/memory.max": "700", "a/b/memory.max": "900"}, 700),
        (
            "4:memory:/docker/x",
            {"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": "total_rss 300"},
            700,
        ),
    ],
)
def test_available_ram_is_within_a_containers_limit(tmp_path, monkeypatch, group, files, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    write(tmp_path, files | {"proc/self/cgroup": group})
    assert available_ram(tmp_path) == expected
