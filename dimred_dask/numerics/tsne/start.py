"""Where the rows start, and an order in which neighbours lie close in memory."""

from typing import NamedTuple

import numpy as np

from dimred_dask.numerics.blocks import Array, Block
from dimred_dask.numerics.lengths import squared_lengths
from dimred_dask.numerics.neighbors.partition import split_into_cells
from dimred_dask.numerics.neighbors.space import Space, leading_axes, raw_space

AXES = 12  # order the rows; the first of them give the start
SPREAD, JITTER = 1e-4, 0.01
OUTLYING = 10  # times the distance from the middle that nine tenths of the rows are within


class Start(NamedTuple):
    ranks: Array  # each row's place in the order
    positions: Array  # by rank


def leading_space(sample: Block, is_cosine: bool, rng: np.random.Generator) -> Space:
    """Principal axes, without the far outliers that would claim them."""
    space = raw_space(sample, is_cosine, rng)
    rows = space.prepare(sample)
    gaps = squared_lengths(rows if space.is_sparse else rows - np.median(rows[:256], axis=0))
    rows = rows[gaps <= OUTLYING**2 * np.quantile(gaps, 0.9, method="higher")]
    return space._replace(**leading_axes(rows, AXES, rng))


def choose_start(
    coordinates: Array, dimensions: int, follows_axes: bool, rng: np.random.Generator
) -> Start:
    order, ranks = np.arange(len(coordinates)), np.empty(len(coordinates), np.uint32)
    split_into_cells(coordinates, order)
    ranks[order] = np.arange(len(order))
    # Jitter parts rows that the axes do not, and opens dimensions that the input lacks.
    positions = rng.standard_normal((len(order), dimensions), np.float32)
    if follows_axes:
        leading = coordinates[:, :dimensions] - np.median(coordinates[:, :dimensions], axis=0)
        width = np.quantile(np.abs(leading), 0.9, axis=0, method="higher").max()
        if width > 0:
            positions *= JITTER
            positions[:, : leading.shape[1]] += np.clip(leading, -3 * width, 3 * width) / width
    return Start(ranks, positions[order] * np.float32(SPREAD))
