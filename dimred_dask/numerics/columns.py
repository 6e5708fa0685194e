"""Count, mean and spread of each column, merged over blocks. Missing values are passed over."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dimred_dask.numerics.blocks import Array, Block, row_tiles
from dimred_dask.numerics.missing import is_complete


class ColumnMoments(NamedTuple):
    counts: Array
    means: Array  # 0 for a column with no value
    squares: Array  # summed squared distances from the mean; exactly 0 for a constant column

    def scale(self, standardize: bool) -> Array:
        """What each centred column is divided by."""
        if not standardize:
            return np.ones_like(self.means)
        return np.sqrt(np.where(self.squares > 0, self.squares / np.maximum(self.counts, 1), 1))


def column_moments(block: Block) -> ColumnMoments:
    if sparse.issparse(block):
        return _sparse_moments(block)
    tiles = (_tile_moments(block[rows]) for rows in row_tiles(*block.shape))
    total = next(tiles)
    for tile in tiles:
        total = merge_column_moments(total, tile)
    return total


def merge_column_moments(*parts: ColumnMoments) -> ColumnMoments:
    counts, means, squares = parts[0]
    for part in parts[1:]:
        share = part.counts / np.maximum(counts + part.counts, 1)
        gap = part.means - means
        squares = squares + part.squares + counts * share * gap * gap
        counts, means = counts + part.counts, means + share * gap
    return ColumnMoments(counts, means, squares)


def _tile_moments(tile: Array) -> ColumnMoments:
    rows, columns = tile.shape
    counts, anchors, absent = np.full(columns, rows), tile[0], None
    if not is_complete(tile):
        absent = ~np.isfinite(tile)
        counts = rows - absent.sum(axis=0)
        anchors = np.where(counts > 0, tile[absent.argmin(axis=0), np.arange(columns)], 0)
        tile = np.where(absent, anchors, tile)
    # Offsets from a value of the column keep constant columns exact.
    offsets = np.subtract(tile, anchors, dtype=np.float64)
    drift = offsets.sum(axis=0) / np.maximum(counts, 1)
    offsets -= drift
    if absent is not None:
        offsets[absent] = 0
    return ColumnMoments(counts, anchors + drift, np.einsum("ij,ij->j", offsets, offsets))


def _sparse_moments(block: Block) -> ColumnMoments:
    from dimred_dask.numerics import sparse_kernels

    rows, columns = block.shape
    stored, absent, means, squares = sparse_kernels.column_moments(block)
    zeros = ColumnMoments(rows - stored - absent, np.zeros(columns), np.zeros(columns))
    return merge_column_moments(ColumnMoments(stored, means, squares), zeros)
