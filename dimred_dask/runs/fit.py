"""The job that fits a method to its input and writes the model and the embedding."""

from dataclasses import asdict
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import dask.array as da

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner, map_blocks
from dimred_dask.errors import InputError
from dimred_dask.methods import find_method
from dimred_dask.methods.base import Problem
from dimred_dask.methods.mapping import EMBEDDED
from dimred_dask.methods.rows import Rows
from dimred_dask.numerics.blocks import float_type
from dimred_dask.runs import estimates, pace
from dimred_dask.runs.blockwise import Location
from dimred_dask.runs.feed import read_blocks
from dimred_dask.runs.fitting import Fitted, FittingJob
from dimred_dask.runs.plan import Layout
from dimred_dask.settings import InputSettings, Settings
from dimred_dask.storage.labels import class_codes
from dimred_dask.storage.staging import Scratch
from dimred_dask.storage.tables import table_bytes


class FitJob(FittingJob):
    def __init__(
        self,
        method: str,
        location: Location,
        settings: Settings,
        reading: InputSettings | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(location, reading or InputSettings())
        self.method, self.chosen, self.seed = method, settings, seed
        self.settings = asdict(settings) | self.settings | {"seed": seed}
        self.members = ["embedding", "model", "skipped", *self.companions]
        self.definition = find_method(method)
        table = self.source.table
        self.seconds = table_bytes(table) / pace.of_products(table, table.shape[1])
        self.learns_from = ("labels",) * self.definition.needs_labels
        if self.definition.needs_labels and self.source.labels is None:
            raise InputError(
                f"{method} needs labels, and beside {self.source.path} there is no array named "
                "labels with one plain number or string for each row. Name one with --labels."
            )

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        table, labels = self.source.table, self.source.labels
        self.problem = Problem(*table.shape, table.values)
        if labels := labels if self.definition.needs_labels else None:
            least = 1 + (self.settings["components"] or 1)
            self.problem = Problem(*self.problem[:3], *self.classes_of(labels, least))
        routes = self.definition.routes(self.problem, self.chosen)
        has_unlabelled = self.definition.needs_labels and self.problem.labelled < table.shape[0]
        self.chosen_plan = self.feed.needs(drops_rows=has_unlabelled).plan_fit(routes, capacity)
        work = estimates.fitting(self.feed, self.chosen_plan)
        if labels:
            work += estimates.outcomes(labels, self.chosen_plan)
        return self.chosen_plan.describe() | self.estimate(work)

    def fit(self, runner: Runner, scratch: Scratch) -> Fitted:
        plan, codes = self.chosen_plan, None
        assert plan.fit is not None and plan.route is not None
        values = self.feed.values(runner, scratch, plan.fit, plan.keep)
        if self.problem.classes is not None:
            assert self.source.labels is not None
            layout = Layout(self.source.labels, (plan.fit.block[0], 1))
            labels = read_blocks(runner, scratch, layout)
            codes = map_blocks(partial(class_codes, self.problem.classes), labels)
        rows = Rows(runner, values, codes, self.missing, plan.route.fan_in)
        model, embedding = self.definition.fit(
            rows, self.problem, self.chosen, plan.route, self.seed
        )

        if embedding is None:
            return Fitted(model, partial(self.values_to_write, runner, scratch, values))
        dtype = float_type(values.dtype)
        shape = (values.shape[0], runner.fetch(attrgetter("width"), model))
        embedding = runner.call(methodcaller("astype", dtype), embedding)
        return Fitted(model, partial(da.from_delayed, embedding, shape, dtype), EMBEDDED)
