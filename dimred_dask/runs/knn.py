"""The jobs that find neighbours: of the input's own rows, or of new rows among stored ones."""

import shutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner, map_numbers
from dimred_dask.errors import InputError, size_text
from dimred_dask.methods.base import Problem
from dimred_dask.methods.knn.graph import Graph
from dimred_dask.methods.knn.routes import SearchRoute, offer_routes
from dimred_dask.methods.knn.search import find_neighbours
from dimred_dask.methods.knn.shelving import shelve
from dimred_dask.methods.rows import Rows
from dimred_dask.numerics.blocks import float_type
from dimred_dask.numerics.products import add
from dimred_dask.runs.blockwise import BlockwiseJob, copy_table, write_blocks
from dimred_dask.runs.models import FEATURE_NAMES, FOLDER, require_same_columns
from dimred_dask.runs.plan import Plan
from dimred_dask.settings import InputSettings, KNNSettings
from dimred_dask.storage import results
from dimred_dask.storage.arrays import StoredArray, local_path
from dimred_dask.storage.publish import Staging
from dimred_dask.storage.tables import SparseTable

REFERENCE = "reference"
OUTPUT_BYTES = 16_000_000  # of one task's keys


class KNNJob(BlockwiseJob):
    method = "knn"

    def __init__(
        self,
        location: str | Path,
        settings: KNNSettings,
        reading: InputSettings | None = None,
        seed: int = 0,
        default_missing: str = "error",
    ) -> None:
        super().__init__(location, reading or InputSettings(), default_missing)
        self.chosen, self.seed = settings, seed
        self.settings = asdict(settings) | self.settings | {"seed": seed}
        self.members = ["indices", "distances", "skipped", FOLDER, *self.companions]
        # A search does far more with each byte than a linear job does.
        self.size = 8 * (self.size + 8 * settings.neighbors * self.source.table.shape[0])

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        self.chosen_plan = self.plan_search(self.offer_routes(), capacity)
        return self.describe(self.chosen_plan)

    def execute(self, runner: Runner, staging: Staging) -> dict[str, Any]:
        self.require_disk(
            staging,
            0
            if self.chosen.no_reference
            else self.source.table.block_bytes(self.source.table.shape),
        )
        rows = self.rows(runner, staging, self.chosen_plan)
        if not self.chosen.no_reference:
            self._write_reference(runner, staging, rows.values)
        shelved = shelve(
            rows.with_means_filled(), None, self.chosen, self.route, self.seed, staging.scratch
        )
        del rows
        return {"metrics": self.write_graph(runner, staging, find_neighbours(shelved))}

    def offer_routes(self, queries: int | None = None) -> list[SearchRoute]:
        table = self.source.table
        problem = Problem(*table.shape, table.values)
        return offer_routes(problem, self.chosen, float_type(table.dtype).itemsize, queries)

    def plan_search(self, routes: list[SearchRoute], capacity: Capacity) -> Plan:
        plan = replace(self.needs(), uses_numba=True).plan_fit(routes, capacity)
        assert isinstance(plan.route, SearchRoute)
        self.route = plan.route
        return plan

    def describe(self, plan: Plan) -> dict[str, Any]:
        route = self.route
        return plan.describe() | {
            "region_rows": route.region_rows,
            "scratch_bytes": route.scratch_bytes,
        }

    def require_disk(self, staging: Staging, more: int) -> None:
        needed = (
            self.route.scratch_bytes + 6 * self.chosen.neighbors * self.source.table.shape[0] + more
        )
        if needed > (free := shutil.disk_usage(staging.folder).free):
            raise InputError(
                f"This graph needs about {size_text(needed)} of disk at {staging.destination.path} "
                f"while it is built, and {size_text(free)} is free."
            )

    def rows(self, runner: Runner, staging: Staging, plan: Plan) -> Rows:
        assert plan.fit is not None
        return Rows(runner, self.values(runner, staging, plan.fit, plan.keep), missing=self.missing)

    def write_graph(self, runner: Runner, staging: Staging, graph: Graph) -> dict[str, Any]:
        rows = self.source.table.shape[0]
        step = min(rows, max(1, OUTPUT_BYTES // (8 * graph.count), rows // 2000))
        types = {"indices": graph.index_type, "distances": np.dtype(np.float32)}
        targets = {
            name: results.create_array(
                staging.result / name, (rows, graph.count), dtype, ("row", "neighbor"), step
            )
            for name, dtype in types.items()
        }
        if self.missing == "skip":
            targets["skipped"] = results.create_array(
                staging.result / "skipped", (rows,), np.dtype(bool), ("row",), step
            )
        task = partial(_write_graph_block, graph, targets, step)
        skipped = runner.fold("write", map_numbers(task, -(-rows // step)), add)
        self.copy_companions(runner, staging)
        return {"rows": rows, "skipped_rows": runner.fetch(int, skipped), **graph.metrics}

    def _write_reference(self, runner: Runner, staging: Staging, values: da.Array) -> None:
        table, folder = self.source.table, staging.result / FOLDER
        zarr.create_group(folder)
        if self.source.feature_names is not None:
            results.write_array(folder / FEATURE_NAMES, self.source.feature_names, ("feature",))
        if not isinstance(table, SparseTable):
            write_blocks(
                runner,
                "store the rows",
                values,
                folder / REFERENCE,
                table.shape,
                ("row", "feature"),
            )
            return
        layout = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": table.shape}
        zarr.create_group(folder / REFERENCE, attributes=layout)
        for name, dimension in (("data", "entry"), ("indices", "entry"), ("indptr", "offset")):
            copy_table(
                runner, staging, getattr(table, name), f"{FOLDER}/{REFERENCE}/{name}", dimension
            )


class KNNTransformJob(KNNJob):
    """Finds the neighbours of new rows with the settings of a stored graph."""

    method = "transform"

    def __init__(
        self,
        model: str | Path,
        record: dict[str, Any],
        location: str | Path,
        reading: InputSettings | None = None,
    ) -> None:
        self.model_path, fitted = local_path(model), record["settings"]
        if fitted["no_reference"]:
            raise InputError(
                f"{self.model_path} was made with --no-reference, so it lacks the rows "
                "that new rows would be compared with."
            )
        settings = KNNSettings(**{name: fitted[name] for name in asdict(KNNSettings())})
        reference = self.model_path / FOLDER / REFERENCE
        self.stored = KNNJob(reference, settings, None, fitted["seed"], fitted["missing"])
        super().__init__(location, settings, reading, fitted["seed"], fitted["missing"])
        require_same_columns(self.source, self.model_path, record, self.stored.source.feature_names)
        self.members.remove(FOLDER)
        self.protected.append(self.model_path)
        self.fingerprints |= self.stored.fingerprints
        self.size += self.stored.size

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        # Both tables may be kept in memory, so each is planned with half of the room.
        halved = capacity._replace(spare=capacity.spare // 2)
        self.stored_plan = self.stored.plan_search(
            self.stored.offer_routes(self.source.table.shape[0]), halved
        )
        self.chosen_plan = self.plan_search([self.stored.route], halved)
        return self.describe(max(self.chosen_plan, self.stored_plan, key=lambda plan: plan.memory))

    def execute(self, runner: Runner, staging: Staging) -> dict[str, Any]:
        self.require_disk(staging, 0)
        stored = self.stored.rows(runner, staging, self.stored_plan).with_means_filled()
        queries = self.rows(runner, staging, self.chosen_plan).filled_from(stored)
        shelved = shelve(stored, queries, self.chosen, self.route, self.seed, staging.scratch)
        del stored, queries
        return {
            "metrics": self.write_graph(runner, staging, find_neighbours(shelved)),
            "model_path": str(self.model_path),
        }


def _write_graph_block(
    graph: Graph, targets: dict[str, StoredArray], step: int, number: int
) -> int:
    rows = slice(number * step, min((number + 1) * step, targets["indices"].shape[0]))
    outputs = graph.read(rows)
    for name, target in targets.items():
        results.write_rows(target, rows.start, outputs[name])
    return int(outputs["skipped"].sum())
