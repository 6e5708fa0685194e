"""Products between rows, for data with more columns than rows. Blocks hold some columns each."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dimred_dask.numerics.blocks import Array, spans
from dimred_dask.numerics.columns import ColumnMoments
from dimred_dask.numerics.moments import GRAM_ROWS, left_float32_range

TILE_VALUES = 1 << 21


def column_spans(block: Array) -> Iterator[slice]:
    return spans(block.shape[1], max(GRAM_ROWS, TILE_VALUES // len(block)))


def scaled_tiles(
    block: Array, standardize: bool, precision: Any
) -> Iterator[tuple[Array, ColumnMoments]]:
    """Runs of columns, centred and scaled, each with its moments. A tile lasts until the next."""
    rows, buffer = len(block), np.empty(0, precision)
    for span in column_spans(block):
        values = block[:, span]
        if values.size > buffer.size:
            buffer = np.empty(values.size, precision)
        tile = buffer[: values.size].reshape(values.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            # A value of the column is an exact first shift; the second takes off the rest.
            sample = np.subtract(values[::32], values[0], dtype=np.float64)
            shift = (values[0] + sample.mean(axis=0)).astype(precision)
            np.subtract(values, shift, out=tile, dtype=precision)
            drift = np.ones(rows, precision) @ tile / rows
            tile -= drift
            squares = sum(
                np.einsum("ij,ij->j", tile[band], tile[band]).astype(np.float64)
                for band in spans(rows, 64)
            )
        if precision == np.float32 and left_float32_range(tile, np.asarray(squares)):
            yield from scaled_tiles(values, standardize, np.float64)
            continue
        means = shift.astype(np.float64) + drift
        moments = ColumnMoments(np.full(len(means), rows), means, np.asarray(squares))
        if standardize:
            tile /= moments.scale(True).astype(precision)
        yield tile, moments
