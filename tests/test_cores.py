import pytest

from qwen3next_ggml._base.cores import linux_cores

V1 = "sys/fs/cgroup/cpu/cpu.cfs"
ATOMS = "sys/devices/cpu_atom/cpus"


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
    for name, text in (topology | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert linux_cores(set(allowed), tmp_path) == expected


def test_without_a_topology_every_cpu_counts(tmp_path):
    assert linux_cores({0, 1, 2}, tmp_path) == 3
