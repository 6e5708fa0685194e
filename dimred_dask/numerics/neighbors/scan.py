"""The search: each cell of queries visits the cells of candidates that may hold a neighbour.

A row passes a cell by when no member can be within its current k-th distance. That is exact.
With a finite `reach` it also passes when no member is likely to be: see `_likely_square`.
Such a search also drops a candidate whose first axes take an unlikely share of the limit.
"""

from typing import Any, NamedTuple

import numpy as np

from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.compiled import (
    float_bits,
    inner_kernel,
    kernel,
    lean_kernel,
    prefetch,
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
INNER_SHARE = 0.5  # of a cell's squared spread: the members nearest to others lie further in
LEANING, ROUGH_LEANING = 1.7, -1.0
SLAB = 32  # axes summed between looks at the limit
FIRST_CELLS = 8  # visited before the limits are trusted to shortlist the rest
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
def _likely_square(distance: Any, spread: Any, reach: Any) -> Any:
    """The squared distance from a point to a cell's nearest member, if that member leans towards
    the point by `reach` times the cell's spread."""
    gap = max(distance - reach * spread, np.float32(0))
    return gap * gap + (np.float32(INNER_SHARE) - reach * reach) * spread * spread


@inner_kernel
def _least_square(distance: Any, radius: Any) -> Any:
    gap = max(
        distance * np.float32(1 - ROUNDING) - radius * np.float32(1 + ROUNDING), np.float32(0)
    )
    return gap * gap


@inner_kernel
def _bound(distance: Any, radius: Any, likely_distance: Any, spread: Any, reach: Any) -> Any:
    least, likely = _least_square(distance, radius), _likely_square(likely_distance, spread, reach)
    return likely if reach < np.inf and likely > least else least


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
def _set_limit(queries: Any, work: Any, cell: int, lane: int) -> None:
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
    _set_limit(queries, work, cell, lane)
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
def _is_clear_of(queries: Any, cell: int, targets: Any, other: int, widest: Any, work: Any) -> bool:
    """A small cell often lies inside a large one's ball, yet far from all of its members."""
    extent = (queries.radii[cell] + np.sqrt(widest)) * np.float32(1 + ROUNDING)
    if not extent < targets.radii[other]:
        return False
    return not _to_centre(work, targets, other, queries, cell, extent**2, 1.0)


@inner_kernel
def _interested(queries: Any, cell: int, targets: Any, other: int, work: Any) -> Any:
    """A bit for each query that cannot pass the other cell by."""
    sums, reach = work.sums, np.float32(work.reach)
    _to_centre(work, queries, cell, targets, other, np.float32(0), work.doubt)
    spread, radius = targets.spreads[other], targets.radii[other]
    for lane in range(WIDTH):
        distance = np.sqrt(sums[WIDTH, lane])
        sums[WIDTH, lane] = _bound(distance, radius, distance, spread, reach)
    return at_most(sums, WIDTH, work.limits, cell)


@inner_kernel
def _pop_least(work: Any, lane: int, members: Any) -> tuple[int, Any]:
    """The likeliest neighbour tightens the limit most, and so spares others their true distance."""
    best, waiting = pop_bit(members)
    while waiting:
        member, waiting = pop_bit(waiting)
        best = member if work.sums[lane, member] < work.sums[lane, best] else best
    return best, members & ~(np.uint64(1) << np.uint64(best))


@inner_kernel
def _scan_panel(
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
def _fill_tile(queries: Any, cell: int, tile: Any, work: Any) -> None:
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
def _scan_sparse(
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


@inner_kernel
def _shortlist(queries: Any, cell: int, targets: Any, panel: int, widest: Any, work: Any) -> Any:
    """A bit for each unvisited cell of a panel of centres that some query may want."""
    reach, sums, to_centres = np.float32(work.reach), work.sums, work.to_centres[panel]
    spread, radius = queries.spreads[cell], queries.radii[cell]
    spreads, radii = targets.spreads[panel * WIDTH :], targets.radii[panel * WIDTH :]
    # The query with the widest limit is seldom also the one that leans most towards a cell.
    # Leaning matters more the looser the cell is beside its limits.
    looseness = min(spread / np.sqrt(max(widest, np.float32(1e-37))), np.float32(2))
    own_reach = np.float32(work.leaning * looseness**3)
    for lane in range(WIDTH):
        distance = np.sqrt(to_centres[lane])
        nearest = np.sqrt(max(_likely_square(distance, spread, own_reach), np.float32(0)))
        sums[0, lane] = widest
        sums[1, lane] = _bound(distance, radius + radii[lane], nearest, spreads[lane], reach)
    return at_most(sums, 1, sums, 0) & at_most(work.to_centres, panel, work.to_centres, panel)


@inner_kernel
def _widest(queries: Any, cell: int, work: Any) -> Any:
    widest = work.limits[cell, 0]
    for lane in range(queries.sizes[cell]):
        widest = max(widest, work.limits[cell, lane])
    return widest


@inner_kernel
def _nearest_unvisited(to_centres: Any) -> tuple[int, Any]:
    """As a panel and a mask with one bit, or none."""
    best, least = -1, np.inf
    for panel in range(len(to_centres)):
        for lane in range(WIDTH):
            if to_centres[panel, lane] < least:
                best, least = panel * WIDTH + lane, to_centres[panel, lane]
    return max(best, 0) // WIDTH, np.uint64(best >= 0) << np.uint64(max(best, 0) % WIDTH)


@lean_kernel
def visit_cells(queries: Any, points: Any, visits: Any, targets: Any, work: Any) -> None:
    """Few queries of a cell make each visit, so `points` holds their coordinates row by row."""
    for cell, size in enumerate(queries.sizes):
        for lane in range(size):
            _set_limit(queries, work, cell, lane)
    for visit, cell in enumerate(visits.origins):
        if visit + 1 < len(visits.origins):
            coming = visits.origins[visit + 1] * WIDTH + pop_bit(visits.masks[visit + 1])[0]
            prefetch(points, coming * points.shape[2])
            prefetch(work.limits, coming)
        alive, other = visits.masks[visit], visits.cells[visit]
        _scan_panel(queries, points, True, cell, alive, targets, other, work)


@kernel
def least_reaches(points: Any, squares: Any, targets: Any) -> Any:
    """For each point and searched cell, the least reach at which the point visits the cell when
    its limit is `squares`; infinity if even an exact search passes it by."""
    panels = len(targets.centre_panels)
    reaches = np.full((len(points), panels * WIDTH), np.inf, np.float32)
    sums = np.empty((1, WIDTH), points.dtype)
    for point, square in enumerate(squares):
        for panel in range(panels):
            _centres_to(sums, 0, targets, panel, points, point)
            for lane in range(WIDTH):
                cell, distance = panel * WIDTH + lane, np.sqrt(sums[0, lane])
                if not _least_square(distance, targets.radii[cell]) <= square * (1 + ROUNDING):
                    continue
                spread = np.float64(targets.spreads[cell])
                excess = np.float64(distance) ** 2 + INNER_SHARE * spread**2 - square
                if excess > 2 * np.float64(distance) ** 2:
                    reaches[point, cell] = np.sqrt(INNER_SHARE - square / spread**2)
                elif distance * spread > 0:
                    reaches[point, cell] = excess / (2 * distance * spread)
                else:
                    reaches[point, cell] = -np.inf
    return reaches


@inner_kernel
def _centres_to(sums: Any, row: int, cells: Any, panel: int, points: Any, point: int) -> None:
    """sums[row] = the squared distances from a panel of centres to one of `points`."""
    axes, panels = points.shape[1], cells.centre_panels
    add_squares(sums, row, True, panels, panel * axes, axes, points, point * axes, 1, 0, 0)


@inner_kernel
def _to_centre(
    work: Any, cells: Any, cell: int, others: Any, other: int, limit: Any, doubt: Any
) -> Any:
    """work.sums[WIDTH] = the squared distances from a cell's rows to another cell's centre.

    Returns a bit for each that is within `limit`.
    """
    axes, near = cells.panels.shape[1], np.uint64(0)
    count = work.slab if len(cells.origin) else axes
    for start in range(0, axes, count):
        near = add_squares(
            work.sums, WIDTH, start == 0, cells.panels, cell * axes + start, count,
            others.shown_centres, other * axes + start, 1, limit, doubt,
        )  # fmt: skip
    return near


@lean_kernel
def search_cells(
    queries: Any, points: Any, tile: Any, cells: Any, targets: Any, work: Any, is_first: bool
) -> int:
    """Offer the targets to the queries in `cells`. Returns how many were taken.

    The nearest cells come first, since they tighten the limits most; then the rest in order.
    Dense queries have `points`, and sparse ones a `tile`. What is None is not compiled.
    """
    found, panels, by_rows = 0, len(targets.centre_panels), len(queries.origin) > 0
    nearest = FIRST_CELLS + work.keys.shape[1] // 6 if is_first else 0
    for cell in cells:
        used, is_tiled = ~np.uint64(0) >> np.uint64(WIDTH - queries.sizes[cell]), False
        for lane in range(queries.sizes[cell] if is_first else 0):
            _set_limit(queries, work, cell, lane)
        for panel in range(panels):
            _centres_to(work.to_centres, panel, targets, panel, queries.centres, cell)
        widest = _widest(queries, cell, work)
        for step in range(-nearest, panels):
            if step < 0:
                panel, chosen = _nearest_unvisited(work.to_centres)
            else:
                panel, chosen = step, _shortlist(queries, cell, targets, step, widest, work)
            before = found
            while chosen:
                lane, chosen = pop_bit(chosen)
                other, work.to_centres[panel, lane] = panel * WIDTH + lane, np.nan
                if _is_clear_of(queries, cell, targets, other, widest, work):
                    continue
                alive = _interested(queries, cell, targets, other, work) & used
                if points is not None:
                    found += _scan_panel(
                        queries, points, by_rows, cell, alive, targets, other, work
                    )
                if tile is not None and alive:
                    if not is_tiled:
                        _fill_tile(queries, cell, tile, work)
                        is_tiled = True
                    found += _scan_sparse(queries, tile, cell, used, targets, other, work)
            if found > before:
                widest = _widest(queries, cell, work)
        if tile is not None and is_tiled:
            for entry in range(queries.offsets[cell * WIDTH], queries.offsets[(cell + 1) * WIDTH]):
                work.slots[queries.indices[entry]] = 0
    return found
