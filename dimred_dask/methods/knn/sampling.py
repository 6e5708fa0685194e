"""Seeded samples of rows that do not depend on the blocks."""

from functools import partial
from typing import NamedTuple

import numpy as np
from dask.delayed import Delayed

from dimred_dask.methods.rows import Rows, stack
from dimred_dask.numerics.blocks import Array, Block, float_type
from dimred_dask.numerics.chance import chances


class Draw(NamedTuple):
    """One row at a random place in each of `size` equal runs."""

    total: int
    size: int
    seed: int

    def runs(self, rows: Array) -> Array:
        """The run of each row that is drawn, and -1 for the others."""
        if self.size >= self.total:
            return rows
        total, count, one = np.uint64(self.total), np.uint64(self.size), np.uint64(1)
        runs = ((rows.astype(np.uint64) + one) * count - one) // total
        starts, stops = runs * total // count, (runs + one) * total // count
        places = (chances(runs, self.seed) * (stops - starts)).astype(np.uint64)
        return np.where(rows == starts + places, runs.astype(np.int64), -1)


def draw_sample(rows: Rows, count: int, seed: int, stage: str) -> Delayed:
    """Of numbered rows: their numbers and their values, on one worker."""
    return rows.reduce(stage, partial(_sample_block, Draw(rows.count, count, seed)), stack)


def _sample_block(draw: Draw, block: Block, rows: Array) -> tuple[Array, Block]:
    taken = draw.runs(rows) >= 0
    taken[0] |= not taken.any()  # or skipped rows could leave the sample empty
    return rows[taken], block[taken].astype(float_type(block.dtype))
