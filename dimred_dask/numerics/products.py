"""Products with a centred block, without ever holding the centred block."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dimred_dask.numerics.blocks import (
    Array,
    Block,
    dense,
    is_thin,
    shift_full_columns,
    spans,
    subtract_row,
)

TILE_VALUES = 1 << 19
TILE_COLUMNS = 1024


class Centred:
    """A block less its column means. Products are taken in `precision`."""

    def __init__(self, block: Block, means: Array, precision: Any, is_near: bool = False) -> None:
        """Where the means are near 0 beside the spreads, the rows can be multiplied as they are."""
        self.precision = precision
        self.thin, self.is_ready = is_thin(block), is_near and block.dtype == precision
        if self.thin:
            self.block, (self.shift,) = shift_full_columns(block, np.zeros(block.shape[0], int), 1)
        else:
            self.block, self.shift = block, means.astype(precision) * (not is_near)
        # What the shift leaves of the means is taken off after the product.
        self.remainder = means - self.shift

    def times(self, weights: Array) -> Array:
        """(block - means) @ weights"""
        rounded = weights.astype(self.precision, copy=False)
        if self.thin:
            from dimred_dask.numerics import sparse_kernels

            product = sparse_kernels.times(self.block, rounded)
        else:
            product = np.empty((self.block.shape[0], weights.shape[1]), self.precision)
            for rows, columns, tile in self._tiles():
                if columns.start:
                    product[rows] += tile @ rounded[columns]
                else:
                    np.matmul(tile, rounded[columns], out=product[rows])
        subtract_row(product, (self.remainder @ weights).astype(self.precision), product)
        return product

    def transposed_times(self, weights: Array) -> Array:
        """(block - means).T @ weights, in float64."""
        rounded = weights.astype(self.precision, copy=False)
        if self.thin:
            from dimred_dask.numerics import sparse_kernels

            product = sparse_kernels.transposed_times(self.block, rounded).astype(np.float64)
        else:
            product = np.zeros((self.block.shape[1], weights.shape[1]))
            for rows, columns, tile in self._tiles():
                product[columns] += tile.T @ rounded[rows]
        product -= np.outer(self.remainder, weights.sum(axis=0, dtype=np.float64))
        return product

    def squared_lengths(self, scale: Array) -> Array:
        """Of the rows of a thin block, with each column divided by its scale."""
        values, remainder = self.block.astype(np.float64), self.remainder / scale
        values.data /= scale[values.indices]
        values.data *= values.data - 2 * remainder[values.indices]
        return values.sum(axis=1) + remainder @ remainder

    def _tiles(self) -> Iterator[tuple[slice, slice, Array]]:
        height, width = self.block.shape
        step = TILE_VALUES // min(width, TILE_COLUMNS)
        buffer = np.empty(min(TILE_VALUES, height * width), self.precision)
        for rows in spans(height, step):
            band = self.block[rows]
            for columns in spans(width, TILE_COLUMNS):
                values = dense(band[:, columns])
                tile = values if self.is_ready else buffer[: values.size].reshape(values.shape)
                if not self.is_ready:
                    subtract_row(values, self.shift[columns], tile)
                yield rows, columns, tile


def add(*parts: Any) -> Any:
    """The sum in the order given, leaving the parts as they are."""
    if len(parts) == 1:
        return parts[0]
    total = parts[0] + parts[1]
    for part in parts[2:]:
        total += part
    return total
