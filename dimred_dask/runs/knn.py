"""The jobs that find neighbours: of the input's own rows, or of new rows among stored ones."""

from dataclasses import asdict
from typing import Any

import numpy as np

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner
from dimred_dask.methods.knn.effort import part_count, search_work
from dimred_dask.methods.knn.routes import SearchRoute
from dimred_dask.methods.knn.search import find_neighbours
from dimred_dask.methods.knn.shelving import Shelved, shelve
from dimred_dask.methods.work import Work
from dimred_dask.runs import estimates, pace, searching
from dimred_dask.runs.blockwise import Location
from dimred_dask.runs.models import FOLDER
from dimred_dask.settings import InputSettings, KNNSettings, settings_from
from dimred_dask.storage.places import Place
from dimred_dask.storage.staging import Workspace
from dimred_dask.storage.tables import Table, table_bytes


class KNNJob(searching.SearchingJob):
    method = "knn"

    def __init__(
        self,
        location: Location,
        settings: KNNSettings,
        reading: InputSettings | None = None,
        seed: int = 0,
        fitted: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(location, reading or InputSettings(), fitted)
        self.chosen, self.seed = settings, seed
        self.settings = asdict(settings) | self.settings | {"seed": seed}
        self.members = ["indices", "distances", "skipped", FOLDER, *self.companions]
        self.graph_bytes = 8 * settings.neighbors * self.source.table.shape[0]
        size = table_bytes(self.source.table)
        self.kept_bytes = self.graph_bytes + size * (not settings.no_reference)
        self.seconds = (size + self.graph_bytes) / pace.SEARCHING

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        routes = self.routes(self.source.table)
        self.chosen_plan = plan = searching.plan_search(self.feed, routes, capacity)
        is_stored = not self.chosen.no_reference
        work = estimates.fit_passes(self.feed, plan, 1, wide=1 + is_stored) + self.search_work()
        work += Work(written_bytes=is_stored * table_bytes(self.source.table))
        return searching.describe_search(plan) | self.estimate(work)

    def routes(self, stored: Table, queries: int | None = None) -> list[SearchRoute]:
        # A run's keys are held beside the indices and the distances made from them.
        return [
            searching.with_writing(route, self.source.table, 8 * self.chosen.neighbors, copies=4)
            for route in searching.search_routes(stored, self.chosen, None, queries)
        ]

    def search_work(self, queries: int | None = None) -> Work:
        plan, size = self.chosen_plan, 8 * self.chosen.neighbors
        assert plan.fit is not None
        route = searching.route_of(plan)
        writing = searching.writing_work(self.source.table, size, size, part_count(route, queries))
        return search_work(route, self.chosen, plan.fit.count, queries) + writing

    def execute(self, runner: Runner, staging: Workspace) -> dict[str, Any]:
        scratch = searching.route_of(self.chosen_plan).scratch_bytes
        searching.require_disk(staging, scratch + self.kept_bytes)
        with runner.announcing_compiler():
            graph = find_neighbours(self.shelve(runner, staging))
        shape = (0, graph.count)
        empty = {"indices": np.empty(shape, graph.index_type), "distances": np.empty(shape, "f4")}
        written = self.write_runs(runner, staging, empty, 8 * graph.count, graph.read)
        return {"metrics": written | graph.metrics}

    def shelve(self, runner: Runner, staging: Workspace) -> Shelved:
        """Blocks that were kept in memory go when this returns."""
        rows = self.feed.rows(runner, staging, self.chosen_plan)
        if not self.chosen.no_reference:
            self.write_reference(runner, staging, rows.values)
        route = searching.route_of(self.chosen_plan)
        return shelve(
            rows.with_means_filled(), None, self.chosen, route, self.seed, staging.scratch
        )


class KNNTransformJob(searching.TransformingJob, KNNJob):
    """Finds the neighbours of new rows with the settings of a stored graph."""

    def __init__(
        self,
        model: Place,
        record: dict[str, Any],
        location: Location,
        reading: InputSettings | None = None,
    ) -> None:
        fitted = record["settings"]
        settings = settings_from(KNNSettings, fitted)
        super().__init__(location, settings, reading, fitted["seed"], fitted)
        self.open_model(model, record)
        self.kept_bytes = self.graph_bytes
        self.members.remove(FOLDER)

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        queries = self.source.table.shape[0]
        described = self.plan_both(self.routes(self.stored.table, queries), capacity)
        work = estimates.fit_passes(self.stored, self.stored_plan, 1, wide=1)
        work += estimates.fit_passes(self.feed, self.chosen_plan, 1, wide=1)
        work += self.search_work(queries)
        return described | self.estimate(work)

    def execute(self, runner: Runner, staging: Workspace) -> dict[str, Any]:
        return super().execute(runner, staging) | {"model_path": str(self.model_path)}

    def shelve(self, runner: Runner, staging: Workspace) -> Shelved:
        stored, new = self.both_rows(runner, staging)
        queries, route = new.filled_from(stored), searching.route_of(self.chosen_plan)
        return shelve(stored, queries, self.chosen, route, self.seed, staging.scratch)
