import os

import pytest

from dimred_dask.cluster import resources
from dimred_dask.errors import InputError
from dimred_dask.settings import ClusterSettings

GB = 10**9


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/slurm/job/step\n",
            "sys/fs/cgroup/slurm/job/step/memory.max": "max\n",
            "sys/fs/cgroup/slurm/job/step/cpu.max": "max 100000\n",
            "sys/fs/cgroup/slurm/job/memory.max": "700000000\n",
            "sys/fs/cgroup/slurm/cpu.max": "250000 100000\n",
        },
        {
            "proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/unmounted\n",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "700000000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_nested_cgroups_and_affinity(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resources.usable_memory(tmp_path) == 700_000_000
    for allowed, expected in ((16, 3), (2, 2)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, n=allowed: range(n), raising=False)
        assert resources.usable_cores(tmp_path) == expected


@pytest.fixture
def machine(monkeypatch):
    def pretend(cores, memory):
        monkeypatch.setattr(resources, "usable_cores", lambda: cores)
        monkeypatch.setattr(resources, "usable_memory", lambda: memory + resources.DRIVER_BYTES)

    return pretend


@pytest.mark.parametrize(
    ("cores", "memory", "options", "expected"),
    [
        (2, 8 * GB, {}, (1, 2, 8 * GB)),
        (64, 256 * GB, {}, (8, 8, 32 * GB)),
        (64, 1 * GB, {}, (1, 4, 1 * GB)),
        (2, 8 * GB, {"workers": 2}, (2, 1, 4 * GB)),
        (8, 8 * GB, {"threads": 2}, (4, 2, 2 * GB)),
        (8, 8 * GB, {"memory_limit": "500MB"}, (4, 2, GB // 2)),
        (2, 8 * GB, {"memory_limit": "64GB"}, (1, 2, 8 * GB)),
    ],
)
def test_local_cluster_shape(machine, cores, memory, options, expected):
    machine(cores, memory)
    assert resources.local_capacity(ClusterSettings(**options))[:3] == expected


def test_too_many_workers(machine):
    machine(2, GB)
    with pytest.raises(InputError, match="fewer workers"):
        resources.local_capacity(ClusterSettings(workers=100))
