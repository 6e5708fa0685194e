"""Judges stored embeddings against their inputs. It writes nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner
from dimred_dask.errors import InputError
from dimred_dask.methods.base import SKLEARN_BYTES, Route
from dimred_dask.methods.rows import Rows
from dimred_dask.numerics.blocks import TILE_BYTES
from dimred_dask.quality.passes import NEIGHBORS, judge
from dimred_dask.runs import pace
from dimred_dask.runs.feed import Feed, read_blocks
from dimred_dask.runs.models import bare_model
from dimred_dask.runs.plan import Plan, row_layout
from dimred_dask.runs.progress import Progress
from dimred_dask.runs.site import NO_STAFF, Where, venue_at
from dimred_dask.settings import EvaluateSettings
from dimred_dask.storage import results
from dimred_dask.storage.arrays import open_node
from dimred_dask.storage.contents import Contents
from dimred_dask.storage.origins import model_place, original_rows
from dimred_dask.storage.places import Place, locate
from dimred_dask.storage.staging import Scratch
from dimred_dask.storage.tables import table_bytes
from dimred_dask.storage.transposing import ColumnTable

LEAST_ROWS, MOST_ROWS = 500, 2000
MOST_PRODUCTS, PROBE_BYTES = 2e11, 64_000_000
PAIR_BYTES = 40


class Evaluation:
    """Of one result, whose input has been opened and checked."""

    def __init__(self, contents: Contents, settings: EvaluateSettings) -> None:
        record = contents.record
        if "embedding" not in contents.values:
            raise InputError(
                f"{contents.path} is the output of {record['method']}, with no embedding."
            )
        self.contents, (self.source, reader) = contents, original_rows(contents, settings.input)
        table, place, self.model, ignored = self.source.table, model_place(contents), None, None
        self.is_cosine = False
        if place is not None and (fit := results.read_record(place)) is not None:
            self.is_cosine = fit["settings"].get("metric") == "cosine"
            if reader is record and fit["input"]["columns"] == table.shape[1]:
                self.model = place if fit["method"] in ("pca", "autoencoder") else None
                ignored = open_node(place / "model").attrs.get("target_column")
        skipped = record["metrics"].get("skipped_rows", 0)
        missing = "skip" if skipped else reader["settings"]["missing"]
        self.feeds = (
            Feed(table, self.source.path, missing, (), ignored),
            Feed(contents.values["embedding"], contents.path, "skip" if skipped else "error"),
        )
        self.total = contents.rows - skipped
        affordable = int(np.clip(MOST_PRODUCTS // table.values, LEAST_ROWS, MOST_ROWS))
        fitting = max(50, PROBE_BYTES // (8 * table.shape[1]))
        self.count = min(self.total, settings.rows or min(affordable, fitting))
        # Skipped rows may be drawn too.
        draws = min(contents.rows, -(-self.count * contents.rows // max(1, self.total)))
        self.drawn = np.sort(
            np.random.default_rng(settings.seed).choice(contents.rows, draws, False)
        )

    def plan(self, capacity: Capacity) -> list[Plan]:
        halved = capacity._replace(spare=capacity.spare // 2)
        return [
            feed.needs(uses_numba=True).plan_fit([self._route(feed)], halved) for feed in self.feeds
        ]

    def run(self, runner: Runner, scratch: Scratch, plans: list[Plan]) -> dict[str, Any]:
        source, embedding = (
            feed.rows(runner, scratch, plan) for feed, plan in zip(self.feeds, plans, strict=True)
        )
        labels, model = self.contents.descriptions.get("labels"), None
        named = Rows(runner, read_blocks(runner, scratch, row_layout(labels))) if labels else None
        if self.model is not None:
            model = runner.call(bare_model, self.model)
        return {
            "result": str(self.contents.path),
            "method": self.contents.method,
            "input": str(self.source.path),
            "components": self.feeds[1].table.shape[1],
            **judge(source, embedding, named, self.drawn, self.total, self.is_cosine, model),
        }

    def _route(self, feed: Feed) -> Route:
        table = feed.table
        probes = 8 * self.count * (table.shape[1] + 4 * NEIGHBORS)
        return Route(
            "evaluate",
            "3",
            1,
            task_bytes=lambda rows: (
                4 * TILE_BYTES
                + probes
                + 4 * self.is_cosine * table.block_bytes((rows, table.shape[1]))
            ),
            part_bytes=32 * self.count * NEIGHBORS,
            solve_bytes=PAIR_BYTES * self.count**2 + 4 * probes + SKLEARN_BYTES,
            model_bytes=0,
            resident_bytes=2 * probes + SKLEARN_BYTES,
            advice="lower --rows",
        )


def evaluate(
    locations: Sequence[str | Place],
    settings: EvaluateSettings,
    cluster: Where | None = None,
    progress: Progress | None = None,
) -> list[dict[str, Any]]:
    tasks = [Evaluation(Contents.of(locate(location)), settings) for location in locations]
    return run_evaluations(tasks, cluster, progress)


def run_evaluations(
    tasks: list[Evaluation], cluster: Where | None, progress: Progress | None
) -> list[dict[str, Any]]:
    size = max(table_bytes(task.source.table) for task in tasks)
    with venue_at(cluster) as venue, venue.temporary_folder() as folder:
        site = venue.site(size / pace.COMPUTING, NO_STAFF, progress or Progress())
        plans = [task.plan(site.capacity) for task in tasks]
        scratch = Scratch(folder)
        paths = [path for task in tasks for path in (task.source.path, task.contents.path)]
        layouts = [plan.fit for own in plans for plan in own if plan.fit]
        if any(each.copy_bytes or isinstance(each.table, ColumnTable) for each in layouts):
            paths.append(scratch.scratch)
        with site.runner(paths) as runner:
            return [task.run(runner, scratch, own) for task, own in zip(tasks, plans, strict=True)]
