"""Runs a job for a calling program. Nobody else knows of its output, so none is published."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import dask

from dimred_dask.runs import pace
from dimred_dask.runs.blockwise import BlockwiseJob
from dimred_dask.runs.job import Job, require_unchanged
from dimred_dask.runs.progress import Progress
from dimred_dask.runs.site import TEMPORARY, Caller, Site, Venue
from dimred_dask.storage import results
from dimred_dask.storage.journal import Journal
from dimred_dask.storage.places import Key, Place
from dimred_dask.storage.places.memory import Memory
from dimred_dask.storage.staging import Workspace
from dimred_dask.storage.tables import table_bytes

MOST_HELD_BYTES = 32_000_000  # of an input; beside a larger one, the cost of files is small


class PrivateFolder:
    """It goes with this object, if not before."""

    def __init__(self, in_memory: bool = False) -> None:
        """On disk it lies with Dask's temporary files, which on a cluster can be shared."""
        self.in_memory = in_memory
        self.path: Place = Key(Memory())
        if not in_memory:
            parent = dask.config.get(TEMPORARY, None)
            self._on_disk = tempfile.TemporaryDirectory(prefix="dimred-", dir=parent)
            self.path = Path(self._on_disk.name)

    @classmethod
    def for_job(cls, caller: Caller, job: BlockwiseJob) -> Self:
        is_short = job.seconds < pace.CLUSTER_WORTH_SECONDS
        is_small = table_bytes(job.source.table) < MOST_HELD_BYTES
        return cls(in_memory=caller.client is None and is_short and is_small)

    def __enter__(self) -> Place:
        return self.path

    def __exit__(self, *_: Any) -> None:
        if not self.in_memory:
            self._on_disk.cleanup()


@contextmanager
def planned_for(caller: Caller, job: Job) -> Iterator[tuple[Site, dict[str, Any]]]:
    with Venue(caller, job.staffing) as venue:
        site = venue.site(job.seconds, job.staffing, Progress())
        plan = job.plan(site.capacity) | {"runs_on": site.name}
        if job.refusal:
            raise job.refusal
        yield site, plan


def run_for(caller: Caller, job: Any, result: Place) -> dict[str, Any]:
    """For a job that needs no more than a `Workspace`. Returns the record of `result`."""
    with planned_for(caller, job) as (site, plan), PrivateFolder.for_job(caller, job) as scratch:
        # A lost worker must not repeat a stage, whose files may be gone by then.
        journal = None if site.venue.is_local else Journal(scratch / "journal")
        with site.runner([*job.fingerprints, scratch], journal) as runner:
            entries = job.execute(runner, Workspace(scratch, result))
    require_unchanged(job)
    plan |= entries.pop("plan", {})
    timings = {"timings": site.progress.timings}
    return results.add_record(result, job.description(plan) | entries | timings)
