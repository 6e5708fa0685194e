"""Chooses the rows to lay out: the distinct ones, of all rows or of a sample.

Copies would fill each other's lists of neighbours and cut themselves off from the rest.
So each takes the place of the first.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import map_blocks
from dimred_dask.methods.knn.sampling import Draw
from dimred_dask.methods.rows import Rows, row_numbers, stack
from dimred_dask.numerics.blocks import Array, Block, dense, float_type
from dimred_dask.numerics.neighbors.cells import row_digests
from dimred_dask.storage.labels import UNLABELLED

ANCHOR_BYTES = 12


class Counts(NamedTuple):
    anchors: int
    copies: int  # drawn rows that equal an earlier one
    others: int  # complete rows that were not drawn


class Anchors(NamedTuple):
    draw: Draw
    rows: Array  # of the anchors, rising
    numbers: Array  # for each run of the draw: the anchor that its row equals, or -1 if skipped
    counts: Counts

    def of(self, rows: Array) -> Array:
        """The anchor that each row is or copies; -1 if it was skipped or not drawn."""
        runs = self.draw.runs(rows)
        return np.where(runs >= 0, self.numbers[runs], -1)


def choose_anchors(rows: Rows, count: int, is_cosine: bool, seed: int) -> Delayed:
    total = rows.values.shape[0]
    draw = Draw(total, min(count, total), seed)
    drawn = (
        replace(rows, fan_in=64)
        .numbered()
        .reduce("find copies", partial(_digest, draw, is_cosine), stack)
    )
    return rows.runner.call(_distinct, draw, drawn)


def only_anchors(rows: Rows, anchor_rows: Delayed, count: int) -> Rows:
    """Numbered from 0 without gaps."""
    codes = map_blocks(_anchor_codes, row_numbers(rows.values), anchor_rows)
    return replace(rows, codes=codes, numbers=count)


def only_others(rows: Rows, draw: Draw) -> Rows:
    """With their own row numbers."""
    return replace(rows, codes=map_blocks(partial(_other_codes, draw), row_numbers(rows.values)))


def _digest(draw: Draw, is_cosine: bool, block: Block, rows: Array) -> tuple[Array, Array, Array]:
    is_drawn = draw.runs(rows) >= 0
    drawn: Any = (block if is_drawn.all() else block[is_drawn]).astype(float_type(block.dtype))
    values = drawn if isinstance(drawn, np.ndarray) else drawn.data
    if is_cosine and values.size:
        # Unlike a length, the largest value rounds alike for all exact multiples of a row.
        largest = dense(abs(drawn).max(axis=1)).ravel()
        largest[largest == 0] = 1
        values /= largest[:, None] if values is drawn else np.repeat(largest, np.diff(drawn.indptr))
    values += 0  # -0 becomes 0
    return rows[is_drawn], row_digests(drawn), np.array([np.sum(~is_drawn)])


def _distinct(draw: Draw, drawn: tuple[Array, Array, Array]) -> Anchors:
    rows, digests, others = drawn
    _, firsts, kinds = np.unique(digests, return_index=True, return_inverse=True)
    is_first = np.zeros(len(rows), bool)
    is_first[firsts] = True
    numbers = np.full(draw.size, -1, np.int32)
    numbers[draw.runs(rows)] = (np.cumsum(is_first) - 1)[firsts[kinds]]
    counts = Counts(len(firsts), len(rows) - len(firsts), int(others.sum()))
    return Anchors(draw, rows[is_first], numbers, counts)


def _anchor_codes(rows: Array, anchor_rows: Array) -> Array:
    first, stop = np.searchsorted(anchor_rows, [rows[0, 0], rows[-1, 0] + 1])
    codes = np.full_like(rows, UNLABELLED)
    codes[anchor_rows[first:stop] - rows[0, 0], 0] = np.arange(first, stop)
    return codes


def _other_codes(draw: Draw, rows: Array) -> Array:
    return np.where(draw.runs(rows) >= 0, UNLABELLED, rows)
