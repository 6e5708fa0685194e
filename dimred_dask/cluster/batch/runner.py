"""The runner for workers that come from a queue, and may leave at any time."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

import dask.array as da
from dask.delayed import Delayed
from distributed import Client
from distributed.utils import get_ip_interface

from dimred_dask.cluster.batch.fleet import Fleet
from dimred_dask.cluster.batch.pools import LARGE, QUEUE_WAIT
from dimred_dask.cluster.batch.systems import BatchSystem
from dimred_dask.cluster.janitor import Janitor
from dimred_dask.cluster.runner import Progress, deferred
from dimred_dask.cluster.seats import Seat
from dimred_dask.cluster.servers import own_cluster
from dimred_dask.cluster.workers import ClusterRunner, with_whole_worker
from dimred_dask.errors import InputError, count_text
from dimred_dask.settings import ClusterSettings

EARLY_SHARE = 0.4  # of their memory, that the first few workers may fill with blocks


class BatchRunner(ClusterRunner):
    def __init__(self, progress: Progress, client: Client, fleet: Fleet) -> None:
        super().__init__(progress, client, is_own=True)
        self.fleet, self._needs_gpu = fleet, False
        self.patience = fleet.system.settings.queue_wait or QUEUE_WAIT

    @contextmanager
    def serving(
        self, progress: Progress, paths: list[Any], trainers: int = 0, with_gpus: bool = False
    ) -> Iterator[Self]:
        """For one job, from when it has a worker. Ordinary workers stay for the next."""
        fleet, runner = self.fleet, self.for_job(progress)
        fleet.note = progress.note
        fleet.gpu.wanted = fleet.sizes.gpu_workers * with_gpus
        cpu_trainers = 0 if fleet.gpu.wanted else min(trainers, fleet.sizes.most)
        fleet.least = max(fleet.sizes.least, cpu_trainers)
        try:
            with progress.stage("wait in the queue", 1):
                runner.wait_for_workers()
            fleet.briefing.require_visible(paths)  # for the workers that are yet to come
            runner.require_visible(paths)
            yield runner
        finally:
            fleet.gpu.wanted = 0
            fleet.briefing.require_visible([])

    def keep(self, stage: str, array: da.Array) -> da.Array:
        """The plan counts on the memory of workers that may still be in the queue."""
        sizes, present = self.fleet.sizes, len(self.fleet.ordinary.working)
        if present < sizes.least and array.nbytes > EARLY_SHARE * present * sizes.ordinary.memory:
            self.progress.note("too few workers have come to hold the blocks; each pass reads them")
            return array
        return super().keep(stage, array)

    def seats(self, with_gpus: bool) -> list[Seat]:
        self._needs_gpu = with_gpus
        try:
            self.wait_for_workers()
        finally:
            self._needs_gpu = False
        staying = {job.address for job in self.fleet.ordinary.working + self.fleet.gpu.working}
        # Each job has a GPU of its own, though all jobs on a node may know theirs as number 0.
        return [
            seat._replace(gpus=tuple(f"{seat.address}/{gpu}" for gpu in seat.gpus))
            for seat in super().seats(with_gpus)
            if seat.address in staying
        ]

    def _alone(self, function: Callable[..., Any], *arguments: Any) -> Delayed:
        if self.fleet.sizes.large is None:
            return super()._alone(function, *arguments)
        task = deferred(partial(with_whole_worker, function), *arguments)
        self.fleet.holds_large = True
        try:
            return self._persist(task, {LARGE: 1})
        finally:
            self.fleet.holds_large = False
            self.client.sync(self.fleet.release_large)

    def _lacking(self) -> str:
        fleet = self.fleet
        if fleet.failure:
            raise fleet.failure
        if fleet.large.wanted:
            pool = fleet.large
        elif self._needs_gpu and fleet.gpu.wanted:
            pool = fleet.gpu
        else:
            pool = fleet.gpu if fleet.gpu.working else fleet.ordinary
        if pool.working:
            return ""
        lacking = f"a {pool.noun} from the {fleet.system.kind} queue"
        if (queued := pool.queued) and queued[0].state:
            lacking += f" ({count_text(len(queued), 'job')}, the first: {queued[0].state})"
        return lacking

    def _advice(self) -> str:
        failures = (pool.last_failure for pool in self.fleet.pools if pool.failures)
        return next(failures, "Raise --queue-wait, or ask for smaller or shorter jobs.")


@contextmanager
def batch_runner(
    progress: Progress, settings: ClusterSettings, janitor: Janitor
) -> Iterator[BatchRunner]:
    """No job is submitted before `serving`. The janitor cancels them at the end."""
    system, interface = BatchSystem(settings), settings.interface
    system.require_installed()
    with own_cluster(dashboard=settings.dashboard, n_workers=0, host=_address(interface)) as client:
        cluster: Any = client.cluster
        fleet = Fleet(cluster.scheduler, system, janitor, progress.note)
        fleet.briefing.require_visible([])
        fleet.briefing.invite(cluster.scheduler_address, interface, cluster.security)
        client.sync(fleet.start)
        try:
            yield BatchRunner(progress, client, fleet)
        finally:
            client.sync(fleet.stop)


def _address(interface: str | None) -> str:
    """Where the scheduler listens. Given none, Dask picks the address of the default route."""
    if interface:
        try:
            return get_ip_interface(interface)
        except ValueError as error:
            raise InputError(f"Cannot use --interface: {error}") from None
    with suppress(OSError):
        # The nodes of a batch system know each other by name.
        if not (address := socket.gethostbyname(socket.gethostname())).startswith("127."):
            return address
    return ""
