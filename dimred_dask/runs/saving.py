"""The job that publishes what a calling program has fitted."""

import uuid
from collections.abc import Callable
from typing import Any

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner
from dimred_dask.runs.job import Job
from dimred_dask.storage.places import Place, listing, write_whole
from dimred_dask.storage.publish import Staging


class SaveJob(Job):
    seconds = 0

    def __init__(
        self, record: dict[str, Any], members: list[str], write: Callable[[Place], dict[str, Any]]
    ) -> None:
        """`write` fills the result's folder, and returns entries for its record."""
        self.record, self.members, self.write = record, members, write
        self.method, self.settings, self.input = (
            record[key] for key in ("method", "settings", "input")
        )
        self.fingerprints, self.protected, self.name = {}, [], uuid.uuid4().hex

    @property
    def identity(self) -> dict[str, str]:
        """Nothing tells whether a stored result came from the same rows, so none is up to date."""
        return super().identity | {"input": self.name}

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        return self.record["plan"]

    def execute(self, runner: Runner, staging: Staging) -> dict[str, Any]:
        keys = {"metrics", "model", "plan", "estimator"} & self.record.keys()
        kept = {key: self.record[key] for key in sorted(keys)}
        return kept | self.write(staging.result)


def copy_members(source: Place, members: list[str], target: Place) -> dict[str, Any]:
    for member in members:
        for name, _, _ in listing(source / member):
            write_whole(target / member / name, [(source / member / name).read_bytes()])
    return {}
