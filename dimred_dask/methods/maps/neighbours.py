"""The anchors' neighbours among the anchors, from a search or from a stored graph."""

from functools import partial
from typing import NamedTuple

import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import Runner, map_numbers
from dimred_dask.methods.knn.graph import Graph
from dimred_dask.methods.maps.anchors import Anchors
from dimred_dask.numerics.blocks import Array, spans
from dimred_dask.storage.arrays import StoredArray

RUN_VALUES = 1 << 20  # neighbours that one task handles


class FoundNeighbours(NamedTuple):
    graph: Graph

    @property
    def width(self) -> int:
        return self.graph.count

    def read(self, run: slice, _: Anchors) -> tuple[Array, Array]:
        """Anchor numbers and distances, nearest first."""
        found = self.graph.read(run)
        return found["indices"], found["distances"]


class StoredNeighbours(NamedTuple):
    indices: StoredArray
    distances: StoredArray
    width: int

    def read(self, run: slice, anchors: Anchors) -> tuple[Array, Array]:
        """Copies are left out. A row with too few others is padded with infinite distances."""
        rows, pieces = anchors.rows[run], []
        for among in np.split(rows, np.flatnonzero(np.diff(rows // self.indices.chunks[0])) + 1):
            span = slice(int(among[0]), int(among[-1]) + 1)
            indices, distances = (
                stored.read(span)[among - span.start] for stored in (self.indices, self.distances)
            )
            numbers = anchors.numbers[indices]
            if anchors.counts.copies:
                distances[anchors.rows[numbers] != indices] = np.inf
                order = np.argsort(distances, axis=1, kind="stable")
                numbers, distances = (np.take_along_axis(x, order, 1) for x in (numbers, distances))
            pieces.append((numbers[:, : self.width], distances[:, : self.width]))
        numbers, distances = map(np.concatenate, zip(*pieces, strict=True))
        return numbers, distances

    def fewest(self, runner: Runner, anchors: Delayed, count: int) -> int:
        """The least number of neighbours that copies have left to an anchor."""
        runs = anchor_runs(count, self.width)
        tasks = map_numbers(partial(_fewest, self, runs), len(runs), anchors)
        return runner.fetch(int, runner.fold("check the graph", tasks, _least))


Neighbours = FoundNeighbours | StoredNeighbours


def anchor_runs(count: int, row_values: int) -> list[slice]:
    return list(spans(count, max(1, RUN_VALUES // row_values)))


def _fewest(stored: StoredNeighbours, runs: list[slice], number: int, anchors: Anchors) -> int:
    return int(np.isfinite(stored.read(runs[number], anchors)[1]).sum(axis=1).min())


def _least(*counts: int) -> int:
    return min(counts)
