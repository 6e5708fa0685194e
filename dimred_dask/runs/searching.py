"""What the jobs that search for neighbours share: their plans, their scratch, their stored rows."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner, map_blocks, map_numbers
from dimred_dask.errors import InputError, size_text
from dimred_dask.methods.base import Outputs, Problem
from dimred_dask.methods.knn.routes import SearchRoute, offer_routes
from dimred_dask.methods.rows import Rows
from dimred_dask.methods.work import Work, stage
from dimred_dask.numerics.blocks import Array, float_type
from dimred_dask.numerics.products import add
from dimred_dask.runs import pace
from dimred_dask.runs.blockwise import BlockwiseJob, write_blocks, write_sparse
from dimred_dask.runs.feed import Feed
from dimred_dask.runs.models import (
    FEATURE_NAMES,
    FOLDER,
    REFERENCE,
    read_feature_names,
    require_same_columns,
)
from dimred_dask.runs.plan import Plan, is_huge
from dimred_dask.settings import InputSettings, KNNSettings
from dimred_dask.storage import results
from dimred_dask.storage.arrays import StoredArray
from dimred_dask.storage.inputs import open_input
from dimred_dask.storage.places import Key, Place, listing
from dimred_dask.storage.publish import Staging
from dimred_dask.storage.sparse_output import park_block
from dimred_dask.storage.staging import Workspace
from dimred_dask.storage.tables import Table, region, table_bytes

OUTPUT_BYTES = 16_000_000  # of the keys that one writing task reads
MANY_RUNS, MOST_OUTPUT_BYTES = 2000, 500_000_000  # each run opens the file of every part
SECOND_DIMENSIONS = {"indices": "neighbor", "distances": "neighbor", "embedding": "component"}


def search_routes(
    table: Table, settings: KNNSettings, rows: int | None = None, queries: int | None = None
) -> list[SearchRoute]:
    """For a search among `rows` of the table's rows, or all."""
    rows = rows or table.shape[0]
    problem = Problem(rows, table.shape[1], table.values * rows // table.shape[0])
    item_bytes = float_type(table.dtype).itemsize
    return offer_routes(problem, settings, item_bytes, queries, is_huge=is_huge(table))


def run_rows(table: Table, work_bytes: int) -> int:
    """How many rows a writing task takes, if each needs so many bytes."""
    rows = table.shape[0]
    shared_out = rows // MANY_RUNS
    if is_huge(table):
        shared_out = min(shared_out, MOST_OUTPUT_BYTES // work_bytes)
    return min(rows, max(1, OUTPUT_BYTES // work_bytes, shared_out))


def with_writing(route: SearchRoute, table: Table, work_bytes: int, copies: int = 1) -> SearchRoute:
    """Runs grow with the rows. Those of a huge table can take more than the search does."""
    writing = is_huge(table) * copies * work_bytes * run_rows(table, work_bytes)
    return replace(route, later_task_bytes=max(route.later_task_bytes, writing))


def writing_work(table: Table, work_bytes: int, row_bytes: int, parts: int) -> Work:
    """Of `write_runs`, from the neighbours that were found for so many parts."""
    runs = -(-table.shape[0] // run_rows(table, work_bytes))
    return stage(runs) + Work(scratch_opens=runs * parts, written_bytes=row_bytes * table.shape[0])


def plan_search(feed: Feed, routes: Iterable[SearchRoute], capacity: Capacity) -> Plan:
    return feed.needs(uses_numba=True).plan_fit(routes, capacity)


def route_of(plan: Plan) -> SearchRoute:
    assert isinstance(plan.route, SearchRoute)
    return plan.route


def describe_search(plan: Plan, *others: Plan) -> dict[str, Any]:
    route = route_of(plan)
    return plan.describe() | {
        "projected_memory": max(each.memory for each in (plan, *others)),
        "region_rows": route.region_rows,
        "scratch_bytes": route.scratch_bytes,
    }


def require_disk(staging: Workspace, needed: int) -> None:
    if isinstance(staging.scratch, Key):
        return
    folder = staging.scratch if staging.scratch.exists() else staging.scratch.parent
    free = shutil.disk_usage(folder).free
    # A resumed run has filled some of its room already.
    if needed > free and needed > free + sum(size for _, size, _ in listing(folder)):
        place: Place = folder.parent
        if isinstance(staging, Staging) and isinstance(staging.result, Path):
            place = staging.destination.path
        raise InputError(
            f"This job needs about {size_text(needed)} of disk at {place} "
            f"while it runs, and {size_text(free)} is free."
        )


class SearchingJob(BlockwiseJob):
    chosen_plan: Plan

    def write_reference(self, runner: Runner, staging: Workspace, values: da.Array) -> None:
        table, folder = self.source.table, staging.result / FOLDER
        results.create_group(folder)
        if self.source.feature_names is not None:
            results.write_array(folder / FEATURE_NAMES, self.source.feature_names, ("feature",))
        if not table.is_sparse:
            path, dimensions = folder / REFERENCE, ("row", "feature")
            write_blocks(runner, "store the rows", values, path, table.shape, dimensions)
            return
        parking = staging.scratch / REFERENCE
        parked = runner.fold("store the rows", map_blocks(partial(_park, parking), values), add)
        parked, path = runner.fetch(np.array, parked), folder / REFERENCE
        write_sparse(runner, "store the rows", parked, path, table.shape, table.dtype, parking)

    def write_runs(
        self,
        runner: Runner,
        staging: Workspace,
        empty: dict[str, Array],
        work_bytes: int,
        outputs: Callable[..., Outputs],
        *shared: Delayed,
    ) -> dict[str, Any]:
        """Write `outputs(rows, *shared)` for runs of rows. `empty` gives the types and widths."""
        rows = self.source.table.shape[0]
        step = run_rows(self.source.table, work_bytes)
        if self.missing == "skip":
            empty = empty | {"skipped": np.empty(0, bool)}
        targets = {
            name: results.create_array(
                staging.result / name,
                (rows, *values.shape[1:]),
                values.dtype,
                ("row", SECOND_DIMENSIONS[name]) if values.ndim > 1 else ("row",),
                step,
            )
            for name, values in empty.items()
        }
        task = partial(_write_run, outputs, targets, step, rows)
        skipped = runner.fold("write", map_numbers(task, -(-rows // step), *shared), add)
        self.copy_companions(runner, staging)
        return {"rows": rows, "skipped_rows": runner.fetch(int, skipped)}


class TransformingJob(SearchingJob):
    """Searches for the input's rows among those that a fit stored."""

    method = "transform"

    def open_model(self, model: Place, record: dict[str, Any]) -> None:
        """Its rows become one more input of this job."""
        if record["settings"]["no_reference"]:
            raise InputError(
                f"{model} was made with --no-reference, so it lacks the rows "
                "that new rows would be compared with."
            )
        stored = open_input(model / FOLDER / REFERENCE, InputSettings())
        require_same_columns(self.source, model, record, read_feature_names(model))
        self.protected.append(model)
        self.fingerprints |= stored.fingerprints
        self.seconds += table_bytes(stored.table) / pace.SEARCHING
        missing = "skip" if stored.marks_skipped_rows else record["settings"]["missing"]
        self.model_path, self.stored = model, Feed(stored.table, stored.path, missing)

    def plan_both(self, routes: Iterable[SearchRoute], capacity: Capacity) -> dict[str, Any]:
        """Both tables may be kept in memory, so each is planned with half of the room."""
        halved = capacity._replace(spare=capacity.spare // 2)
        self.stored_plan = plan_search(self.stored, routes, halved)
        self.chosen_plan = plan_search(self.feed, [route_of(self.stored_plan)], halved)
        return describe_search(self.chosen_plan, self.stored_plan)

    def both_rows(self, runner: Runner, staging: Workspace) -> tuple[Rows, Rows]:
        """The stored rows, and the new ones."""
        stored = self.stored.rows(runner, staging, self.stored_plan).with_means_filled()
        return stored, self.feed.rows(runner, staging, self.chosen_plan)


def _park(parking: Place, block: Any, block_info: dict[Any, Any]) -> tuple[tuple[int, int]]:
    return (park_block(parking, region(block_info, 0)[0].start, block),)


def _write_run(
    outputs: Callable[..., Outputs],
    targets: dict[str, StoredArray],
    step: int,
    rows: int,
    number: int,
    *shared: Any,
) -> int:
    run = slice(number * step, min((number + 1) * step, rows))
    values = outputs(run, *shared)
    for name, target in targets.items():
        results.write_rows(target, run.start, values[name].astype(target.dtype, copy=False))
    return int(values["skipped"].sum())
