"""A = L D Vᵀ for a sparse matrix, panel by panel, with L and V unit lower triangular.

SuperLU cannot say beforehand how much memory it will take, and is several times slower once the
factors get dense. There is no pivoting, so that the outline holds; solves are checked and refined.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from dimred_dask.errors import DimredError
from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.compiled import inlined, inner_kernel, kernel, summing_kernel
from dimred_dask.numerics.crew import Crew
from dimred_dask.numerics.lle.symbolic import MOST_WIDTH, Outline

BAND_ROWS = 512  # of a panel, updated at a time. Fixed, so that threads do not change the rounding
BLAS_WORTH = 1000  # multiplications
LEAST_PIVOT = 1e-9  # smaller ones are raised to this, which refining a solve makes up for
BACKWARD_ERROR, MOST_REFINEMENTS = 1e-14, 12


class Factors:
    """Vectors are in the outline's order. The matrix's entries are about 1 in size."""

    def __init__(self, matrix: Any, shape: Outline, crew: Crew) -> None:
        self.matrix, self.panels = matrix, shape.panels()
        self.values = np.zeros((2, self.panels.value_offsets[-1]))
        self.pivots = np.empty(matrix.shape[0])
        entries = sparse.coo_array(matrix)
        _enter(entries.row, entries.col, entries.data, self.panels, self.values)
        del entries
        done = 0
        for panel in np.flatnonzero(shape.heights > BAND_ROWS).tolist():
            self._eliminate(done, panel, 0)
            self._eliminate(panel, panel + 1, 0)
            bands = range(BAND_ROWS, shape.heights[panel], BAND_ROWS)
            crew.each(partial(self._eliminate, panel, panel + 1), bands)
            done = panel + 1
        self._eliminate(done, len(shape.heights), 0)

    def solve(self, right: Array, transposed: bool = False) -> Array:
        matrix = self.matrix.T if transposed else self.matrix
        lower, upper = self.values[::-1] if transposed else self.values
        solution, residual = np.zeros_like(right), right.copy()
        for _ in range(MOST_REFINEMENTS):
            _substitute(self.panels, lower, upper, self.pivots, residual, np.empty_like(right))
            solution += residual
            residual = right - matrix @ solution
            if np.linalg.norm(residual) <= BACKWARD_ERROR * np.linalg.norm(solution):
                return solution
        raise DimredError(
            "The linear solves did not converge, so nothing was published. "
            "Try more --neighbors or a larger --regularization."
        )

    def _eliminate(self, first: int, stop: int, top: int) -> None:
        _eliminate(self.panels, self.values, self.pivots, first, stop, top)


@inner_kernel
def _find(rows: Any, row: int) -> int:
    """The first place whose row is not below this one."""
    low, high = 0, len(rows)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if rows[middle] < row else (low, middle)
    return low


@inlined
def _parts(panels: Any, panel: int) -> tuple[int, int, Any, int]:
    """Its first column, its width, its rows, and where its values start."""
    first = panels.firsts[panel]
    rows = panels.rows[panels.row_offsets[panel] : panels.row_offsets[panel + 1]]
    return first, panels.firsts[panel + 1] - first, rows, panels.value_offsets[panel]


@summing_kernel
def _enter(rows: Any, columns: Any, entries: Any, panels: Any, values: Any) -> None:
    for at, entry in enumerate(entries):
        low, high = min(rows[at], columns[at]), max(rows[at], columns[at])
        first, width, listed, start = _parts(panels, panels.owners[low])
        place = start + _find(listed, high) * width + low - first
        values[int(rows[at] < columns[at]), place] = entry


@summing_kernel
def _dot(left: Any, left_start: int, right: Any, right_start: int, length: int) -> float:
    total, ours, theirs = 0.0, np.uint64(left_start), np.uint64(right_start)
    for step in range(np.uint64(length)):
        total += left[ours + step] * right[theirs + step]
    return total


@kernel
def _eliminate(panels: Any, values: Any, pivots: Any, first: int, stop: int, top: int) -> None:
    """One band of rows, from `top`, in each of these panels. Other bands need the first done."""
    scaled, product = np.empty(MOST_WIDTH * MOST_WIDTH), np.empty(BAND_ROWS * MOST_WIDTH)
    places, sides = np.empty(BAND_ROWS, np.int64), (values[0], values[1])
    for panel in range(first, stop):
        column, width, rows, start = _parts(panels, panel)
        band = rows[top : top + BAND_ROWS]
        for update in range(panels.update_offsets[panel], panels.update_offsets[panel + 1]):
            earlier, depth, theirs, origin = _parts(panels, panels.updates[update, 0])
            theirs = theirs[panels.updates[update, 1] :]
            origin += panels.updates[update, 1] * depth
            across, skipped = _find(theirs, column + width), _find(theirs, band[0])
            down = _find(theirs, band[-1] + 1) - skipped
            if not down:
                continue
            _locate(theirs[skipped : skipped + down], band, places)
            for side in range(2):
                left = sides[side][origin + skipped * depth : origin + (skipped + down) * depth]
                _scale(sides[1 - side][origin:], pivots[earlier : earlier + depth], across, scaled)
                if down * across * depth >= BLAS_WORTH:
                    np.dot(
                        left.reshape(down, depth),
                        scaled[: across * depth].reshape(across, depth).T,
                        product[: down * across].reshape(down, across),
                    )
                else:
                    _multiply(left, scaled, down, across, depth, product)
                target = sides[side][start + top * width :]
                _subtract(product, places[:down], theirs[:across], column, width, target)
        own = pivots[column : column + width]
        _divide(sides[0][start:], sides[1][start:], own, top, top + len(band), scaled)


@summing_kernel
def _locate(rows: Any, band: Any, places: Any) -> None:
    place = 0
    for number, row in enumerate(rows):
        while band[place] != row:
            place += 1
        places[number] = place


@summing_kernel
def _scale(values: Any, pivots: Any, rows: int, scaled: Any) -> None:
    depth = np.uint64(len(pivots))
    for row in range(np.uint64(rows)):
        for step in range(depth):
            scaled[row * depth + step] = values[row * depth + step] * pivots[step]


@summing_kernel
def _multiply(left: Any, right: Any, down: int, across: int, depth: int, product: Any) -> None:
    for row in range(down):
        for column in range(across):
            product[row * across + column] = _dot(left, row * depth, right, column * depth, depth)


@summing_kernel
def _subtract(product: Any, places: Any, columns: Any, first: int, width: int, target: Any) -> None:
    across = np.uint64(len(columns))
    is_run = columns[-1] - columns[0] == len(columns) - 1
    for row in range(np.uint64(len(places))):
        start = places[row] * width - first
        if is_run:
            run = np.uint64(start + columns[0])
            for step in range(across):
                target[run + step] -= product[row * across + step]
        else:
            for step in range(across):
                target[np.uint64(start + columns[step])] -= product[row * across + step]


@summing_kernel
def _divide(lower: Any, upper: Any, pivots: Any, top: int, stop: int, work: Any) -> None:
    """Finish rows of a panel, given its rows above them. `work` holds a row times the pivots."""
    width = len(pivots)
    for row in range(top, stop):
        start = row * width
        for step in range(min(row, width)):
            work[step] = lower[start + step] - _dot(work, 0, upper, step * width, step)
            other = upper[start + step] - _dot(work, width, lower, step * width, step)
            work[width + step] = other
            lower[start + step], upper[start + step] = (
                work[step] / pivots[step],
                other / pivots[step],
            )
        if row < width:
            pivot = lower[start + row] - _dot(work, 0, upper, start, row)
            pivots[row] = pivot if abs(pivot) > LEAST_PIVOT else LEAST_PIVOT


@summing_kernel
def _substitute(panels: Any, lower: Any, upper: Any, pivots: Any, vector: Any, work: Any) -> None:
    """Solve lower x pivots x upperᵀ in place."""
    for panel in range(len(panels.firsts) - 1):
        first, width, rows, start = _parts(panels, panel)
        for place, row in enumerate(rows):
            vector[row] -= _dot(lower, start + place * width, vector, first, min(place, width))
    for panel in range(len(panels.firsts) - 2, -1, -1):
        first, width, rows, start = _parts(panels, panel)
        for step in range(width):
            work[step] = vector[first + step] / pivots[first + step]
        for place in range(len(rows) - 1, -1, -1):
            if place < width:
                vector[first + place] = work[place]
            value, entries = vector[rows[place]], np.uint64(start + place * width)
            for step in range(np.uint64(min(place, width))):
                work[step] -= upper[entries + step] * value
