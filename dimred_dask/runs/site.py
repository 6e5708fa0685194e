"""Where a job runs. Its capacity is known before anything is started."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import dask

from dimred_dask.cluster.batch.pools import Pools
from dimred_dask.cluster.janitor import Janitor, tended_folder
from dimred_dask.cluster.launcher import quick_imports
from dimred_dask.cluster.resources import Capacity, local_capacity, own_peak_memory, usable_cores
from dimred_dask.cluster.runner import Journal, Runner, thread_runner
from dimred_dask.cluster.seats import Seat, visible_gpus
from dimred_dask.errors import InputError, count_text, size_text
from dimred_dask.runs import pace
from dimred_dask.runs.progress import Progress
from dimred_dask.settings import ClusterSettings
from dimred_dask.storage.places import Place

if TYPE_CHECKING:
    from dimred_dask.cluster.batch.runner import BatchRunner
    from dimred_dask.cluster.joined import JoinedRunner
    from dimred_dask.cluster.workers import ClusterRunner

IN_PROCESS = "this process"
TEMPORARY = "temporary-directory"  # Dask's setting, which on a cluster can be a shared folder


class Staffing(NamedTuple):
    """Of a job that ties tasks to workers."""

    workers: int = 0
    with_gpus: bool = False


NO_STAFF = Staffing()


class Caller(NamedTuple):
    """A program that brings its own Dask client, or else lends its threads."""

    client: Any = None


class Venue(ExitStack):
    """The cluster of one command. Its jobs share it, and the first that needs it starts it."""

    def __init__(self, where: ClusterSettings | Caller, staffing: Staffing = NO_STAFF) -> None:
        """`staffing` covers that of every job."""
        super().__init__()
        self.settings = where if isinstance(where, ClusterSettings) else ClusterSettings()
        self.caller, self.staffing = where if isinstance(where, Caller) else None, staffing
        self._local_runner: ClusterRunner | None = None
        self._batch_runner: BatchRunner | None = None
        self._joined_runner: JoinedRunner | None = None

    @property
    def is_local(self) -> bool:
        """Whether the workers share this machine's disk."""
        return self.settings.is_local and not (self.caller and self.caller.client is not None)

    def site(self, seconds: float, staffing: Staffing, progress: Progress) -> "Site":
        """For a job that would take about so long without workers."""
        if self.settings.is_batch:
            capacity = Pools.of(self.settings).capacity(staffing.with_gpus)
            return Site(self, f"{self.settings.cluster} cluster", capacity, progress, staffing)
        if not self.is_local:
            cluster = self._joined(progress)
            cluster.require_same_release()
            capacity = cluster.capacity()._replace(seats=tuple(cluster.seats(staffing.with_gpus)))
            return Site(self, "joined cluster", capacity, progress, staffing)
        is_small = seconds < pace.CLUSTER_WORTH_SECONDS and staffing.workers <= 1
        if self.caller or (is_small and self.settings == ClusterSettings()):
            threads = None if self.caller else min(usable_cores(), 2)
            name, capacity = IN_PROCESS, local_capacity(ClusterSettings(1, threads))
        else:
            name, capacity = "local cluster", self._local_capacity()
        seats = [
            Seat(f"worker {number}", capacity.threads, self._gpus[number : number + 1])
            for number in range(capacity.workers)
        ]
        return Site(self, name, capacity._replace(seats=tuple(seats)), progress, staffing)

    @contextmanager
    def workers(self, site: "Site", paths: list[Place]) -> Iterator[Runner]:
        """A failure ends the cluster at once, or its tasks would write while the job tidies up."""
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if self.settings.is_batch:
                with self._batch(site).serving(site.progress, paths, *site.staffing) as runner:
                    yield runner
            elif self.is_local:
                yield self._local(site)
            else:
                joined = self._joined(site.progress)
                site.announce()
                joined.require_visible(paths)
                yield joined
            on_failure.pop_all()

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        """For the scratch of work that has no output to keep it in."""
        with self._tended("dimred-") as janitor:
            yield janitor.folder

    @contextmanager
    def _tended(self, prefix: str) -> Iterator[Janitor]:
        default = Path.cwd() if self.settings.is_batch else dask.config.get(TEMPORARY, None)
        parent = self.settings.shared_folder or default
        with ExitStack() as stack:
            try:
                janitor = stack.enter_context(tended_folder(parent, prefix))
            except OSError as error:
                if self.is_local:
                    raise
                raise InputError(
                    f"Cannot make a temporary folder in {parent}: {error.strerror}. "
                    "Give --shared-folder a place that the workers see."
                ) from error
            yield janitor

    @property
    def _gpus(self) -> tuple[str, ...]:
        return visible_gpus() if self.staffing.with_gpus else ()

    def _local_capacity(self) -> Capacity:
        capacity = local_capacity(self.settings)
        wanted = self.staffing.workers + bool(self._gpus)  # one more reads for those with a GPU
        if self.settings.workers is None and capacity.workers < wanted:
            return local_capacity(replace(self.settings, workers=wanted))
        return capacity

    def _local(self, site: "Site") -> "ClusterRunner":
        if self._local_runner is None:
            site.announce()
            with quick_imports():
                from dimred_dask.cluster.local import local_runner

            dashboard = self.settings.dashboard
            self._local_runner = self.enter_context(
                local_runner(site.progress, site.capacity, self._gpus, dashboard=dashboard)
            )
            self._announce_dashboard(site, self._local_runner)
        return self._local_runner

    def _batch(self, site: "Site") -> "BatchRunner":
        if self._batch_runner is None:
            site.announce()
            with quick_imports():
                from dimred_dask.cluster.batch.runner import batch_runner

            janitor = self.enter_context(self._tended(".dimred-workers-"))
            self._batch_runner = self.enter_context(
                batch_runner(site.progress, self.settings, janitor)
            )
            self._announce_dashboard(site, self._batch_runner)
        return self._batch_runner

    def _joined(self, progress: Progress) -> "JoinedRunner":
        from dimred_dask.cluster.joined import JoinedRunner, joined_client

        if self._joined_runner is None:
            client = (
                self.caller.client
                if self.caller
                else self.enter_context(joined_client(self.settings))
            )
            self._joined_runner = JoinedRunner(progress, client)
        return self._joined_runner.for_job(progress)

    def _announce_dashboard(self, site: "Site", runner: "ClusterRunner") -> None:
        if self.settings.dashboard:
            from dimred_dask.cluster.servers import dashboard_link

            site.progress.note(f"dashboard: {dashboard_link(runner.client)}")


Where = ClusterSettings | Caller | Venue


def venue_at(where: Where | None, staffing: Staffing = NO_STAFF) -> AbstractContextManager[Venue]:
    """A venue that is passed in stays open."""
    if isinstance(where, Venue):
        return nullcontext(where)
    return Venue(where or ClusterSettings(), staffing)


class Site(NamedTuple):
    """Where one job runs."""

    venue: Venue
    name: str
    capacity: Capacity
    progress: Progress
    staffing: Staffing

    def announce(self) -> None:
        workers, threads, memory = self.capacity[:3]
        self.progress.note(
            f"{self.name}: {count_text(workers, 'worker')} with "
            f"{count_text(threads, 'thread')} and {size_text(memory)}"
        )

    @contextmanager
    def runner(self, paths: list[Place], journal: Journal | None = None) -> Iterator[Runner]:
        """Workers must see `paths`."""
        with ExitStack() as stack:
            if self.name == IN_PROCESS:
                runner = stack.enter_context(thread_runner(self.progress, self.capacity.threads))
            else:
                runner = stack.enter_context(self.venue.workers(self, paths))
            self.progress.gauge = own_peak_memory if self.name == IN_PROCESS else runner.peak_memory
            stack.callback(setattr, self.progress, "gauge", None)
            yield runner.for_job(self.progress, journal)
