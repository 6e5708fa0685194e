"""The life that every job shares: check, plan, claim the output, compute, publish."""

import hashlib
import json
import platform
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Any

import dimred_dask
from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner
from dimred_dask.errors import DimredError, InputError, is_passing, without_secrets
from dimred_dask.runs.progress import Progress
from dimred_dask.runs.resuming import begin
from dimred_dask.runs.site import Staffing, Where, venue_at
from dimred_dask.settings import RunSettings
from dimred_dask.storage import results
from dimred_dask.storage.inventory import fingerprint
from dimred_dask.storage.places import Place
from dimred_dask.storage.publish import Destination, Staging

DONE, UP_TO_DATE, PLANNED = "done", "up to date", "planned"
KEPT = "the finished stages are kept, and the same command goes on from them"


class Job(ABC):
    """Made from settings, having opened and checked its input."""

    method: str
    settings: dict[str, Any]
    input: dict[str, Any]
    fingerprints: dict[Place, str]  # of everything that the job reads
    protected: list[Place]  # the output must lie apart from these
    members: list[str]  # what it may write
    seconds: float  # that workers could share, very roughly: see `runs.pace`
    staffing = Staffing()
    refusal: InputError | None = None  # why it can be planned but not run
    step: dict[str, str] | None = None  # the job file and the step that it stands for

    @abstractmethod
    def plan(self, capacity: Capacity) -> dict[str, Any]:
        """Choose how to run, or refuse. Returns the choice as it is shown and stored."""

    @abstractmethod
    def execute(self, runner: Runner, staging: Staging) -> dict[str, Any]:
        """Write the arrays. Returns entries for the record: `metrics`, and changes of `plan`."""

    def is_met_by(self, record: dict[str, Any]) -> bool:
        """Whether running would give that result again."""
        return record["identity"] == self.identity and "extension" not in record

    def succeeds(self, record: dict[str, Any]) -> bool:
        """Whether it is meant to take the place of that result, even without `--overwrite`."""
        return bool(self.step) and record.get("step") == self.step and not self.is_met_by(record)

    def description(self, plan: dict[str, Any]) -> dict[str, Any]:
        """How the result's record begins."""
        return {
            "method": self.method,
            "settings": self.shown_settings,
            "input": self.input,
            "plan": plan,
        } | ({"step": self.step} if self.step else {})

    @property
    def shown_settings(self) -> dict[str, Any]:
        return {
            name: without_secrets(value) if isinstance(value, str) else value
            for name, value in self.settings.items()
        }

    @property
    def identity(self) -> dict[str, str]:
        return {
            "command": digest([self.method, self.shown_settings]),
            "input": input_digest(self.fingerprints),
        }


def run_job(
    job: Job,
    output: str | Place,
    run: RunSettings | None = None,
    cluster: Where | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """The result's record, with `status` and `output` added."""
    run, progress = run or RunSettings(), progress or Progress()
    start = time.perf_counter()
    destination = Destination(output, [*job.protected, *job.fingerprints])

    def outcome(status: str, record: dict[str, Any]) -> dict[str, Any]:
        return {"status": status, "output": str(destination.path), **record}

    # While a run is or was at work there, only the lease's holder can tell what OUT holds.
    if not destination.work.exists() and (record := _reusable(job, destination, run)):
        return outcome(UP_TO_DATE, record)
    with venue_at(cluster, job.staffing) as venue:
        site = venue.site(job.seconds, job.staffing, progress)
        plan = job.plan(site.capacity)
        if run.dry_run:
            return outcome(PLANNED, job.description(plan | {"runs_on": site.name}))
        if job.refusal:
            raise job.refusal
        with destination.claim(venue.is_local) as staging:
            if earlier := _reusable(job, destination, run):
                return outcome(UP_TO_DATE, earlier)
            staging.refuse_collisions(job.members)
            plan = begin(job.plan, plan, job.identity, site, staging.work) | {"runs_on": site.name}
            record = job.description(plan)
            paths = [*job.fingerprints, staging.lease.path]
            with site.runner(paths, staging.work.journal) as runner:
                entries = _execute(job, runner, staging)
                record |= entries | {"plan": {**plan, **entries.get("plan", {})}}
                record["peak_worker_memory"] = runner.peak_memory()
            require_unchanged(job)
            record |= {
                "resumed_stages": progress.skipped,
                "stage_memory": progress.memory,
                "identity": job.identity,
                "versions": _versions(),
                "finished": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
                "timings": progress.timings | {"total": round(time.perf_counter() - start, 3)},
            }
            return outcome(DONE, staging.publish(record))


def _execute(job: Job, runner: Runner, staging: Staging) -> dict[str, Any]:
    """Names the two causes that can hide behind any error, and says what can be resumed."""
    is_resumed = not staging.work.journal.is_empty
    try:
        return job.execute(runner, staging)
    except BaseException as error:
        if isinstance(error, Exception):
            require_unchanged(job)
        if is_passing(error):
            with suppress(OSError):
                if not staging.work.journal.is_empty:
                    runner.progress.note(KEPT)
        elif is_resumed and not isinstance(error, DimredError):
            raise DimredError(
                f"The work of an interrupted run could not be used ({error}), and is dropped. "
                "Run the command again."
            ) from error
        raise


def _reusable(job: Job, destination: Destination, run: RunSettings) -> dict[str, Any] | None:
    """The record at OUT if it is this job's. Any other result there needs `--overwrite`."""
    record = destination.record()
    if record is None or run.overwrite or job.succeeds(record):
        return None
    advice = "Pass --overwrite to replace it, or choose another output."
    if record["identity"]["command"] != job.identity["command"]:
        what = "other settings" if record["method"] == job.method else "another command"
        raise InputError(
            f"{destination.path} holds a {record['method']} result made with {what}. {advice}"
        )
    if "extension" in record and not job.is_met_by(record):
        raise InputError(f"{destination.path} holds a result that a job file extended. {advice}")
    if not job.is_met_by(record):
        raise InputError(
            f"{destination.path} holds a result of another input, or of this one before it "
            f"changed. {advice}"
        )
    try:
        results.check_whole(destination.path, record)
    except InputError as error:
        raise InputError(f"{error} {advice}") from None
    return record


def require_unchanged(job: Job) -> None:
    for path, before in job.fingerprints.items():
        if not path.exists() or fingerprint(path) != before:
            raise DimredError(f"{path} changed during the run, so nothing was published.")


def input_digest(fingerprints: dict[Place, str]) -> str:
    return digest([[str(path), mark] for path, mark in fingerprints.items()])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@cache
def _versions() -> dict[str, str]:
    own = {"dimred-dask": dimred_dask.__version__, "python": platform.python_version()}
    return own | {name: version(name) for name in ("numpy", "dask", "zarr")}
