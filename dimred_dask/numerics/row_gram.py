"""Products between rows, for data with more columns than rows. Blocks hold some columns each."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dimred_dask.numerics.blocks import Array, even_spans, spans
from dimred_dask.numerics.columns import ColumnMoments
from dimred_dask.numerics.moments import GRAM_ROWS, SAMPLE_STEP, left_float32_range

SPAN_VALUES = 1 << 21
BAND_VALUES = 1 << 16  # stays in cache between the steps that centre it


def column_spans(block: Array) -> Iterator[slice]:
    return even_spans(block.shape[1], max(GRAM_ROWS, SPAN_VALUES // len(block)))


def shifted_tiles(
    block: Array, standardize: bool, precision: Any
) -> Iterator[tuple[Array, ColumnMoments]]:
    """Runs of columns, scaled and nearly centred, with their moments. Each lasts until the next.

    What is left of the means is the same in every row, so `centre` takes it off the product.
    """
    rows, buffer = len(block), np.empty(0, precision)
    for span in column_spans(block):
        values = block[:, span]
        if values.size > buffer.size:
            buffer = np.empty(values.size, precision)
        tile = buffer[: values.size].reshape(values.shape)
        sums, squares = np.zeros((2, values.shape[1]))
        with np.errstate(over="ignore", invalid="ignore"):
            offsets = np.subtract(values[::SAMPLE_STEP], values[0], dtype=np.float64)
            shift = (values[0] + offsets.mean(axis=0)).astype(precision)
            for band in spans(rows, max(16, BAND_VALUES // values.shape[1])):
                part = np.subtract(values[band], shift, out=tile[band], dtype=precision)
                sums += np.dot(np.ones(len(part), precision), part)
                squares += np.einsum("ij,ij->j", part, part)
        if precision == np.float32 and left_float32_range(tile, squares):
            yield from shifted_tiles(values, standardize, np.float64)
            continue
        squares = np.maximum(squares - sums**2 / rows, 0)
        moments = ColumnMoments(np.full(len(sums), rows), shift + sums / rows, squares)
        if standardize:
            tile /= moments.scale(True).astype(precision)
        yield tile, moments


def centre(matrix: Array) -> Array:
    """Take each column's mean off."""
    return matrix - matrix.mean(axis=0)
