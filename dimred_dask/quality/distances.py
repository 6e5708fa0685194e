"""From sampled rows to one block of all rows, in float64."""

from typing import Any, NamedTuple

import numpy as np

from dimred_dask.numerics.blocks import Array, Block, dense, is_thin, row_tiles, spans
from dimred_dask.numerics.compiled import lean_kernel
from dimred_dask.numerics.products import Centred

TILE_ROWS, TILE_PROBES = 1024, 256
ROUNDING = 1e-12  # of the squared lengths: what the expanded distance may be off by


class Probes(NamedTuple):
    numbers: Array  # rising
    rows: Array  # less `centre`, which keeps an offset from costing digits
    centre: Array

    @classmethod
    def of(cls, numbers: Array, rows: Block) -> "Probes":
        values = dense(rows).astype(np.float64)
        centre = values.mean(axis=0)
        return cls(numbers, values - centre, centre)


class Nearest(NamedTuple):
    distances: Array  # (probes, count), nearest first
    numbers: Array


def nearest_in(block: Block, numbers: Array, probes: Probes, count: int) -> Nearest:
    """A probe is not its own neighbour."""
    from sklearn.neighbors import NearestNeighbors

    found = []
    for rows in row_tiles(*block.shape):
        tile = dense(block[rows]) - probes.centre
        search = NearestNeighbors(n_neighbors=min(count + 1, len(tile))).fit(tile)
        distances, places = search.kneighbors(probes.rows)
        own = numbers[rows][places]
        found.append(Nearest(np.where(own == probes.numbers[:, None], np.inf, distances), own))
    return merge_nearest(count, *found)


def merge_nearest(count: int, *parts: Nearest) -> Nearest:
    distances, numbers = (np.hstack(pieces) for pieces in zip(*parts, strict=True))
    order = np.lexsort((numbers, distances))[:, :count]
    return Nearest(*(np.take_along_axis(each, order, 1) for each in (distances, numbers)))


def squares_to(block: Block, numbers: Array, probes: Probes, others: Array) -> Array:
    """From each probe to those of its `others` that lie in the block; 0 for the rest."""
    places = np.searchsorted(numbers, others).clip(max=len(numbers) - 1)
    pairs, squares = np.argwhere(numbers[places] == others), np.zeros(others.shape)
    for span in row_tiles(len(pairs), block.shape[1]):
        which = tuple(pairs[span].T)
        gaps = dense(block[places[which]]) - probes.centre - probes.rows[which[0]]
        squares[which] = np.einsum("ij,ij->i", gaps, gaps)
    return squares


def count_nearer(block: Block, numbers: Array, probes: Probes, squares: Array) -> Array:
    """For each of a probe's squared distances, the other rows that are nearer; then, in as many
    more columns, those that are nearer or equal to rounding."""
    own = np.einsum("ij,ij->i", probes.rows, probes.rows)[:, None]
    # A row is nearer if half its squared length, less its product with the probe, is below this.
    slack = ROUNDING * (own + squares)
    limits = np.hstack([squares - own - slack, squares - own + slack]) / 2
    counts = np.zeros(limits.shape, np.int64)
    step = max(16, min(TILE_ROWS, 1_000_000 // block.shape[1])) if not is_thin(block) else TILE_ROWS
    for rows in spans(block.shape[0], step):
        part, first = block[rows], numbers[rows]
        if is_thin(part):
            centred = Centred(part, probes.centre, np.float64)
            halves = centred.squared_lengths(np.ones(part.shape[1])) / 2
        else:
            tile = dense(part) - probes.centre
            halves = np.einsum("ij,ij->i", tile, tile) / 2
        for some in spans(len(own), TILE_PROBES):
            if is_thin(part):
                products = np.ascontiguousarray(centred.times(probes.rows[some].T).T)
            else:
                products = probes.rows[some] @ tile.T
            places = np.searchsorted(first, probes.numbers[some]).clip(max=len(first) - 1)
            is_here = first[places] == probes.numbers[some]
            products[is_here, places[is_here]] = -np.inf
            _count_below(products, halves, limits[some], counts[some])
    return counts


@lean_kernel
def _count_below(products: Any, halves: Any, limits: Any, counts: Any) -> None:
    for probe in range(len(products)):
        row = products[probe]
        for at in range(len(row)):
            row[at] = halves[at] - row[at]
        for which in range(limits.shape[1]):
            limit, below = limits[probe, which], 0
            for at in range(len(row)):
                below += row[at] < limit
            counts[probe, which] += below
