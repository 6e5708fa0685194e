"""The process that local workers are forked from. This module imports nothing heavy.

Started first, it loads the workers' libraries while the driver loads its own.
"""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker

import psutil

WORKER_ENVIRONMENT = {
    # Block tasks use one core each.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    # Fresh memory is slow to touch, so glibc is told to reuse blocks from one shared heap.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@contextmanager
def worker_launcher(modules: Sequence[str]) -> Iterator[None]:
    """On leaving, the launcher and every worker forked from it are gone."""
    resource_tracker.ensure_running()
    before = psutil.Process().children()
    environment = os.environ.copy()
    # Children inherit the mask, so Ctrl-C reaches the driver alone and it ends them in order.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    started: list[psutil.Process] = []
    try:
        try:
            os.environ.update(WORKER_ENVIRONMENT)
            forkserver.set_forkserver_preload(["distributed", *modules])
            forkserver.ensure_running()
            started = [child for child in psutil.Process().children() if child not in before]
        finally:
            for name in WORKER_ENVIRONMENT:
                del os.environ[name]
            os.environ.update(environment)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield
    finally:
        for launcher in started:
            with suppress(psutil.NoSuchProcess):
                for worker in launcher.children():
                    with suppress(psutil.NoSuchProcess):
                        worker.kill()
                launcher.kill()
