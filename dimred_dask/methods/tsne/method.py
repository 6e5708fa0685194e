"""t-SNE's settings, memory and stages."""

import math
import time
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import Runner, Station
from dimred_dask.errors import DimredError, InputError, count_text
from dimred_dask.methods.base import Outputs
from dimred_dask.methods.knn.graph import Graph
from dimred_dask.methods.knn.sampling import draw_sample
from dimred_dask.methods.maps.base import MapMethod, Needs, Placer, Solution, is_same_row
from dimred_dask.methods.maps.neighbours import RUN_VALUES, Neighbours, anchor_runs
from dimred_dask.methods.rows import Rows, stack
from dimred_dask.methods.tsne import bands
from dimred_dask.methods.work import Work, stage
from dimred_dask.numerics.blocks import Array, Block
from dimred_dask.numerics.neighbors.space import Space
from dimred_dask.numerics.tsne import layout, mesh, placing, start
from dimred_dask.numerics.tsne.affinities import EDGE_BYTES
from dimred_dask.settings import MOST_NEIGHBORS, KNNSettings, TSNESettings
from dimred_dask.storage.places import Place

PERPLEXITY, NEIGHBOURS_A_PERPLEXITY = 30, 3
RECALL = 0.98  # the neighbours missed are mostly far ones, whose weights are the least
REDUCED_COLUMNS, WIDE_COLUMNS, REDUCING_ROWS = 50, 100, 500
START_SAMPLE_BYTES, START_SAMPLE_ROWS = 16_000_000, 8192
STATE_BYTES = 80  # of a layout, for each row and pair of dimensions
PADDING_EDGES = 8
CHECKPOINT, CHECKPOINT_SECONDS = "layout", 5


class Prepared(NamedTuple):
    runner: Runner
    anchors: int
    start: Delayed
    folder: Place


class TSNE(MapMethod):
    settings: TSNESettings
    preparing_passes = 2

    def __init__(self, settings: TSNESettings, shape: tuple[int, int], seed: int) -> None:
        super().__init__(settings, shape, seed)
        rows = shape[0]
        if rows < 2:
            raise InputError("t-SNE needs at least 2 rows, and the input has 1.")
        most = min(rows - 1, MOST_NEIGHBORS // NEIGHBOURS_A_PERPLEXITY)
        if (settings.perplexity or 0) > most:
            raise InputError(
                f"--perplexity must be from 1 to {most} for {count_text(rows, 'row')}, "
                f"not {settings.perplexity:g}."
            )
        perplexity = self.perplexity(rows)
        count = min(rows - 1, math.ceil(NEIGHBOURS_A_PERPLEXITY * perplexity))
        self.search = KNNSettings(count, settings.metric, recall=RECALL)
        self.placing = KNNSettings(min(rows, placing.NEIGHBOURS), settings.metric, recall=RECALL)
        self.graph_neighbors = count
        self.fewest_neighbors = min(count, math.ceil(2 * perplexity))

    def perplexity(self, rows: int) -> float:
        """Copies and skipped rows may leave fewer rows than the settings were checked against."""
        if self.settings.perplexity is None:
            return max(1, min(PERPLEXITY, (rows - 1) / NEIGHBOURS_A_PERPLEXITY))
        return min(self.settings.perplexity, rows - 1)

    def reduced_width(self, rows: int, columns: int, is_sparse: bool) -> int:
        width = self.settings.pca
        if width is None:
            is_wide = (is_sparse or columns > WIDE_COLUMNS) and rows > REDUCING_ROWS
            width = REDUCED_COLUMNS * (is_wide and not self.settings.graph)
        return width if width < min(rows, columns) else 0

    def needs(self, anchors: int, row_bytes: int) -> Needs:
        count, dimensions = self.search.neighbors, self.settings.components
        edges = anchors * (2 * count + PADDING_EDGES)  # if no neighbour is mutual
        field = mesh.NODE_BYTES * mesh.most_nodes(anchors) ** 2 if dimensions == 2 else 60 * anchors
        solve = EDGE_BYTES * edges + STATE_BYTES * anchors * math.ceil(dimensions / 2) + field
        task = 40 * min(RUN_VALUES, edges) + 16 * min(bands.BAND_EDGES, edges) + 16 * anchors
        return Needs(task, solve, EDGE_BYTES * edges + 8 * anchors * count)

    def work(self, anchors: int, others: int, row_bytes: int, blocks: int, parts: int) -> Work:
        runs = len(anchor_runs(anchors, self.search.neighbors))
        count = ((anchors - 1) >> bands.band_shift(self.search.neighbors)) + 1
        spilled = Work(
            scratch_bytes=self.needs(anchors, row_bytes).scratch,
            scratch_opens=runs * (parts + count) + count,
        )
        return stage(runs, 4) + stage(count) + spilled

    def prepare(self, rows: Rows, scratch: Place) -> Prepared:
        runner, columns = rows.runner, rows.values.shape[1]
        size = min(START_SAMPLE_ROWS, max(256, START_SAMPLE_BYTES // (8 * columns)))
        sample = draw_sample(rows, size, self.seed, "find axes")
        space = runner.call(_leading_space, sample, self.is_cosine, self.seed)
        coordinates = rows.reduce("project", _project, stack, space)
        placed = runner.call(_start, coordinates, self.settings, self.seed, stage="order rows")
        return Prepared(runner, rows.count, placed, scratch)

    def solve(
        self, prepared: Prepared, anchors: Delayed, neighbours: Neighbours, room: int
    ) -> Delayed:
        runner, count, placed, folder = prepared
        perplexity = self.perplexity(count)
        job = bands.Bands(folder, count, neighbours, perplexity, self.is_cosine)
        job.build(runner, anchors, runner.call(attrgetter("ranks"), placed))
        schedule = layout.Schedule(
            self.settings.iterations, self.settings.early_exaggeration, self.settings.exaggeration
        )
        steps = -(-schedule.iterations // layout.REPORT_EVERY)
        return runner.call_alone("lay out", steps, _lay_out, job, placed, schedule)

    def prepare_placing(self, rows: Rows, scratch: Place) -> None:
        return None

    def placer(
        self, prepared: Prepared | None, others: Rows, graph: Graph, scratch: Place
    ) -> Placer:
        return partial(_place, graph)


def _leading_space(sample: tuple[Array, Block], is_cosine: bool, seed: int) -> Space:
    return start.leading_space(sample[1], is_cosine, np.random.default_rng(seed))


def _project(block: Block, rows: Array, space: Space) -> tuple[Array]:
    return (space.points(block, rows).coordinates,)


def _start(coordinates: tuple[Array], settings: TSNESettings, seed: int) -> start.Start:
    rng = np.random.default_rng(seed)
    return start.choose_start(coordinates[0], settings.components, settings.start == "pca", rng)


def _lay_out(
    station: Station, job: bands.Bands, placed: start.Start, schedule: layout.Schedule
) -> Solution:
    def report(done: int, divergence: float) -> None:
        station.tick(f"iteration {done} of {schedule.iterations}, KL {divergence:.3f}")

    journal, saved_at = station.journal, time.monotonic()

    def offer(checkpoint: layout.Checkpoint) -> None:
        nonlocal saved_at
        if journal and time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
            journal.write(CHECKPOINT, checkpoint)
            saved_at = time.monotonic()

    resumed = journal.read(CHECKPOINT) if journal and journal.has(CHECKPOINT) else None
    positions, history = layout.lay_out(
        job.read(), placed.positions, schedule, station.threads, report, offer, resumed
    )
    if not np.isfinite(positions).all():
        raise DimredError("The layout diverged, so nothing was published.")
    metrics = {"kl_divergence": float(history[-1, 1]), "perplexity": job.perplexity}
    extras = {
        "kl_iterations": (history[:, 0].astype(np.int64), ("report",)),
        "kl_divergence": (history[:, 1], ("report",)),
    }
    return Solution({"embedding": positions[placed.ranks]}, metrics, extras)


def _place(graph: Graph, run: slice, members: Outputs) -> Outputs:
    found, positions = graph.read(run), members["embedding"]
    embedding = np.full((run.stop - run.start, positions.shape[1]), np.nan, positions.dtype)
    rows = ~found["skipped"]
    squares = bands.squares_of(found["distances"][rows], graph.space.is_cosine)
    embedding[rows] = placing.place(found["indices"][rows], squares, positions)
    is_same = is_same_row(found["distances"])
    embedding[is_same] = positions[found["indices"][is_same, 0]]
    return {"embedding": embedding}
