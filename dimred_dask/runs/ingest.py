"""The job that streams another format into well-chunked Zarr."""

import math
from collections.abc import Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner
from dimred_dask.errors import InputError
from dimred_dask.runs.job import Job
from dimred_dask.runs.plan import IDLE_BYTES, plain_plan
from dimred_dask.settings import IngestSettings
from dimred_dask.storage import results
from dimred_dask.storage.appending import COLUMN_CHUNK_ROWS, Appender, chunk_rows
from dimred_dask.storage.arrays import Array
from dimred_dask.storage.decoding import as_text
from dimred_dask.storage.importers import open_source
from dimred_dask.storage.inventory import fingerprint
from dimred_dask.storage.places import Place
from dimred_dask.storage.publish import Staging
from dimred_dask.storage.sparse_output import CHUNK_ENTRIES, DIMENSIONS
from dimred_dask.storage.tables import DenseTable

ALWAYS_RECORDED = ("labels", "split", "download_folder")
READER_BYTES = 200_000_000


class IngestJob(Job):
    method = "ingest"
    seconds = 0  # a file is read from start to end, so workers would not help

    def __init__(self, location: str, settings: IngestSettings | None = None) -> None:
        settings = settings or IngestSettings()
        self.source = source = open_source(location, settings)
        given = asdict(settings).items()
        self.settings = {k: v for k, v in given if v is not None or k in ALWAYS_RECORDED}
        self.row_shape = source.form.row_shape or (1,)
        self.input = {
            "path": source.name,
            "rows": source.form.rows,
            "columns": math.prod(self.row_shape),
            "row_shape": list(self.row_shape),
            "dtype": source.form.dtype.name,
            "sparse": source.matrix is not None,
            "labels": source.labels,
            "read_as": source.facts,
        }
        if not Path(source.name).is_absolute():
            self.settings["name"] = source.name
        self.fingerprints = {origin: fingerprint(origin) for origin in source.origins}
        self.protected = []
        self.members = sorted({member.split("/")[0] for member in source.members})
        self.chunk_rows = chunk_rows(self.row_shape, source.form.dtype)

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        rows = self.source.form.rows or self.chunk_rows
        block = (min(rows, self.chunk_rows), self.input["columns"])
        held = (2 * capacity.threads + 2) * math.prod(block) * self.source.form.dtype.itemsize
        return plain_plan("stream", rows, block, capacity, IDLE_BYTES + READER_BYTES + held)

    def execute(self, runner: Runner, staging: Staging) -> dict[str, Any]:
        source, appenders, gaps = self.source, dict[str, Appender](), 0
        for group in {member.split("/")[0] for member in source.members if "/" in member}:
            results.create_group(staging.result / group, source.matrix if group == "X" else None)
        with runner.progress.stage("write", 1), ThreadPoolExecutor(runner.threads) as pool:
            for batch in source.batches():
                for member, values in batch.items():
                    if member not in appenders:
                        # A table's labels arrive as floats, and wait to see whether all are whole.
                        waits = member == "labels" and source.facts and values.dtype == np.float64
                        folder = staging.scratch if waits else staging.result
                        appenders[member] = self._appender(member, folder, pool, runner.threads)
                    shape = self.row_shape if member == "X" else ()
                    appenders[member].add(as_text(values).reshape(len(values), *shape))
                    if member == "X" and source.facts:
                        gaps += int(np.isnan(values).sum())
            written = {member: DenseTable(each.close()) for member, each in appenders.items()}
            if (labels := written.get("labels")) and labels.stored.path.parent == staging.scratch:
                _copy_labels(labels, self._appender("labels", staging.result, pool, 1))

        rows = source.form.rows or written["X"].shape[0]
        if labels and labels.shape[0] != rows:
            raise InputError(
                f"The labels {source.labels} have {labels.shape[0]:,} entries, "
                f"but {source.name} has {rows:,} rows."
            )
        plan = {
            "blocks": -(-rows // self.chunk_rows),
            "block_shape": [min(rows, self.chunk_rows), self.input["columns"]],
        }
        metrics = {"rows": rows, "missing_values": gaps} if source.facts else {"rows": rows}
        return {"metrics": metrics, "input": self.input | {"rows": rows}, "plan": plan}

    def _appender(self, member: str, folder: Place, pool: Executor, threads: int) -> Appender:
        step, dimensions = COLUMN_CHUNK_ROWS, ("feature" if member == "feature_names" else "row",)
        if member == "X":
            step, dimensions = self.chunk_rows, results.row_dimensions(self.row_shape)  # type: ignore[assignment]
        elif member.startswith("X/"):
            step, dimensions = CHUNK_ENTRIES, (DIMENSIONS[member.removeprefix("X/")],)
        step = min(step, self.source.form.rows or step) if dimensions[0] == "row" else step
        return Appender(folder / member, dimensions, step, pool, threads)


def _copy_labels(labels: DenseTable, target: Appender) -> None:
    dtype = np.int64 if _are_whole(labels.stretches()) else np.float64
    for values in labels.stretches():
        target.add(values.astype(dtype))
    target.close()


def _are_whole(stretches: Iterable[Array]) -> bool:
    return all(((np.floor(part) == part) & (np.abs(part) <= 2**53)).all() for part in stretches)
