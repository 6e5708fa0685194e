"""The job that chooses columns, and writes them as they are."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner, map_blocks
from dimred_dask.errors import InputError
from dimred_dask.methods.base import Problem
from dimred_dask.methods.rows import Rows
from dimred_dask.methods.select.model import SelectModel
from dimred_dask.methods.select.routes import offer_routes, sampling_work, selector
from dimred_dask.methods.select.task import Task
from dimred_dask.methods.work import Work
from dimred_dask.numerics.blocks import Array, Block, dense
from dimred_dask.numerics.selection.outcome import Outcome
from dimred_dask.runs import estimates, pace
from dimred_dask.runs.blockwise import Location
from dimred_dask.runs.feed import read_blocks
from dimred_dask.runs.fitting import Fitted, FittingJob
from dimred_dask.runs.models import FEATURE_NAMES, FOLDER
from dimred_dask.runs.plan import Layout
from dimred_dask.settings import InputSettings, SelectSettings
from dimred_dask.storage import results
from dimred_dask.storage.inputs import open_target
from dimred_dask.storage.labels import UNLABELLED, class_codes, count_values
from dimred_dask.storage.publish import Staging
from dimred_dask.storage.staging import Scratch
from dimred_dask.storage.tables import DenseTable, bytes_a_row, region, table_bytes

SHOWN = 8


class SelectJob(FittingJob):
    method = "select"

    def __init__(
        self, location: Location, settings: SelectSettings, reading: InputSettings, seed: int
    ) -> None:
        super().__init__(location, reading)
        self.chosen, self.seed, source = settings, seed, self.source
        self.settings = asdict(settings) | self.settings | {"seed": seed}
        self.target: DenseTable | None = None
        if settings.target is not None:
            target, fingerprints = open_target(source, settings.target)
            self.fingerprints |= fingerprints
            if isinstance(target, int):
                self.ignored_column = target
                if source.table.preparation:
                    raise InputError(
                        "With --normalize-total or --log1p, the target cannot be a column."
                    )
            else:
                self.target = self.companions["target"] = target
        self.members = ["embedding", "model", "skipped", FEATURE_NAMES, *self.companions]
        self.spills = settings.by in ("mutual-info", "trees")
        if not self.spills:
            speed = pace.of_products(source.table, source.table.shape[1])
            self.seconds = table_bytes(source.table) / speed
        self.uses_labels = self._uses_labels()
        self.learns_from = ("labels",) if self.uses_labels else ("target",)
        most = source.table.shape[1] - (self.ignored_column is not None)
        if (settings.components or 1) > most:
            raise InputError(f"-k must be from 1 to {most:,}, the columns to choose from.")

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        table, labels = self.source.table, self.source.labels
        self.classes, outcome, labelled = None, None, table.shape[0]
        if self.uses_labels and labels is not None:
            self.classes, labelled = self.classes_of(labels, advice="Give them as --target.")
            if not 1 < len(self.classes) < labelled:
                raise InputError(
                    f"The {labelled:,} labelled rows have {len(self.classes):,} classes. Selection "
                    "needs at least 2, and fewer than the rows. For a measurement, use --target."
                )
            outcome = Outcome(len(self.classes))
        elif self.chosen.target is not None:
            outcome = Outcome(0)
            if self.target and self.source.lacks(self.target):
                self.assumed += ("a target for every row",)
            elif self.target:
                labelled = count_values(self.target)
        columns = table.shape[1]
        self.task = Task(self.chosen, columns, labelled, outcome, self.ignored_column, self.seed)
        problem = Problem(*table.shape, table.values)
        offers = list(offer_routes(self.task, problem, lambda n: table.block_bytes((n, columns))))
        uses_numba = self.chosen.by in ("lasso", "mutual-info")
        needs = self.feed.needs(drops_rows=outcome is not None, uses_numba=uses_numba)
        self.chosen_plan = needs.plan_fit([route for route, _ in offers], capacity)
        self.sizing = next(sizing for route, sizing in offers if route is self.chosen_plan.route)
        return self.chosen_plan.describe() | self.estimate(self._work())

    def fit(self, runner: Runner, scratch: Scratch) -> Fitted:
        plan, task, names = self.chosen_plan, self.task, self.source.feature_names
        assert plan.fit is not None and plan.route is not None
        if self.ignored_column is None:
            values = self.feed.values(runner, scratch, plan.fit, plan.keep)
            codes = self._codes(runner, scratch, plan.fit.block[0])
        else:
            unchecked = replace(self.feed, missing="skip", ignored_column=None)
            whole = unchecked.values(runner, scratch, plan.fit, plan.keep)
            values, codes = self.feed.checked(whole), _numbered(whole, self.ignored_column)
        rows = Rows(runner, values, codes, self.missing, plan.route.fan_in).with_means_filled()
        model = selector(task)(rows, task, self.sizing._replace(scratch=scratch.scratch / "sample"))
        best = runner.fetch(_best, model, names)
        return Fitted(model, lambda: values, metrics={"best": best})

    def execute(self, runner: Runner, staging: Staging) -> dict[str, Any]:
        entries, names = super().execute(runner, staging), self.source.feature_names
        if names is not None:
            kept = names[results.read_model(staging.result / FOLDER, "")["selected"]]
            results.write_array(staging.result / FEATURE_NAMES, kept, ("component",))
        return entries

    def _work(self) -> Work:
        plan, table = self.chosen_plan, self.source.table
        assert plan.fit is not None and plan.route is not None
        row_bytes = bytes_a_row(table)
        kept = -(-row_bytes * plan.route.width // table.shape[1])
        work = estimates.fitting(self.feed, plan, kept)
        if column := self.source.labels if self.uses_labels else self.target:
            work += estimates.outcomes(column, plan)
        return work + sampling_work(self.task, self.sizing, plan.fit.count, row_bytes)

    def _uses_labels(self) -> bool:
        chosen, has_labels = self.chosen, self.source.labels is not None
        if chosen.by == "variance" or chosen.target is not None or chosen.no_target:
            return False
        if chosen.by == "correlation":
            if has_labels and chosen.threshold is not None:
                raise InputError(
                    "The input has labels, so correlation would rank by them. To drop redundant "
                    "columns by --threshold, add --no-target."
                )
        elif not has_labels:
            numbers = "" if chosen.by == "anova" else ", or numbers with --target"
            raise InputError(
                f"{chosen.by} needs something to predict, and beside {self.source.path} there is "
                f"no array named labels. Give classes with --labels{numbers}."
            )
        return has_labels

    def _codes(self, runner: Runner, scratch: Scratch, block_rows: int) -> da.Array | None:
        table = self.source.labels if self.uses_labels else self.target
        if table is None:
            return None
        values = read_blocks(runner, scratch, Layout(table, (block_rows, 1)))
        if self.classes is not None:
            return _numbered(map_blocks(partial(class_codes, self.classes), values), 0, UNLABELLED)
        return _numbered(values, 0)


def _numbered(values: da.Array, column: int, absent: float = np.nan) -> da.Array:
    return map_blocks(partial(_with_numbers, column, absent), values)


def _with_numbers(column: int, absent: float, block: Block, block_info: dict[Any, Any]) -> Array:
    rows, values = region(block_info, 0)[0], dense(block[:, [column]])[:, 0].astype(np.float64)
    is_present = np.isfinite(values) & (values != absent)
    return np.c_[np.where(is_present, np.arange(rows.start, rows.stop), UNLABELLED), values]


def _best(model: SelectModel, names: Array | None) -> list[Any]:
    return (model.selected if names is None else model.output_names(names))[:SHOWN].tolist()
