"""The job that makes a map: reduce, choose anchors, find neighbours, solve, place the rest."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from dask.delayed import Delayed

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner
from dimred_dask.errors import InputError, TooLargeError
from dimred_dask.methods import find_map_method
from dimred_dask.methods.knn.effort import part_count, search_work
from dimred_dask.methods.knn.routes import SearchRoute
from dimred_dask.methods.knn.search import find_neighbours
from dimred_dask.methods.knn.shelving import Shelved, shelve
from dimred_dask.methods.maps.anchors import (
    ANCHOR_BYTES,
    Counts,
    choose_anchors,
    only_anchors,
    only_others,
)
from dimred_dask.methods.maps.base import MOST_ANCHORS, Placer, Solution, map_rows
from dimred_dask.methods.maps.neighbours import FoundNeighbours, Neighbours
from dimred_dask.methods.rows import Rows
from dimred_dask.methods.work import Work
from dimred_dask.numerics.blocks import float_type
from dimred_dask.runs import estimates, pace, searching
from dimred_dask.runs.blockwise import Location
from dimred_dask.runs.feed import Feed
from dimred_dask.runs.graphs import open_graph
from dimred_dask.runs.map_models import PLACING_BYTES, save_map
from dimred_dask.runs.models import FOLDER, REFERENCE
from dimred_dask.runs.plan import WORKER_BYTES, is_huge, large_worker, room_to_solve
from dimred_dask.runs.reducing import Reducing
from dimred_dask.settings import InputSettings, KNNSettings
from dimred_dask.storage.places import Place
from dimred_dask.storage.results import create_group
from dimred_dask.storage.staging import Workspace
from dimred_dask.storage.tables import bytes_a_row, table_bytes

ALL_ROWS, SAMPLE = "all rows", "sample"
SHRINKING = 0.95  # from one size of sample to the next that is tried
LEAST_SAMPLE_ROWS = 5000
# For each anchor, in the single tasks that tell copies apart and order the anchors.
ORDERING_BYTES = 160


class Read(NamedTuple):
    """All that the later stages need of the rows."""

    drawn: int
    anchors: Delayed
    counts: Counts
    prepared: Any
    neighbours: Neighbours | Shelved | None  # None for a lone anchor
    placer: Placer | None


class MapJob(searching.SearchingJob):
    def __init__(
        self,
        method: str,
        location: Location,
        settings: Any,
        reading: InputSettings | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(location, reading or InputSettings())
        table = self.source.table
        self.method, self.chosen, self.seed = method, settings, seed
        self.settings = asdict(settings) | self.settings | {"seed": seed}
        self.mapper = find_map_method(method)(settings, table.shape, seed)
        self.empty = self.mapper.members(0, float_type(table.dtype))
        self.members = [*self.empty, "skipped", FOLDER, *self.companions]
        self.width = self.mapper.reduced_width(*table.shape, table.is_sparse)
        self.is_cosine = self.mapper.is_cosine
        if self.width:
            self.mapper.take_reduced_rows()
        self.seconds += table.shape[0] / pace.MAPPED_ROWS
        self.graph = None
        if settings.graph:
            self.graph = open_graph(
                settings.graph,
                self.source,
                self.settings | {"missing": self.missing},
                self.mapper.search,
                self.mapper.graph_neighbors,
            )
            self.settings["graph"] = str(self.graph.path)
            self.protected.append(self.graph.path)
            self.fingerprints |= self.graph.fingerprints

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        feed, earlier = self.feed, []
        if self.width:
            self.reducing = Reducing(feed, self.width, self.is_cosine, capacity)
            feed = self.reducing.planned()
            earlier = [self.reducing.fit_plan, self.reducing.write_plan]
        self.chosen_plan = searching.plan_search(feed, self._routes(feed), capacity)
        self.route = searching.route_of(self.chosen_plan)
        described = searching.describe_search(self.chosen_plan, *earlier)
        self.solver = "projected_large_memory" if capacity.large else "projected_memory"
        self.memory, self.room = described[self.solver], room_to_solve(large_worker(capacity))
        return (
            described
            | self._describe(self.route.rows, not self.mapper.depends_on_rows)
            | {"reduced_columns": self.width or None}
            | self.estimate(self._work(feed))
        )

    def execute(self, runner: Runner, staging: Workspace) -> dict[str, Any]:
        table = self.source.table
        stored = 4 * self.width * table.shape[0] or table_bytes(table)
        searching.require_disk(staging, self.route.scratch_bytes + stored)
        feed, reduction = self.feed, None
        with runner.announcing_compiler():
            if self.width:
                folder = staging.scratch if self.chosen.no_reference else staging.result / FOLDER
                create_group(folder)
                reduction, feed = self.reducing.run(runner, staging, folder / REFERENCE, self.seed)
            read, solution, metrics = self._lay_out(runner, staging, feed)
        members = runner.call(attrgetter("members"), solution)
        outputs = partial(map_rows, self.mapper.blanks, read.placer)
        metrics |= self.write_runs(
            runner, staging, self.empty, PLACING_BYTES, outputs, members, read.anchors
        )
        digest, fitted = runner.fetch(
            save_map, solution, read.anchors, reduction, self.source.feature_names, staging.result
        )
        metrics |= fitted
        memory = WORKER_BYTES + self.mapper.solve_bytes(metrics)
        plan = self._describe(read.drawn) | {self.solver: max(self.memory, memory)}
        return {"metrics": metrics, "model": digest, "plan": plan}

    def _lay_out(
        self, runner: Runner, staging: Workspace, feed: Feed
    ) -> tuple[Read, Delayed, dict[str, Any]]:
        """A solve that finds itself too large has not started, and is tried with fewer rows."""
        drawn = None
        while True:
            read = self._read(runner, staging, feed, drawn)
            try:
                return read, *self._solve(runner, read)
            except TooLargeError as error:
                drawn = int(SHRINKING**2 * read.drawn / error.args[0])
                if (
                    drawn < min(LEAST_SAMPLE_ROWS // 4, read.drawn)
                    or drawn <= 2 * self.mapper.search.neighbors
                ):
                    option = "large-memory" if self.chosen_plan.large_memory else "memory-limit"
                    raise InputError(
                        f"Too little memory for the solve, even on a sample. Raise --{option}."
                    ) from None
                runner.progress.note(f"the solve would not fit: trying a sample of {drawn:,} rows")

    def _describe(self, drawn: int, is_final: bool = True) -> dict[str, Any]:
        is_all = drawn == self.source.table.shape[0]
        return {
            "route": ALL_ROWS if is_all else SAMPLE,
            "laid_out_rows": drawn,
            "may_shrink": not is_final,
        }

    def _routes(self, feed: Feed) -> Iterator[SearchRoute]:
        """For all rows, and then for ever smaller samples."""
        table, search = feed.table, self.mapper.search
        total, row_bytes = table.shape[0], bytes_a_row(table)
        rows, least = min(total, MOST_ANCHORS), max(LEAST_SAMPLE_ROWS, 10 * search.neighbors)
        while rows > self.mapper.most_anchors:
            rows = int(SHRINKING * rows)
        while True:
            needs = self.mapper.needs(rows, row_bytes)
            placing = searching.search_routes(table, self.mapper.placing, rows, total)[0]
            placed = placing.scratch_bytes * (rows < total)
            if is_huge(self.source.table):
                placed += self.mapper.placing_scratch(total - rows, row_bytes)
            for searched in searching.search_routes(table, search, rows):
                route = searching.with_writing(searched, self.source.table, PLACING_BYTES)
                yield replace(
                    route,
                    passes="about 6, and more to reduce or to place rows",
                    solve_bytes=max(route.solve_bytes, ORDERING_BYTES * rows) + ANCHOR_BYTES * rows,
                    alone_bytes=needs.solve + ANCHOR_BYTES * rows,
                    resident_bytes=route.resident_bytes + 8 * ANCHOR_BYTES * rows,
                    later_task_bytes=max(route.later_task_bytes, needs.task),
                    scratch_bytes=route.scratch_bytes + needs.scratch + placed,
                    advice="",
                )
            if (rows := int(SHRINKING * rows)) < least:
                return

    def _work(self, feed: Feed) -> Work:
        """`feed` has the rows that are searched."""
        plan, route, mapper, table = self.chosen_plan, self.route, self.mapper, feed.table
        assert plan.fit is not None
        blocks, others = plan.fit.count, table.shape[0] - route.rows
        is_searched, parts = self.graph is None or others > 0, part_count(route)
        searches = is_searched + 2 * bool(others)  # each samples its rows, and then sorts them
        merged = mapper.preparing_passes + searches + mapper.placing_passes * bool(others)
        is_stored = not (self.width or self.chosen.no_reference)
        work = estimates.fit_passes(feed, plan, merged, wide=1 + searches + is_stored)
        work += Work(assumed=("no repeated rows",))
        if self.width:
            work += estimates.fitting(self.feed, self.reducing.fit_plan, 4 * self.width)
        work += Work(written_bytes=is_stored * table_bytes(table))
        if is_searched:
            work += search_work(route, mapper.search, blocks)
        if others:
            work += search_work(route, mapper.placing, blocks, others)
        row_bytes = bytes_a_row(table)
        work += mapper.work(route.rows, others, row_bytes, blocks, parts * is_searched)
        size = sum(each.itemsize * math.prod(each.shape[1:]) for each in self.empty.values())
        placed = part_count(route, others) if others else 0
        model = Work(written_bytes=route.rows * (size + 8))
        return work + model + searching.writing_work(self.source.table, PLACING_BYTES, size, placed)

    def _read(self, runner: Runner, staging: Workspace, feed: Feed, drawn: int | None) -> Read:
        """Blocks that were kept in memory go when this returns. `drawn` is None at first."""
        rows = feed.rows(runner, staging, self.chosen_plan)
        if drawn is None and not (self.width or self.chosen.no_reference):
            self.write_reference(runner, staging, rows.values)
        rows, row_bytes = rows.with_means_filled(), bytes_a_row(feed.table)
        drawn = drawn or self.mapper.affordable_anchors(rows, self.route.rows, self.room, row_bytes)
        scratch = staging.scratch / str(drawn)
        anchors = choose_anchors(rows, drawn, self.mapper.is_cosine, self.seed)
        draw, counts = runner.fetch(attrgetter("draw", "counts"), anchors)
        if not counts.anchors:
            raise InputError("No sampled row is complete. Use --missing mean, or more memory.")
        fitted = only_anchors(rows, runner.call(attrgetter("rows"), anchors), counts.anchors)
        prepared, neighbours, placer = self.mapper.prepare(fitted, scratch / "map"), None, None
        if counts.anchors > 1:
            neighbours = self._stored_neighbours(runner, anchors, drawn, counts) or self._shelve(
                fitted, None, self.mapper.search, scratch / "anchors"
            )
        if counts.others:
            others = only_others(rows, draw)
            shelved = self._shelve(fitted, others, self.mapper.placing, scratch / "others")
            placer = self.mapper.placer(
                prepared, others, find_neighbours(shelved).unitless(), scratch / "map"
            )
        return Read(drawn, anchors, counts, prepared, neighbours, placer)

    def _shelve(self, fitted: Rows, others: Rows | None, search: KNNSettings, to: Place) -> Shelved:
        count = min(search.neighbors, fitted.count - (others is None))
        return shelve(fitted, others, replace(search, neighbors=count), self.route, self.seed, to)

    def _stored_neighbours(
        self, runner: Runner, anchors: Delayed, drawn: int, counts: Counts
    ) -> Neighbours | None:
        if self.graph is None:
            return None
        stored, fewest = self.graph.neighbours, self.mapper.fewest_neighbors
        if drawn < self.source.table.shape[0]:
            reason = "only a sample is laid out"
        elif self.mapper.search.exact and not self.graph.metrics["exact"]:
            reason = f"it is approximate, and {self.method} needs exact neighbours"
        elif counts.copies and stored.fewest(runner, anchors, counts.anchors) < fewest:
            reason = "copies of rows fill its lists"
        else:
            return stored
        runner.progress.note(f"--graph is not used: {reason}")
        return None

    def _solve(self, runner: Runner, read: Read) -> tuple[Delayed, dict[str, Any]]:
        counts, neighbours = read.counts, read.neighbours
        metrics: dict[str, Any] = {
            "components": self.chosen.components,
            "laid_out_rows": counts.anchors,
            "copied_rows": counts.copies,
            "placed_rows": counts.others,
        }
        if neighbours is None:
            lone = self.mapper.members(1, self.empty["embedding"].dtype)
            return runner.call(Solution, lone, {}, {}), metrics
        if isinstance(neighbours, Shelved):
            graph = find_neighbours(neighbours).unitless()
            neighbours, found = FoundNeighbours(graph), graph.metrics
        else:
            assert self.graph is not None
            found = self.graph.metrics | {"neighbors": neighbours.width}
        metrics |= {
            name: found.get(name) for name in ("neighbors", "exact", "recall", "recall_rows")
        }
        if self.graph is not None:
            metrics["used_graph"] = not isinstance(neighbours, FoundNeighbours)
        return self.mapper.solve(read.prepared, read.anchors, neighbours, self.room), metrics
