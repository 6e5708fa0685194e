"""The cores and memory that this process may really use, and the local cluster that fits them."""

import ctypes
import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from dimred_dask.cluster.seats import Seat
from dimred_dask.errors import InputError, size_text
from dimred_dask.settings import ClusterSettings

# Threads share blocks and results for free, but past this many they queue for the interpreter.
MOST_THREADS = 8
THREAD_BYTES = 250_000_000  # a default thread is started for each such share of memory
DRIVER_BYTES = 300_000_000


class Capacity(NamedTuple):
    workers: int
    threads: int  # of each worker
    memory: int  # of each worker
    spare: int  # memory of all workers that may hold blocks between passes
    seats: tuple[Seat, ...] = ()  # for a job that ties tasks to workers
    large: int = 0  # memory of a further worker that takes only a layout or a factorisation


def usable_cores(root: Path = Path("/")) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([cores, *_core_limits(root)])


def usable_memory(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().total, *_memory_limits(root)])


@cache  # looking takes as long as a small fit does
def _core_limits(root: Path) -> list[int]:
    limits = []
    for folder in _cgroups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return limits


@cache
def _memory_limits(root: Path) -> list[int]:
    limits = []
    for folder in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int((folder / name).read_text()))
    return limits


def own_peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def release_freed_memory() -> None:
    """glibc keeps it for small blocks, which is no use to one task with a few huge ones."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def local_capacity(settings: ClusterSettings) -> Capacity:
    cores, installed = usable_cores(), usable_memory()
    memory = max(installed - DRIVER_BYTES, installed // 2)
    workers, threads, limit = settings.workers, settings.threads, settings.memory_limit
    if threads is None:
        threads = cores // (workers or -(-cores // MOST_THREADS))
        threads = max(1, min(threads, (limit or memory // (workers or 1)) // THREAD_BYTES))
    if workers is None:
        workers = max(1, min(cores // threads, memory // (limit or threads * THREAD_BYTES)))
    # A limit above what the machine has would let the plan count on memory that is not there.
    limit = min(limit or memory, memory // workers)
    if limit < THREAD_BYTES // 2 and settings.memory_limit is None:
        raise InputError(
            f"{workers} workers would have {size_text(limit)} of memory each, which is too little. "
            "Start fewer workers, or allow the job more memory."
        )
    spare = min(workers * limit, psutil.virtual_memory().available)
    return Capacity(workers, threads, limit, spare)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors: Slurm and systemd limit nested ones."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(group.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))
