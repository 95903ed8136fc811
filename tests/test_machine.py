"""A container's limits, from files laid out as Linux lays out each version of control groups."""

import os

import pytest

from tunespace import machine
from tunespace.measure.pool import default_jobs

MIB = 1 << 20


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Writes the files of a container on a machine with 64 CPUs."""

    def write(memberships, files):
        for name, text in {"memberships": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(machine, "_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    return write


@pytest.mark.parametrize(
    ("memberships", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "10000000 100000"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_cpus_follow_the_tightest_quota(container, memberships, files, cpus):
    container(memberships, files)
    assert machine.usable_cpus() == cpus


@pytest.mark.parametrize(
    ("memberships", "limit", "usage", "statistics"),
    [
        ("0::/", "memory.max", "memory.current", ("memory.stat", "inactive_file")),
        (
            "4:memory:/",
            "memory/memory.limit_in_bytes",
            "memory/memory.usage_in_bytes",
            ("memory/memory.stat", "total_inactive_file"),
        ),
    ],
)
def test_free_memory_is_what_the_limit_leaves_with_the_idle_file_cache(
    container, memberships, limit, usage, statistics
):
    container(memberships, {limit: 300 * MIB, usage: 280 * MIB, statistics[0]: f"anon 1\n{statistics[1]} {30 * MIB}"})
    assert machine.free_memory() == 50 * MIB
    assert default_jobs() == 1


def test_without_limits_the_machine_decides(container):
    container("0::/", {"memory.max": "max", "memory.current": 5, "memory.stat": ""})
    assert machine.free_memory() > 50 * MIB
