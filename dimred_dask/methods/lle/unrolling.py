"""LLE's one large task: each piece of the graph is unrolled by itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from dimred_dask.cluster.runner import Station
from dimred_dask.errors import TooLargeError
from dimred_dask.methods.lle.store import RowStore
from dimred_dask.methods.maps.base import Solution
from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.crew import Crew
from dimred_dask.numerics.lle import pieces
from dimred_dask.numerics.lle.bottom import Bottom, bottom_vectors, solver_bytes
from dimred_dask.numerics.lle.symbolic import Outline
from dimred_dask.numerics.lle.weights import Rule
from dimred_dask.settings import LLESettings
from dimred_dask.storage.places import Place
from dimred_dask.storage.spill import read_spill

EDGE_BYTES = 90  # the weights in several orders, and their pattern while it is analysed
LEFTOVER_BYTES = 150_000_000  # freed by earlier stages, but kept by the allocator
# Once a sample must do, a larger one gains little, and its time grows with up to rows³.
SAMPLE_OPERATIONS = 1e12
# With few neighbours, a class that is all but closed also takes an axis for a handful of rows.
FEW_NEIGHBORS, COLLAPSED_SPREAD = 8, 0.1
# A repaired piece is smoothed until each axis moves this share of its rows, not just a few.
LEAST_SPREAD, SMOOTHING, MOST_REGULARIZATION = 0.25, 10, 1.0


def unrolling_bytes(rows: int, settings: LLESettings, factor_bytes: float) -> int:
    size = rows * EDGE_BYTES * settings.neighbors + solver_bytes(rows, settings.components)
    return int(size + factor_bytes + min(size + factor_bytes / 4, LEFTOVER_BYTES))


@dataclass(frozen=True)
class Unrolling:
    store: RowStore
    files: list[Place]  # runs of anchors, with their neighbours, distances and weights
    settings: LLESettings
    room: int

    def solve(self, station: Station) -> Solution:
        weights, distances = self._read()
        labels = pieces.find_pieces(distances)
        classes, is_closed = pieces.closed_classes(distances)
        listings = np.bincount(weights.indices, minlength=len(labels)) * is_closed[classes]
        order, found, regularizations = np.argsort(labels, kind="stable"), [], []
        has_few = self.settings.neighbors < FEW_NEIGHBORS
        with Crew(station.threads) as crew:
            for rows, piece, lengths in _split(order, labels, weights, distances):
                bottom = None
                if is_closed[np.unique(classes[rows])].sum() == 1:
                    bottom = self._bottom(piece, int(listings[rows].argmax()), crew)
                if bottom is None or (has_few and bottom.spread < COLLAPSED_SPREAD):
                    bottom, regularization = self._repair(rows, lengths, crew)
                    regularizations.append(regularization)
                found.append(bottom)
        embedding = np.empty((len(labels), self.settings.components))
        embedding[order] = pieces.arrange([bottom.vectors for bottom in found])
        values = np.array([bottom.values for bottom in found])
        metrics = {
            "neighbors": min(self.settings.neighbors, len(labels) - 1),
            "reconstruction_cost": float(np.bincount(labels) @ values.sum(axis=1) / len(labels)),
            "eigen_residual": max(bottom.residual for bottom in found),
            "spread": found[0].spread,
            "pieces": len(found),
            "repaired_pieces": len(regularizations),
            "regularization": max(regularizations, default=self.settings.regularization),
            "factor_bytes": max(bottom.factor_bytes for bottom in found),
        }
        extras = {"eigenvalues": (values, ("piece", "component"))}
        return Solution({"embedding": embedding, "piece": labels}, metrics, extras)

    def _read(self) -> tuple[Any, Any]:
        runs = [read_spill(file).values() for file in self.files]
        counts, indices, distances, weights = map(np.concatenate, zip(*runs, strict=True))
        offsets = np.concatenate([[0], np.cumsum(counts)])
        offsets = offsets.astype(np.int32 if offsets[-1] < 2**31 else np.int64)
        # Sparse arithmetic would drop an edge of length 0.
        distances = np.maximum(distances, np.finfo(np.float32).tiny)
        shape = (len(counts), len(counts))
        return (
            sparse.csr_array((weights, indices, offsets), shape),
            sparse.csr_array((distances, indices.copy(), offsets), shape),
        )

    def _bottom(self, weights: Any, pin: int, crew: Crew) -> Bottom:
        return bottom_vectors(weights, pin, self.settings.components, self._admit, crew)

    def _admit(self, shape: Outline) -> None:
        needed = unrolling_bytes(self.store.count, self.settings, shape.nbytes)
        if needed > self.room:
            slowness = shape.operations / SAMPLE_OPERATIONS
            raise TooLargeError(max(needed / self.room, slowness ** (1 / 3)))

    def _repair(self, rows: Array, distances: Any, crew: Crew) -> tuple[Bottom, float]:
        """Widen the neighbourhoods. Also returns the regularization that it took."""
        graph, regularization = pieces.opened(distances), self.settings.regularization
        classes, is_closed = pieces.closed_classes(graph)
        pin = int(np.argmax(np.bincount(graph.indices, minlength=len(rows)) * is_closed[classes]))
        weights, degrees = graph.astype(np.float64), np.diff(graph.indptr)
        while True:
            for degree in np.unique(degrees).tolist():
                among = np.flatnonzero(degrees == degree)
                entries = weights.indptr[among, None] + np.arange(degree)
                lists, is_used = rows[weights.indices[entries]], np.ones(entries.shape, bool)
                weights.data[entries] = self.store.weights(
                    self.store, rows[among], lists, is_used, Rule(degree, regularization)
                )
            bottom = self._bottom(weights, pin, crew)
            if bottom.spread >= LEAST_SPREAD or regularization >= MOST_REGULARIZATION:
                return bottom, regularization
            regularization = min(SMOOTHING * regularization, MOST_REGULARIZATION)


def _split(order: Array, labels: Array, *graphs: Any) -> Iterator[tuple[Any, ...]]:
    """Each piece's rows, with its part of each graph."""
    if not labels.any():
        yield order, *graphs
        return
    graphs, start = tuple(graph[order][:, order] for graph in graphs), 0
    for stop in np.cumsum(np.bincount(labels)).tolist():
        yield order[start:stop], *(graph[start:stop, start:stop] for graph in graphs)
        start = stop
