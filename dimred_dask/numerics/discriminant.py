"""Fisher's discriminant axes, from within-class scatter or from the rows' Gram matrix."""

from typing import NamedTuple

import numpy as np

from dimred_dask.errors import InputError
from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.moments import Moments
from dimred_dask.numerics.spectrum import check_finite, check_total

# Within-class variances are raised to this share of the largest. It is far above float64
# rounding, and leaves every direction of a scatter matrix that is not singular untouched.
FLOOR = 1e-10
FLOAT32_LEAST_VARIANCE = 1e-3  # of standardised columns; float32 products blur smaller ones
WIDE_AXES = 64  # within-class axes that a wide model keeps for its anomaly score

Shrinkage = str | float | None


class Columns(NamedTuple):
    """Class means, and the weights that put the columns on one scale (0 for a constant one)."""

    mean: Array
    class_means: Array
    weights: Array

    def weighted_class_means(self) -> Array:
        return (self.class_means - self.mean) * self.weights


class Solution(NamedTuple):
    """Axes are columns: over weighted features, or for `solve_wide` over the stacked rows."""

    axes: Array  # scaled to unit within-class variance
    centroids: Array  # (classes, axes)
    ratios: Array
    within_axes: Array
    within_variances: Array
    other_variance: float  # within-class variance outside `within_axes`; 0 if they span all
    shrinkage: float


def weigh_columns(counts: Array, means: Array, within: Array, shrinkage: Shrinkage) -> Columns:
    """`within` holds each column's summed squares about the class means."""
    priors = counts / counts.sum()
    mean = means[0] + priors @ (means - means[0])
    within = np.maximum(within, 0) / counts.sum()
    with np.errstate(over="ignore"):
        between = priors @ (means - mean) ** 2
    check_finite(float(within.sum() + between.sum()))
    # A column that is constant inside every class counts as one that barely varies there.
    variance = np.where(within > 1e-28 * between, within, 1e-4 * between)
    weights = np.zeros_like(mean)
    varies = variance > 0
    # A given shrinkage pulls towards the identity in the input's units, as in scikit-learn.
    weights[varies] = 1 if _is_given(shrinkage) else 1 / np.sqrt(variance[varies])
    return Columns(mean, means, weights)


def solve_tall(moments: Moments, shrinkage: Shrinkage) -> tuple[Columns, Solution]:
    rows, features = int(moments.counts.sum()), len(moments.scatter)
    columns = weigh_columns(moments.counts, moments.means, moments.scatter.diagonal(), shrinkage)
    live = columns.weights > 0
    weights = columns.weights[live]
    within = moments.scatter[np.ix_(live, live)] * np.outer(weights / rows, weights)
    class_means = columns.weighted_class_means()[:, live]
    solution = _solve(within, class_means, moments.counts, shrinkage, int(live.sum()), features)

    def spread(axes: Array) -> Array:
        full = np.zeros((features, axes.shape[1]))
        full[live] = axes
        return full

    return columns, solution._replace(
        axes=spread(solution.axes), within_axes=spread(solution.within_axes)
    )


def solve_wide(
    gram: Array, counts: Array, shrinkage: Shrinkage, live: int, features: int
) -> Solution:
    """`gram` is of the weighted rows less their class means, stacked on the weighted class means.

    The answer lies in the span of those rows, so the problem is solved in a basis of it.
    """
    rows = int(counts.sum())
    check_total(float(gram.trace()))
    # Unit rows keep the residuals from drowning when the classes lie far apart.
    lengths = np.sqrt(gram.diagonal())
    lengths[lengths == 0] = 1
    squares, vectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    spanned = squares > 1e-13 * squares[-1]
    roots, vectors = np.sqrt(squares[spanned]), vectors[:, spanned]
    points = vectors * roots * lengths[:, None]
    within = points[:rows].T @ points[:rows] / rows
    solution = _solve(within, points[rows:], counts, shrinkage, live, features, WIDE_AXES)
    basis = vectors / roots / lengths[:, None]
    return solution._replace(axes=basis @ solution.axes, within_axes=basis @ solution.within_axes)


def needs_float64(solution: Solution) -> bool:
    """Whether float32 products were too coarse for the thinnest within-class direction."""
    variances = solution.within_variances
    along_columns = solution.within_axes**2 @ variances
    summed = along_columns @ solution.within_axes**2
    return bool((variances < FLOAT32_LEAST_VARIANCE * summed).any())


def _is_given(shrinkage: Shrinkage) -> bool:
    return isinstance(shrinkage, float) and shrinkage > 0


def _solve(
    within: Array,
    class_means: Array,
    counts: Array,
    shrinkage: Shrinkage,
    live: int,
    features: int,
    most_within_axes: int | None = None,
) -> Solution:
    """The arguments are in a basis of all or part of the space of the `live` columns."""
    priors = counts / counts.sum()
    check_total(float(within.trace() + priors @ (class_means**2).sum(axis=1)))
    variances, within_axes = np.linalg.eigh(within)
    variances, within_axes = np.maximum(variances[::-1], 0), within_axes[:, ::-1]
    if shrinkage == "auto":
        amount = _oracle_shrinkage(variances, live, int(counts.sum()) - len(counts))
    else:
        amount = float(shrinkage or 0)
    target = amount * variances.sum() / (features if _is_given(shrinkage) else live)
    floor = FLOOR * (variances[0] or 1)
    variances = np.maximum((1 - amount) * variances + target, floor)

    whitening = within_axes / np.sqrt(variances)
    whitened = class_means @ whitening
    _, spreads, turn = np.linalg.svd(np.sqrt(priors)[:, None] * whitened, full_matrices=False)
    count = min(len(counts) - 1, len(spreads))
    if spreads[0] == 0:
        raise InputError("All classes have the same mean, so no axis separates them.")
    turn, between = turn[:count].T, spreads[:count] ** 2

    kept = len(variances[:most_within_axes])
    unspanned = (live - len(variances)) * max(target, floor)
    other = (variances[kept:].sum() + unspanned) / (live - kept) if live > kept else 0.0
    return Solution(
        whitening @ turn,
        whitened @ turn,
        between / between.sum(),
        within_axes[:, :kept],
        variances[:kept],
        float(other),
        amount,
    )


def _oracle_shrinkage(variances: Array, size: int, freedom: int) -> float:
    """The oracle approximating shrinkage (OAS), which needs only the eigenvalues."""
    total, squares = variances.sum(), (variances**2).sum()
    spread = (freedom + 1) * (squares - total**2 / size)
    return float(min(1, (squares + total**2) / spread)) if spread > 0 else 1.0
