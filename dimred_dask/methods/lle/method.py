"""LLE's settings, memory and stages."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import Runner, map_numbers
from dimred_dask.errors import InputError, count_text, size_text
from dimred_dask.methods.base import Outputs
from dimred_dask.methods.knn.graph import Graph
from dimred_dask.methods.knn.routes import check_neighbors
from dimred_dask.methods.knn.sampling import draw_sample
from dimred_dask.methods.lle.store import GATHERED_BYTES, RowStore, files_to_join, tile_rows
from dimred_dask.methods.lle.unrolling import SAMPLE_OPERATIONS, Unrolling, unrolling_bytes
from dimred_dask.methods.maps.anchors import Anchors
from dimred_dask.methods.maps.base import MapMethod, Needs, Placer, is_same_row
from dimred_dask.methods.maps.neighbours import RUN_VALUES, Neighbours, anchor_runs
from dimred_dask.methods.rows import Rows
from dimred_dask.methods.work import Work, files_hit, stage
from dimred_dask.numerics.blocks import Array, Block
from dimred_dask.numerics.lle import fill
from dimred_dask.numerics.lle.weights import Rule
from dimred_dask.settings import KNNSettings, LLESettings
from dimred_dask.storage.places import Place
from dimred_dask.storage.spill import write_spill

PILOT_BYTES = 32_000_000
LEAST_FACTOR_BYTES = 50  # for each row and neighbour: about what a surface takes
DOUBT = 1.5  # a forecast may be off by this factor; the outline then gives the true size
RECALL = 0.99  # of placed rows, which pass a wrong neighbour on to no other row


class Prepared(NamedTuple):
    runner: Runner
    store: RowStore


class LLE(MapMethod):
    settings: LLESettings
    blanks: ClassVar[dict[str, Any]] = {"embedding": np.nan, "piece": -1}
    depends_on_rows = True
    preparing_passes = placing_passes = 1

    def __init__(self, settings: LLESettings, shape: tuple[int, int], seed: int) -> None:
        super().__init__(settings, shape, seed)
        rows, columns = shape
        check_neighbors(settings.neighbors, rows, True)
        if settings.components > (most := min(rows - 1, columns)):
            raise InputError(
                f"-k must be from 1 to {most} for {count_text(rows, 'row')} and "
                f"{count_text(columns, 'column')}, not {settings.components}."
            )
        self.search = KNNSettings(min(settings.neighbors + 1, rows - 1), exact=True)
        self.placing = KNNSettings(self.search.neighbors, recall=RECALL)
        self.graph_neighbors = self.fewest_neighbors = settings.neighbors
        self.rule = Rule(settings.neighbors, settings.regularization)
        # The ordering counts the pattern and its transpose in 32 bits.
        self.most_anchors //= 2 * (settings.neighbors + 1)

    def needs(self, anchors: int, row_bytes: int) -> Needs:
        edges = anchors * self.settings.neighbors
        task = 6 * GATHERED_BYTES + 40 * RUN_VALUES // 4
        solve = unrolling_bytes(anchors, self.settings, LEAST_FACTOR_BYTES * edges)
        return Needs(task, solve, anchors * row_bytes + 16 * edges)

    def work(self, anchors: int, others: int, row_bytes: int, blocks: int, parts: int) -> Work:
        count, stored = self.search.neighbors, row_bytes + 8
        runs = len(anchor_runs(anchors, 4 * count))
        step = files_to_join(blocks, anchors, anchors + others)
        files, tile = -(-blocks // step), min(anchors, tile_rows(count, stored))
        gathers = (anchors + others) / tile * (1 + files_hit(files, tile * count))
        work = stage(runs) + Work(
            scratch_bytes=self.needs(anchors, stored).scratch + others * stored,
            scratch_opens=int(gathers) + runs * (parts + 1),
        )
        if step > 1:
            work += stage(files) + Work(scratch_bytes=anchors * stored, scratch_opens=blocks)
        return work

    def placing_scratch(self, others: int, row_bytes: int) -> int:
        return others * (row_bytes + 8)

    def affordable_anchors(self, rows: Rows, most: int, room: int, row_bytes: int) -> int:
        def fits(count: int, factor_bytes: float) -> bool:
            return unrolling_bytes(count, self.settings, factor_bytes) <= room

        size = min(most, fill.PILOT_ROWS, max(2000, PILOT_BYTES // row_bytes))
        if most <= 2 * size or fits(most, 8 * most**2):
            return most
        sample = draw_sample(rows.numbered(), size, self.seed, "sample")
        forecast = rows.runner.call(
            _foresee, sample, self.settings, self.seed, stage="foresee fill"
        )
        if (growths := rows.runner.fetch(tuple, forecast)) == ():
            return most
        memory, work = growths
        if most == rows.count and fits(most, memory.at(most) / DOUBT):
            return most
        rows.runner.progress.note(
            f"an exact solve needs about {size_text(memory.at(rows.count))}: laying out a sample"
        )
        while most > size and not (
            fits(most, DOUBT * memory.at(most)) and work.at(most) <= SAMPLE_OPERATIONS
        ):
            most = int(0.98 * most)
        return most

    def prepare(self, rows: Rows, scratch: Place) -> Prepared:
        return Prepared(rows.runner, RowStore.of(rows, scratch / "anchors"))

    def solve(
        self, prepared: Prepared, anchors: Delayed, neighbours: Neighbours, room: int
    ) -> Delayed:
        runner, store = prepared
        runs = anchor_runs(store.count, 4 * neighbours.width)
        files = [store.folder / f"weights/{number}" for number in range(len(runs))]
        task = partial(_weigh, store, neighbours, self.rule, runs, files[0].parent)
        runner.drain("weights", map_numbers(task, len(runs), anchors))
        job = Unrolling(store, files, self.settings, room)
        return runner.call_alone("solve", 1, job.solve)

    def solve_bytes(self, metrics: dict[str, Any]) -> int:
        factor_bytes = metrics.get("factor_bytes", 0)
        return unrolling_bytes(metrics["laid_out_rows"], self.settings, factor_bytes)

    def placer(self, prepared: Prepared, others: Rows, graph: Graph, scratch: Place) -> Placer:
        asking = RowStore.of(others, scratch / "others", prepared.store.is_sparse)
        return partial(_place, prepared.store, asking, graph, self.rule)

    def members(self, rows: int, dtype: np.dtype[Any]) -> Outputs:
        return super().members(rows, dtype) | {"piece": np.zeros(rows, np.int32)}


def _foresee(
    sample: tuple[Array, Block], settings: LLESettings, seed: int
) -> tuple[fill.Growth, ...]:
    """Nothing if skipped rows have left too few to tell."""
    if len(sample[0]) < 2 * fill.PILOT_RATIO:
        return ()
    return fill.foresee(sample[1], settings.neighbors, np.random.default_rng(seed))


def _weigh(
    store: RowStore,
    neighbours: Neighbours,
    rule: Rule,
    runs: list[slice],
    folder: Place,
    number: int,
    anchors: Anchors,
) -> None:
    indices, distances = neighbours.read(runs[number], anchors)
    numbers, is_used = np.arange(runs[number].start, runs[number].stop), np.isfinite(distances)
    weights = store.weights(store, numbers, indices, is_used, rule)
    is_used = weights != 0
    edges = {"indices": indices, "distances": distances, "weights": weights}
    arrays = {name: values[is_used] for name, values in edges.items()}
    write_spill(folder / str(number), {"counts": is_used.sum(axis=1), **arrays})


def _place(
    store: RowStore,
    asking: RowStore,
    graph: Graph,
    rule: Rule,
    run: slice,
    members: Outputs,
) -> Outputs:
    """A row joins the piece of its nearest anchor, and is rebuilt from that piece alone."""
    found, positions = graph.read(run), members["embedding"]
    rows = np.flatnonzero(~found["skipped"])
    indices = found["indices"][rows]
    pieces = members["piece"][indices]
    is_used = pieces == pieces[:, :1]
    is_used[is_same_row(found["distances"][rows]), 1:] = False
    weights = store.weights(asking, rows + run.start, indices, is_used, rule)
    outputs = {
        "embedding": np.full((run.stop - run.start, positions.shape[1]), np.nan),
        "piece": np.full(run.stop - run.start, -1, np.int32),
    }
    outputs["embedding"][rows] = np.einsum("ij,ijk->ik", weights, positions[indices])
    outputs["piece"][rows] = pieces[:, 0]
    return outputs
