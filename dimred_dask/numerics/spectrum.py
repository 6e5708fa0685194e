"""The leading eigenpairs of a scatter matrix, and whether its precision was enough for them."""

from typing import NamedTuple

import numpy as np

from dimred_dask.errors import InputError, TooLittleError
from dimred_dask.numerics import krylov
from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.columns import ColumnMoments
from dimred_dask.numerics.moments import FLOAT32_CEILING, FLOAT32_FLOOR

# float32 rounding follows the entries that an eigenvalue is summed from. While those are at most
# this many times the eigenvalue, it is good to about 1e-6.
FLOAT32_CANCELLATION = 30
# Squaring the data leaves smaller eigenvalues, relative to the first, with under 7 digits.
FLOAT64_RANGE = 1e-9
NULL_RANGE = 1e-26  # the same for singular values, squared: below it lies only rounding
SIGN_TIE = 1e-3


class Wanted(NamedTuple):
    """How many components: a count, a share of the variance, or else `most`."""

    number: int | None
    share: float | None
    most: int

    def among(self, squares: Array, total: float) -> int:
        if self.share is None:
            return self.number or self.most
        explained = np.cumsum(squares) / total
        return min(int(np.searchsorted(explained, self.share - 1e-12)) + 1, self.most)


class Spectrum(NamedTuple):
    squares: Array  # eigenvalues, descending; there may be more than were wanted
    vectors: Array  # one column each
    total: float
    needs_float64: bool  # had the products been float32
    needs_rotation: bool  # see `refine`
    is_partial: bool  # found by iteration, so the vectors span only part of the space


def is_partial(size: int, count: int | None) -> bool:
    """Whether iteration finds `count` eigenpairs sooner than a full decomposition."""
    return count is not None and size > 1200 and size > 20 * krylov.block_width(count)


def check_finite(squares: float) -> None:
    if not np.isfinite(squares):
        raise InputError("The values are too large: their squares overflow float64. Scale them.")


def check_total(total: float) -> float:
    check_finite(total)
    if total <= 0:
        raise TooLittleError("Every column is constant (to within 1e-160), so nothing varies.")
    return total


def decompose(scatter: Array, wanted: Wanted, rank: int) -> Spectrum:
    """`rank` bounds how many eigenvalues can be above zero."""
    diagonal = scatter.diagonal()
    total = check_total(float(diagonal.sum()))
    live = diagonal > 0
    inner = scatter if live.all() else scatter[np.ix_(live, live)]
    squares, vectors = _eigenpairs(inner, wanted.number)
    count = wanted.among(squares, total)
    asked = min(count, len(squares), rank)
    summed = diagonal[live] @ vectors[:, :asked] ** 2
    needs_float64 = bool((summed > FLOAT32_CANCELLATION * squares[:asked]).any())
    needs_rotation = bool(squares[asked - 1] < FLOAT64_RANGE * squares[0])
    found = len(squares) if needs_rotation else min(count, len(squares))

    # Constant columns stay out of the solver and come last, as axes with no variance.
    idle = np.flatnonzero(~live)[: max(0, count - found)]
    padded = np.zeros((len(scatter), found + len(idle)))
    padded[live, :found] = vectors[:, :found]
    padded[idle, found + np.arange(len(idle))] = 1
    squares = np.concatenate([np.maximum(squares[:found], 0), np.zeros(len(idle))])
    squares[rank:] = 0
    return Spectrum(
        squares, padded, total, needs_float64, needs_rotation, vectors.shape[1] < len(inner)
    )


def refine(spectrum: Spectrum, rotated: Array) -> Spectrum:
    """Recover tiny eigenvalues from `rotated`, the scatter of the data along the vectors found.

    That matrix is nearly diagonal, so each entry is accurate beside its own size. Its square
    root then gives what an SVD of the data would.
    """
    lengths = np.sqrt(rotated.diagonal())
    live = np.flatnonzero(lengths > 0)
    values, turn = np.linalg.eigh(rotated[np.ix_(live, live)] / lengths[live] / lengths[live, None])
    root = np.sqrt(np.maximum(values, 0))[:, None] * turn.T * lengths[live]
    _, singular, turn = np.linalg.svd(root)
    squares = np.zeros(len(lengths))
    squares[: len(live)] = np.where(singular**2 > NULL_RANGE * singular[0] ** 2, singular**2, 0)
    vectors = np.hstack([spectrum.vectors[:, live] @ turn.T, spectrum.vectors[:, lengths == 0]])
    return spectrum._replace(squares=squares, vectors=vectors, needs_rotation=False)


def orthonormalise(axes: Array, squares: Array) -> None:
    """Make unit rows, in place, of axes whose lengths are the roots of `squares`.

    A much shorter row is partly rounding from the longer ones, and a null row wholly so.
    """
    rng = np.random.default_rng(0)
    for index, (axis, square) in enumerate(zip(axes, squares, strict=True)):
        if square == 0:
            axis[:] = rng.standard_normal(len(axis))
        if square < FLOAT64_RANGE * squares[0]:
            for _ in range(2):
                axis -= (axes[:index] @ axis) @ axes[:index]
        axis /= np.linalg.norm(axis)


def fits_float32(columns: ColumnMoments) -> bool:
    """Whether products of these columns stay far from float32's overflow and underflow."""
    varying = columns.squares[columns.squares > 0]
    return bool(((varying > FLOAT32_FLOOR) & (varying < FLOAT32_CEILING)).all())


def signs(axes: Array) -> Array:
    """For each row, the sign that makes its largest entry positive.

    Near-ties go to the first entry, so that rounding cannot flip an axis.
    """
    leading = [np.argmax(size >= (1 - SIGN_TIE) * size.max()) for size in map(np.abs, axes)]
    return np.where(axes[np.arange(len(axes)), leading] < 0, -1.0, 1.0)


def _eigenpairs(matrix: Array, count: int | None) -> tuple[Array, Array]:
    if count is not None and is_partial(len(matrix), count):
        width = krylov.block_width(count)
        state = krylov.start(len(matrix), width, seed=0)
        # By this many steps the full decomposition would have been as quick.
        for _ in range(2 * len(matrix) // width):
            state = krylov.step(state, matrix @ state.block, most_columns=5 * width)
            if state.converged(count, 1e-9):
                return state.values[:count], state.vectors(count)
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1], vectors[:, ::-1]
