"""Places new rows in a map, each by its own neighbours alone.

A row goes where the pulls of its neighbours balance. With t-SNE's heavy tails that is inside the
group that holds most of its weight, and never in the gap between two groups.
"""

import numpy as np

from dimred_dask.numerics.blocks import Array, spans
from dimred_dask.numerics.tsne.affinities import conditional

NEIGHBOURS, PERPLEXITY = 15, 5
STARTS, STEPS = 6, 10
TILE_ROWS = 2048


def place(indices: Array, squares: Array, positions: Array) -> Array:
    placed = np.empty((len(indices), positions.shape[1]))
    for tile in spans(len(indices), TILE_ROWS):
        around = np.moveaxis(positions[indices[tile]].astype(np.float64), 2, 0).copy()
        placed[tile] = _settle(around, conditional(squares[tile], PERPLEXITY)).T
    return placed


def _settle(around: Array, weights: Array) -> Array:
    """From the best of the nearest neighbours' places, by reweighted means. Axes come first."""

    def denominators(points: Array) -> Array:
        return 1 + np.square(around - points[..., None]).sum(axis=0)

    costs = [
        (weights * np.log(denominators(around[..., rank]))).sum(axis=1)
        for rank in range(min(STARTS, weights.shape[1]))
    ]
    points = around[:, np.arange(len(weights)), np.argmin(costs, axis=0)]
    for _ in range(STEPS):
        strengths = weights / denominators(points)
        points = (around * strengths).sum(axis=2) / strengths.sum(axis=1)
    return points
