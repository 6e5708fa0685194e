"""Foresees the size of the factors from those of two small samples.

Fill grows with a power of the rows: a little over 1 on a surface, about 2 in many dimensions.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dimred_dask.numerics.blocks import Array, Block
from dimred_dask.numerics.lle.symbolic import outline
from dimred_dask.numerics.neighbors import keys, recall
from dimred_dask.numerics.neighbors.cells import make_cells
from dimred_dask.numerics.neighbors.search import Search
from dimred_dask.numerics.neighbors.space import choose_space

PILOT_ROWS, PILOT_RATIO = 12_000, 4


class Growth(NamedTuple):
    """An amount at some number of rows, and the power with which it grows."""

    rows: int
    amount: float
    power: float

    def at(self, rows: int) -> float:
        return self.amount * (rows / self.rows) ** self.power


def foresee(sample: Block, neighbors: int, rng: np.random.Generator) -> tuple[Growth, Growth]:
    """The factors' bytes, and the operations that make them."""
    space, rows = choose_space(sample, False, rng), sample.shape[0]
    order, costs = rng.permutation(rows), []
    for size in (rows // PILOT_RATIO, rows):
        count = min(neighbors, size - 1)
        cells = make_cells(space.points(sample[order[:size]], np.arange(size)), count + 1, rounds=0)
        search = Search(cells, count, True, sample.shape[1], None, recall.EXACT)
        search.offer(cells)
        shape = outline(_graph(keys.key_rows(search.neighbours()[1])))
        costs.append((shape.nbytes, shape.operations))
    memory, work = (
        Growth(rows, large, min(max(math.log(large / small, PILOT_RATIO), 1), most))
        for small, large, most in zip(*costs, (2, 3), strict=True)
    )
    return memory, work


def _graph(indices: Array) -> sparse.csr_array:
    rows, count = indices.shape
    parts = (np.ones(indices.size, bool), indices.ravel(), np.arange(rows + 1) * count)
    return sparse.csr_array(parts, (rows, rows))
