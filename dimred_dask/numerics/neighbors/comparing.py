"""Compares a cell of queries with one cell of candidates, and keeps each query's nearest.

An approximate search drops a candidate whose first axes take an unlikely share of the limit.
"""

from typing import Any, NamedTuple

import numpy as np

from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.compiled import (
    float_bits,
    inner_kernel,
    with_bits,
)
from dimred_dask.numerics.neighbors import codes
from dimred_dask.numerics.neighbors.panels import (
    WIDTH,
    add_squares,
    at_most,
    count_bits,
    pop_bit,
    sparse_products,
)
from dimred_dask.numerics.neighbors.partition import squared_distance

ROUNDING = 1e-4  # every bound is loosened by this share, far more than float32 sums lose
SLAB = 32  # axes summed between looks at the limit
RAW, BOUNDING, SPARSE = range(3)  # BOUNDING: the panels give lower bounds on dense rows


class Work(NamedTuple):
    """One search's state and buffers. Kernels that allocate nothing need no reference counts."""

    keys: Array  # (query places, k): a max-heap for each
    limits: Array  # (query cells, WIDTH): squared distance beyond which a candidate is useless
    sums: Array  # (WIDTH + 1, WIDTH)
    to_centres: Array  # (panels of centres, WIDTH)
    slots: Array  # sparse only: each column's row in the tile
    products: Array  # sparse only: (3, WIDTH)
    shares: Array  # of its limit, how much a candidate may have used up after each slab
    slab: int  # of a panel's axes or words, all but the last
    doubt: float  # the share of codes' rounding errors that is allowed for
    mode: int
    rows_an_axis: float  # originals that can be compared in the time of one axis of a panel
    skips_self: bool
    may_repeat: bool  # whether a candidate may be among the neighbours already
    reach: float
    leaning: float  # of queries towards a cell, for the shortlist


def slab_starts(axes: int, is_coded: bool = False) -> Array:
    """A few last axes join the slab before them."""
    if is_coded:
        return np.arange(0, axes, codes.slab_axes(axes))
    return np.arange(0, max(1, axes - SLAB // 4), SLAB)


@inner_kernel
def _replace_top(heap: Any, key: Any) -> None:
    size, place, one = np.uint64(len(heap)), np.uint64(0), np.uint64(1)
    while place + place + one < size:
        left = place + place + one
        right = min(left + one, size - one)
        child = right if heap[right] > heap[left] else left
        if heap[child] <= key:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = key


@inner_kernel
def _key(square: Any, number: Any) -> Any:
    return np.uint64(float_bits(np.float32(square))) << np.uint64(32) | np.uint64(number)


@inner_kernel
def set_limit(queries: Any, work: Any, cell: int, lane: int) -> None:
    square = with_bits(np.uint32(work.keys[cell * WIDTH + lane, 0] >> np.uint64(32)))
    if work.mode != RAW:
        square = np.float32((np.sqrt(square) + queries.slack[cell, lane]) ** 2)
    work.limits[cell, lane] = square * np.float32(1 + ROUNDING)


@inner_kernel
def _offer(queries: Any, work: Any, cell: int, lane: int, square: Any, row: Any) -> int:
    key, place = _key(square, row), cell * WIDTH + lane
    if key >= work.keys[place, 0] or (work.skips_self and row == queries.rows[cell, lane]):
        return 0
    is_listed = False
    for rank in range(work.keys.shape[1] if work.may_repeat else 0):
        is_listed |= np.uint32(work.keys[place, rank]) == row
    if is_listed:
        return 0
    _replace_top(work.keys[place], key)
    set_limit(queries, work, cell, lane)
    return 1


@inner_kernel
def _dense_distance(left: Any, left_place: int, right: Any, right_place: int) -> Any:
    return squared_distance(
        left.values[left.offsets[left_place] : left.offsets[left_place + 1]],
        right.values[right.offsets[right_place] : right.offsets[right_place + 1]],
    )


@inner_kernel
def _sparse_distance(left: Any, left_place: int, right: Any, right_place: int) -> float:
    ours, our_end = left.offsets[left_place], left.offsets[left_place + 1]
    theirs, their_end = right.offsets[right_place], right.offsets[right_place + 1]
    total = 0.0
    while ours < our_end and theirs < their_end:
        takes_ours = left.indices[ours] <= right.indices[theirs]
        takes_theirs = left.indices[ours] >= right.indices[theirs]
        total += (
            np.float64(left.values[ours]) * takes_ours - right.values[theirs] * takes_theirs
        ) ** 2
        ours, theirs = ours + takes_ours, theirs + takes_theirs
    for entry in range(ours, our_end):
        total += np.float64(left.values[entry]) ** 2
    for entry in range(theirs, their_end):
        total += np.float64(right.values[entry]) ** 2
    return total


@inner_kernel
def _pop_least(work: Any, lane: int, members: Any) -> tuple[int, Any]:
    """The likeliest neighbour tightens the limit most, and so spares others their true distance."""
    best, waiting = pop_bit(members)
    while waiting:
        member, waiting = pop_bit(waiting)
        best = member if work.sums[lane, member] < work.sums[lane, best] else best
    return best, members & ~(np.uint64(1) << np.uint64(best))


@inner_kernel
def scan_panel(
    queries: Any,
    points: Any,
    by_rows: bool,
    cell: int,
    alive: Any,
    targets: Any,
    other: int,
    work: Any,
) -> int:
    """A slab of axes at a time, so that it stays in cache and hopeless queries drop out early.
    Once few members are left, their originals are quicker than the remaining slabs."""
    axes, found, start, slab = queries.panels.shape[1], 0, 0, 0
    lane_step, axis_step = (axes, 1) if by_rows else (1, WIDTH)
    while alive:
        count = work.slab if slab + 1 < len(work.shares) else axes - start
        waiting, alive, share = alive, np.uint64(0), work.shares[slab]
        first = cell * axes * WIDTH + start * axis_step
        rest = axes - start - count
        few = int(min(start + count, rest) * work.rows_an_axis) if rest else WIDTH
        while waiting:
            lane, waiting = pop_bit(waiting)
            limit = work.limits[cell, lane] * share
            near = add_squares(
                work.sums, lane, start == 0, targets.panels, other * axes + start, count,
                points, first + lane * lane_step, axis_step, limit, work.doubt,
            )  # fmt: skip
            if count_bits(near) > few:
                alive |= np.uint64(1) << np.uint64(lane)
                continue
            while near:
                member, near = pop_bit(near) if work.mode == RAW else _pop_least(work, lane, near)
                square = work.sums[lane, member]
                if square > work.limits[cell, lane] * share:
                    if work.mode == RAW:
                        continue
                    break
                if work.mode != RAW:
                    square = _dense_distance(
                        queries, cell * WIDTH + lane, targets, other * WIDTH + member
                    )
                found += _offer(queries, work, cell, lane, square, targets.rows[other, member])
        start, slab = start + count, slab + 1
    return found


@inner_kernel
def fill_tile(queries: Any, cell: int, tile: Any, work: Any) -> None:
    """With a cell of queries, dense over the columns that it uses. Slot 0 stays all zeros."""
    used = 0
    for lane in range(WIDTH):
        length = 0.0
        for entry in range(
            queries.offsets[cell * WIDTH + lane], queries.offsets[cell * WIDTH + lane + 1]
        ):
            column = queries.indices[entry]
            if work.slots[column] == 0:
                used += 1
                work.slots[column] = used
                for unused in range(WIDTH):
                    tile[used, unused] = 0
            tile[work.slots[column], lane] = queries.values[entry]
            length += np.float64(queries.values[entry]) ** 2
        work.products[1, lane] = length * (1 - ROUNDING)


@inner_kernel
def scan_sparse(
    queries: Any, tile: Any, cell: int, alive: Any, targets: Any, other: int, work: Any
) -> int:
    """Products give a bound for all queries at once; the few that pass get a true distance."""
    found, products = 0, work.products
    for member in range(targets.sizes[other]):
        place = other * WIDTH + member
        start, stop = targets.offsets[place], targets.offsets[place + 1]
        sparse_products(products, tile, work.slots, targets.values, targets.indices, start, stop)
        length = targets.lengths[other, member] * np.float32(1 - ROUNDING)
        for lane in range(WIDTH):
            products[0, lane] = products[1, lane] + length - np.float32(2) * products[0, lane]
            products[2, lane] = work.limits[cell, lane]
        near = at_most(products, 0, products, 2) & alive
        while near:
            lane, near = pop_bit(near)
            square = _sparse_distance(queries, cell * WIDTH + lane, targets, place)
            found += _offer(queries, work, cell, lane, square, targets.rows[other, member])
    return found
