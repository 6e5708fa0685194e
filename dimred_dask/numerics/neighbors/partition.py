"""Compiled steps that group nearby rows: into regions by a tree of planes, and into cells."""

from typing import Any

import numpy as np

from dimred_dask.numerics.compiled import inner_kernel, kernel, summing_kernel
from dimred_dask.numerics.neighbors.panels import WIDTH

PILOT_ROWS = 48  # a split's direction is found on about this many rows
LEAST_SPLIT = 16
# Two means explain 75% of a uniform line. Much more shows a gap, which a cell should not span.
GAP_SHARE = 0.9
# In many dimensions every row stands apart along its own direction. So few rows must also be far.
FEW_ROWS, OUTLIER_RATIO = 8, 4  # of squared distances
SHELL_PILOTS = 11
CORE_RATIO, HALO_RATIO = 9, 64  # of squared distances, to the median one


@summing_kernel
def squared_distance(left: Any, right: Any) -> Any:
    total = left.dtype.type(0)
    for axis in range(len(left)):
        gap = left[axis] - right[axis]
        total += gap * gap
    return total


@summing_kernel
def _side(point: Any, middle: Any, direction: Any) -> Any:
    total = point.dtype.type(0)
    for axis in range(len(middle)):
        total += (point[axis] - middle[axis]) * direction[axis]
    return total


@kernel
def find_plane(points: Any, rows: Any, pilot_rows: int, middle: Any, direction: Any) -> None:
    """The plane between two means of the rows, by a few of Lloyd's steps on some of them."""
    pilot = rows[:: max(1, len(rows) // pilot_rows)]
    first = points[pilot[0]]
    # Among many rows the farthest is an outlier; among few, an outlier is what to split off.
    far, farthest = pilot[0], 0.0
    for row in pilot:
        distance = squared_distance(points[row], first)
        if distance > farthest:
            far, farthest = row, distance
            if len(rows) > 2 * WIDTH:
                break
    sums = np.empty((2, len(middle)), points.dtype)
    for axis in range(len(middle)):
        direction[axis] = points[far, axis] - first[axis]
        middle[axis] = first[axis] + direction[axis] / 2
    for _ in range(3):
        sums[:] = 0
        above = 0
        for row in pilot:
            side = int(_side(points[row], middle, direction) > 0)
            above += side
            for axis in range(len(middle)):
                sums[side, axis] += points[row, axis] - middle[axis]
        if above == 0 or above == len(pilot):
            return
        for axis in range(len(middle)):
            low, high = sums[0, axis] / (len(pilot) - above), sums[1, axis] / above
            direction[axis] = high - low
            middle[axis] += (high + low) / 2


@kernel
def sides(points: Any, rows: Any, middle: Any, direction: Any, found: Any) -> None:
    for place, row in enumerate(rows):
        found[place] = _side(points[row], middle, direction)


@kernel
def descend(points: Any, middles: Any, directions: Any, cuts: Any, children: Any) -> Any:
    """Each point's leaf. A child below 0 is the leaf -1 - child."""
    leaves = np.zeros(len(points), np.int32)
    for row in range(len(points) if len(cuts) else 0):
        node = 0
        while node >= 0:
            node = children[
                node, int(_side(points[row], middles[node], directions[node]) > cuts[node])
            ]
        leaves[row] = -1 - node
    return leaves


@kernel
def split_into_cells(points: Any, rows: Any) -> Any:
    """Reorder `rows` into runs of at most WIDTH, mostly full. Returns where each run starts."""
    starts, count = np.empty(len(rows) + 1, np.int64), 0
    stops, depth = np.empty(len(rows) + 1, np.int64), int(len(rows) > 0)
    stops[0], start = len(rows), 0
    middle, direction = np.empty_like(points[0]), np.empty_like(points[0])
    along = np.empty(len(rows), points.dtype)
    while depth:
        part = rows[start : stops[depth - 1]]
        cut = 0
        if len(part) >= LEAST_SPLIT:
            find_plane(points, part, max(PILOT_ROWS, len(part) // 16), middle, direction)
            sides(points, part, middle, direction, along)
            cut = _gap_cut(along[: len(part)])
            if min(cut, len(part) - cut) < FEW_ROWS and not _is_long(direction, points, part):
                cut = 0
            cut = cut or _shell_cut(points, part, along)
            cut = cut or _even_cut(along[: len(part)])
        if cut:
            select(along, part, cut)
            stops[depth], depth = start + cut, depth + 1
        else:
            starts[count], count = start, count + 1
            start, depth = start + len(part), depth - 1
    starts[count] = len(rows)
    return starts[: count + 1]


@inner_kernel
def _gap_cut(along: Any) -> int:
    """How many rows lie below the plane, if it runs through a gap; otherwise 0."""
    size, below, low, total, squares = len(along), 0, 0.0, 0.0, 0.0
    for value in along:
        below += value <= 0
        low += min(value, 0.0)
        total += value
        squares += np.float64(value) * value
    if 0 < below < size:
        between = low**2 / below + (total - low) ** 2 / (size - below) - total**2 / size
        if between > GAP_SHARE * (squares - total**2 / size):
            return below
    return 0


@inner_kernel
def _is_long(direction: Any, points: Any, rows: Any) -> bool:
    """Whether it is much longer than the way from one of these rows to another usually is."""
    square, shorter = 0.0, 0
    for value in direction:
        square += value * value
    for pair in range(3):
        gap = squared_distance(points[rows[pair]], points[rows[-1 - pair]])
        shorter += OUTLIER_RATIO * gap < square
    return shorter >= 2


@kernel
def _shell_cut(points: Any, rows: Any, along: Any) -> int:
    """Planes cannot part a dense core from a halo around it, but a sphere can.

    Returns the size of such a core, having put distances from it into `along`; otherwise 0.
    """
    few = rows[:: len(rows) // SHELL_PILOTS][:SHELL_PILOTS]
    gaps = np.empty(SHELL_PILOTS, points.dtype)
    core, least, most = 0, np.inf, 0.0
    for row in few[::3]:
        for place, other in enumerate(few):
            gaps[place] = squared_distance(points[row], points[other])
        select(gaps, np.empty(SHELL_PILOTS, np.int64), SHELL_PILOTS // 2)
        if gaps[SHELL_PILOTS // 2] < least:
            core, least = row, gaps[SHELL_PILOTS // 2]
            for gap in gaps:
                most = max(most, gap)
    if not 0 < HALO_RATIO * least < most:
        return 0
    inside = 0
    for row in rows:
        inside += squared_distance(points[row], points[core]) <= CORE_RATIO * least
    if inside == len(rows):
        return 0
    for place, row in enumerate(rows):
        along[place] = squared_distance(points[row], points[core])
    return inside


@inner_kernel
def _even_cut(along: Any) -> int:
    """Near the plane, but leaving whole panels below it; 0 for rows that fit in one."""
    size, below = len(along), 0
    if size <= WIDTH:
        return 0
    for value in along:
        below += value <= 0
    panels = int(min(max(below, size / 4), 3 * size / 4) / WIDTH + 0.5)
    return WIDTH * min(max(panels, 1), (size - 1) // WIDTH)


@kernel
def select(along: Any, rows: Any, cut: int) -> None:
    """Hoare's selection: the `cut` lowest come first."""
    low, high = 0, len(rows) - 1
    while low < high:
        pivot, left, right = along[(low + high) // 2], low, high
        while left <= right:
            while along[left] < pivot:
                left += 1
            while along[right] > pivot:
                right -= 1
            if left <= right:
                along[left], along[right] = along[right], along[left]
                rows[left], rows[right] = rows[right], rows[left]
                left, right = left + 1, right - 1
        if cut <= right:
            high = right
        elif cut >= left:
            low = left
        else:
            return


@kernel
def cell_centres(points: Any, rows: Any, starts: Any) -> Any:
    centres = np.zeros((len(starts) - 1, points.shape[1]), points.dtype)
    for cell, centre in enumerate(centres):
        first, size = points[rows[starts[cell]]], starts[cell + 1] - starts[cell]
        for row in rows[starts[cell] : starts[cell + 1]]:
            for axis in range(len(centre)):
                centre[axis] += points[row, axis] - first[axis]
        for axis in range(len(centre)):
            centre[axis] = first[axis] + centre[axis] / size
    return centres


@kernel
def trade_rows(points: Any, rows: Any, starts: Any, centres: Any, pairs: Any) -> None:
    """Each pair of cells swaps rows while that brings them nearer to their centres."""
    middle, direction = np.empty_like(points[0]), np.empty_like(points[0])
    ours, theirs = np.empty(WIDTH, points.dtype), np.empty(WIDTH, points.dtype)
    for cell, other in pairs:
        for axis in range(len(middle)):
            direction[axis] = centres[other, axis] - centres[cell, axis]
            middle[axis] = centres[cell, axis]
        own, foreign = (
            rows[starts[cell] : starts[cell + 1]],
            rows[starts[other] : starts[other + 1]],
        )
        sides(points, own, middle, direction, ours)
        sides(points, foreign, middle, direction, theirs)
        while True:
            leaving, arriving = 0, 0
            for place in range(len(own)):
                leaving = place if ours[place] > ours[leaving] else leaving
            for place in range(len(foreign)):
                arriving = place if theirs[place] < theirs[arriving] else arriving
            if not ours[leaving] > theirs[arriving]:
                break
            own[leaving], foreign[arriving] = foreign[arriving], own[leaving]
            ours[leaving], theirs[arriving] = theirs[arriving], ours[leaving]


@kernel
def cell_radii(points: Any, rows: Any, starts: Any, centres: Any) -> tuple[Any, Any]:
    """Each cell's typical and largest."""
    spreads, radii = np.zeros(len(centres), points.dtype), np.zeros(len(centres), points.dtype)
    for cell, centre in enumerate(centres):
        members = rows[starts[cell] : starts[cell + 1]]
        for row in members:
            square = squared_distance(points[row], centre)
            spreads[cell] += square / len(members)
            radii[cell] = max(radii[cell], square)
    return np.sqrt(spreads), np.sqrt(radii)


@kernel
def fill_panels(points: Any, rows: Any, starts: Any, blank: Any, panels: Any) -> None:
    """Unused lanes get the point `blank`."""
    for cell, panel in enumerate(panels):
        members = rows[starts[cell] : starts[cell + 1]]
        for lane in range(WIDTH):
            point = points[members[lane]] if lane < len(members) else blank
            for axis in range(len(panel)):
                panel[axis, lane] = point[axis]


@kernel
def digest_runs(words: Any, offsets: Any) -> Any:
    """A 64-bit hash of each run of 32-bit words."""
    digests = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(digests)):
        digest = np.uint64(1)
        for word in words[offsets[row] : offsets[row + 1]]:
            digest = (digest ^ word) * np.uint64(0x9E3779B97F4A7C15)
            digest ^= digest >> np.uint64(29)
        digests[row] = digest
    return digests
