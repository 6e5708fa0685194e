"""The search: each cell of queries visits the cells of candidates that may hold a neighbour.

A row passes a cell by when no member can be within its current k-th distance. That is exact.
With a finite `reach` it also passes when no member is likely to be: see `_likely_square`.
"""

from typing import Any

import numpy as np

from dimred_dask.numerics.compiled import (
    inner_kernel,
    kernel,
    lean_kernel,
    prefetch,
)
from dimred_dask.numerics.neighbors.comparing import (
    ROUNDING,
    fill_tile,
    scan_panel,
    scan_sparse,
    set_limit,
)
from dimred_dask.numerics.neighbors.panels import (
    WIDTH,
    add_squares,
    at_most,
    pop_bit,
)

INNER_SHARE = 0.5  # of a cell's squared spread: the members nearest to others lie further in
LEANING, ROUGH_LEANING = 1.7, -1.0
FIRST_CELLS = 8  # visited before the limits are trusted to shortlist the rest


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
            set_limit(queries, work, cell, lane)
    for visit, cell in enumerate(visits.origins):
        if visit + 1 < len(visits.origins):
            coming = visits.origins[visit + 1] * WIDTH + pop_bit(visits.masks[visit + 1])[0]
            prefetch(points, coming * points.shape[2])
            prefetch(work.limits, coming)
        alive, other = visits.masks[visit], visits.cells[visit]
        scan_panel(queries, points, True, cell, alive, targets, other, work)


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
            set_limit(queries, work, cell, lane)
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
                    found += scan_panel(queries, points, by_rows, cell, alive, targets, other, work)
                if tile is not None and alive:
                    if not is_tiled:
                        fill_tile(queries, cell, tile, work)
                        is_tiled = True
                    found += scan_sparse(queries, tile, cell, used, targets, other, work)
            if found > before:
                widest = _widest(queries, cell, work)
        if tile is not None and is_tiled:
            for entry in range(queries.offsets[cell * WIDTH], queries.offsets[(cell + 1) * WIDTH]):
                work.slots[queries.indices[entry]] = 0
    return found
