"""Compiled loops over CSR blocks. Import it only for sparse input: Numba is slow to load.

Indices are unsigned so that Numba leaves out its negative-index handling. Nothing checks
bounds here; blocks are validated when they are read.
"""

from typing import Any

import numpy as np

from dimred_dask.numerics.blocks import Array, Block, float_type
from dimred_dask.numerics.compiled import LANES, add_scaled, kernel, prefetch

GRAM_TILE = 1 << 19  # entries regrouped by column at a time
LOOK_AHEAD = 4


def _parts(block: Block) -> tuple[Array, Array, Array]:
    return (
        block.data.astype(float_type(block.dtype), copy=False),
        block.indices.astype(np.int32, copy=False).view(np.uint32),
        block.indptr.astype(np.uint64),
    )


def gram(block: Block) -> Array:
    """block.T @ block, dense and in float64."""
    product = np.zeros((block.shape[1],) * 2)
    _add_upper_gram(*_parts(block), product, GRAM_TILE)
    _mirror(product)
    return product


def times(block: Block, weights: Array) -> Array:
    """block @ weights, in the type of `weights`."""
    return _product(block, weights, block.shape[0], False)


def transposed_times(block: Block, weights: Array) -> Array:
    """block.T @ weights, in the type of `weights`."""
    return _product(block, weights, block.shape[1], True)


def _product(block: Block, weights: Array, height: int, transposed: bool) -> Array:
    width = weights.shape[1]
    if width % LANES:
        weights = np.pad(weights, ((0, 0), (0, -width % LANES)))
    product = np.zeros((height, weights.shape[1]), weights.dtype)
    _add_product(*_parts(block), np.ascontiguousarray(weights), product, transposed)
    return product[:, :width]


def group_sums(block: Block, groups: Array, count: int) -> Array:
    sums = np.zeros((count, block.shape[1]))
    _add_group_sums(*_parts(block), groups, sums)
    return sums


def column_moments(block: Block) -> tuple[Array, Array, Array, Array]:
    """Per column, over the stored entries: finite count, missing count, mean and squares."""
    values, indices, _ = _parts(block)
    stored, absent = np.zeros((2, block.shape[1]), np.int64)
    means, squares = np.zeros((2, block.shape[1]))
    _add_column_moments(values, indices, stored, absent, means, squares)
    return stored, absent, means, squares


@kernel
def _add_upper_gram(values: Any, indices: Any, offsets: Any, product: Any, tile: int) -> None:
    # Entries are visited column by column, so one row of the product stays in the first cache.
    rows, columns = len(offsets) - 1, len(product)
    runs = np.zeros((tile + columns + LOOK_AHEAD, 2), np.uint32)
    cursors = np.empty(columns + 1, np.uint64)
    one = np.uint64(1)
    first = 0
    while first < rows:
        last = first + 1
        while last < rows and offsets[last + 1] - offsets[first] <= tile:
            last += 1
        cursors[:] = 0
        for entry in range(offsets[first], offsets[last]):
            cursors[indices[entry] + 1] += one
        for column in range(columns):
            cursors[column + 1] += cursors[column]
        for row in range(first, last):
            for entry in range(offsets[row], offsets[row + 1]):
                slot = cursors[indices[entry]]
                runs[slot, 0], runs[slot, 1] = entry, offsets[row + 1]
                cursors[indices[entry]] = slot + one
        for slot in range(offsets[last] - offsets[first]):
            start, stop = np.uint64(runs[slot, 0]), np.uint64(runs[slot, 1])
            for line in range(0, 48, 16):
                ahead = np.int64(runs[np.int64(slot) + LOOK_AHEAD, 0]) + line
                prefetch(values, ahead)
                prefetch(indices, ahead)
            target, weight = product[indices[start]], np.float64(values[start])
            for entry in range(start, stop):
                target[indices[entry]] += weight * values[entry]
        first = last


@kernel
def _mirror(product: Any) -> None:
    size = len(product)
    for band in range(0, size, 32):
        for row in range(band, size):
            for column in range(band, min(band + 32, row)):
                product[row, column] = product[column, row]


@kernel
def _add_product(
    values: Any, indices: Any, offsets: Any, weights: Any, product: Any, transposed: bool
) -> None:
    width = weights.shape[1]
    scattered = product.ravel() if transposed else weights.ravel()
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            ahead = np.int64(indices[min(np.int64(entry) + LOOK_AHEAD, len(indices) - 1)]) * width
            for line in range(0, width, 16):
                prefetch(scattered, ahead + line)
            if transposed:
                add_scaled(product, indices[entry], weights, row, values[entry])
            else:
                add_scaled(product, row, weights, indices[entry], values[entry])


@kernel
def _add_group_sums(values: Any, indices: Any, offsets: Any, groups: Any, sums: Any) -> None:
    for row in range(len(groups)):
        target = sums[groups[row]]
        for entry in range(offsets[row], offsets[row + 1]):
            target[indices[entry]] += values[entry]


@kernel
def _add_column_moments(
    values: Any, indices: Any, stored: Any, absent: Any, means: Any, squares: Any
) -> None:
    for entry in range(len(values)):
        column, value = indices[entry], values[entry]
        if np.isfinite(value):
            stored[column] += 1
            gap = value - means[column]
            means[column] += gap / stored[column]
            squares[column] += gap * (value - means[column])
        else:
            absent[column] += 1
