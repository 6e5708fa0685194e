"""A seeded sample of rows with their numbers, gathered on one worker."""

from functools import partial

import numpy as np
from dask.delayed import Delayed

from dimred_dask.methods.rows import Rows
from dimred_dask.numerics.blocks import Array, Block, float_type, stacked


def draw_sample(rows: Rows, count: int, seed: int, stage: str) -> Delayed:
    """The same rows whatever the blocks: one at a random place in each of `count` equal runs."""
    total = rows.values.shape[0]
    return rows.reduce(stage, partial(_sample_block, total, min(count, total), seed), _stack)


def _sample_block(
    total: int, count: int, seed: int, block: Block, rows: Array
) -> tuple[Array, Block]:
    edges = np.arange(count + 1) * total // count
    chosen = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
    taken = np.isin(rows, chosen[slice(*np.searchsorted(chosen, [rows[0], rows[-1] + 1]))])
    taken[0] |= not taken.any()  # or skipped rows could leave the sample empty
    return rows[taken], block[taken].astype(float_type(block.dtype))


def _stack(*parts: tuple[Array, Block]) -> tuple[Array, Block]:
    rows, blocks = zip(*parts, strict=True)
    return np.concatenate(rows), stacked(blocks)
