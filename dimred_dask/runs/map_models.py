"""A map's model: its way into a result, and the job that places new rows with it."""

from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner
from dimred_dask.methods import find_map_method
from dimred_dask.methods.base import Outputs
from dimred_dask.methods.knn.search import find_neighbours
from dimred_dask.methods.knn.shelving import shelve
from dimred_dask.methods.maps import reduction as reducing
from dimred_dask.methods.maps.anchors import Anchors, only_anchors
from dimred_dask.methods.maps.base import Solution, map_rows
from dimred_dask.methods.maps.reduction import Reduction
from dimred_dask.methods.rows import Rows
from dimred_dask.numerics.blocks import Array, float_type
from dimred_dask.runs import pace, searching
from dimred_dask.runs.blockwise import Location
from dimred_dask.runs.models import FOLDER, load_parts, save_parts
from dimred_dask.runs.reducing import reduced_rule
from dimred_dask.settings import METHOD_SETTINGS, InputSettings, settings_from
from dimred_dask.storage.inventory import fingerprint
from dimred_dask.storage.places import Place
from dimred_dask.storage.staging import Workspace
from dimred_dask.storage.tables import bytes_a_row, table_bytes

ANCHORS, PREFIX = "anchor_rows", "anchor_"
PLACING_BYTES = 1000  # for each row, in a writing task


class MapModel(NamedTuple):
    anchor_rows: Array
    members: Outputs
    reduction: Reduction | None

    @property
    def nbytes(self) -> int:
        arrays = (self.anchor_rows, *self.members.values(), *(self.reduction or ())[:3])
        return sum(array.nbytes for array in arrays)


def save_map(
    solution: Solution,
    anchors: Anchors,
    reduction: Reduction | None,
    feature_names: Array | None,
    result: Place,
) -> tuple[str, dict[str, Any]]:
    """Returns the model's digest and its metrics."""
    arrays = {ANCHORS: (anchors.rows, ("anchor",)), **solution.extras}
    for name, values in solution.members.items():
        arrays[PREFIX + name] = (values, ("anchor", "component")[: values.ndim])
    parts: dict[str, Any] = {name: values for name, (values, _) in arrays.items()}
    dimensions, metrics = {name: names for name, (_, names) in arrays.items()}, solution.metrics
    if reduction is not None:
        parts, dimensions = parts | reduction._asdict(), dimensions | reducing.DIMENSIONS
        metrics = metrics | {
            "reduced_columns": len(reduction.components),
            "reduced_variance": reduction.explained_variance,
        }
    return save_parts(parts, dimensions, feature_names, result), metrics


def load_map(result: Place) -> MapModel:
    parts, _, _ = load_parts(result)
    rows, reduction = parts.pop(ANCHORS), None
    if "components" in parts:
        reduction = Reduction(*(parts[name] for name in Reduction._fields))
    members = {name.removeprefix(PREFIX): parts[name] for name in parts if name.startswith(PREFIX)}
    return MapModel(rows, members, reduction)


class PlacingJob(searching.TransformingJob):
    """The search is exact, so that a row's place cannot depend on the other new rows."""

    def __init__(
        self,
        model: Place,
        record: dict[str, Any],
        location: Location,
        reading: InputSettings | None = None,
    ) -> None:
        self.fitted, settings = record, record["settings"]
        super().__init__(location, reading or InputSettings(), settings)
        self.seconds = table_bytes(self.source.table) / pace.SEARCHING
        self.open_model(model, record)
        held = load_map(model)
        self.settings["model"] = record["model"]
        self.fingerprints[model / FOLDER] = fingerprint(model / FOLDER)
        self.anchors, self.model_bytes = len(held.anchor_rows), held.nbytes
        self.width = len(held.reduction.components) if held.reduction else 0
        chosen = settings_from(METHOD_SETTINGS[record["method"]], settings)
        self.mapper = find_map_method(record["method"])(
            chosen, (self.stored.table.shape[0], self.source.table.shape[1]), settings["seed"]
        )
        if self.width:
            self.mapper.take_reduced_rows()
            self.stored = replace(self.stored, missing=reduced_rule(self.stored.missing))
        count = min(self.mapper.placing.neighbors, self.anchors)
        self.search = replace(self.mapper.placing, neighbors=count, recall=1)
        self.empty = self.mapper.members(0, float_type(self.source.table.dtype))
        self.members = [*self.empty, "skipped", *self.companions]

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        table, queries = self.stored.table, self.source.table.shape[0]
        task = self.mapper.needs(0, bytes_a_row(table)).task
        routes = [
            replace(
                route,
                resident_bytes=route.resident_bytes + self.model_bytes,
                later_task_bytes=max(route.later_task_bytes, task) + self.model_bytes,
            )
            for route in searching.search_routes(table, self.search, self.anchors, queries)
        ]
        return self.plan_both(routes, capacity)

    def execute(self, runner: Runner, staging: Workspace) -> dict[str, Any]:
        route, scratch = searching.route_of(self.chosen_plan), staging.scratch
        searching.require_disk(staging, route.scratch_bytes)
        model = runner.call(load_map, self.model_path)
        stored, new = self.both_rows(runner, staging)
        if self.width:
            reduction = runner.call(attrgetter("reduction"), model)
            values = reducing.reduced(new.values, reduction, self.width, self.missing)
            new = Rows(runner, values, missing=reduced_rule(self.missing))
        new = new.filled_from(stored).numbered()
        anchors = only_anchors(stored, runner.call(attrgetter(ANCHORS), model), self.anchors)
        with runner.announcing_compiler():
            shelved = shelve(anchors, new, self.search, route, self.mapper.seed, scratch / "search")
            graph, placer = find_neighbours(shelved).unitless(), None
        if graph.parts:
            prepared = self.mapper.prepare_placing(anchors, scratch / "map")
            placer = self.mapper.placer(prepared, new, graph, scratch / "map")
        outputs = partial(map_rows, self.mapper.blanks, placer)
        members = runner.call(attrgetter("members"), model)
        return {
            "metrics": self.write_runs(
                runner, staging, self.empty, PLACING_BYTES, outputs, members
            ),
            "model": self.fitted["model"],
            "model_path": str(self.model_path),
            "fitted_method": self.fitted["method"],
        }
