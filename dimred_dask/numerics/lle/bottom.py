"""The bottom eigenvectors of M = (I - W)ᵀ(I - W), apart from the constant one.

M is never formed: that would square the condition number and fill far more. I - W must have only
the constant vector in its null space, which takes a graph with one closed class.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

from dimred_dask.errors import DimredError
from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.crew import Crew
from dimred_dask.numerics.lle.factors import Factors
from dimred_dask.numerics.lle.symbolic import Outline, outline
from dimred_dask.numerics.spectrum import signs

DENSE_ROWS = 200
TOLERANCE, MOST_RESTARTS = 1e-9, 300
MOST_RESIDUAL = 1e-7


class Bottom(NamedTuple):
    vectors: Array  # of unit length; all zeros where the rows are too few
    values: Array
    residual: float  # the largest length of M v - value x v
    factor_bytes: int

    @property
    def spread(self) -> float:
        """The least share of the rows that an axis moves: its participation ratio."""
        return float(1 / (len(self.vectors) * (self.vectors**4).sum(axis=0).max()))


def basis_size(count: int) -> int:
    return 2 * count + 6


def solver_bytes(rows: int, count: int) -> int:
    """Lanczos's basis and the vectors in several forms, or a dense solve of a few rows."""
    basis = min(rows, basis_size(count))
    return 8 * rows * (3 * basis + 16) + 64 * basis**2


def bottom_vectors(
    weights: Any, pin: int, count: int, admit: Callable[[Outline], None], crew: Crew
) -> Bottom:
    """`pin` is a row of the closed class. `admit` is told the factors' shape, and may raise."""
    rows = weights.shape[0]
    matrix = sparse.eye_array(rows, format="csr") - weights
    if rows <= max(DENSE_ROWS, basis_size(count)):
        # A last, heavy row keeps the constant vector away from the bottom.
        heavy = np.vstack([matrix.toarray(), np.full(rows, abs(matrix).sum())])
        vectors, size = np.linalg.svd(heavy, full_matrices=False)[2][:0:-1][:count].T, 0
    else:
        vectors, size = _by_inverse(matrix, pin, count, admit, crew)
    vectors = np.pad(vectors * signs(vectors.T), ((0, 0), (0, count - vectors.shape[1])))
    misfits = matrix @ vectors
    values = np.einsum("ij,ij->j", misfits, misfits)
    residual = float(np.linalg.norm(matrix.T @ misfits - values * vectors, axis=0).max())
    if not residual <= MOST_RESIDUAL:
        raise _unconverged(f"its residual is {residual:.1g}")
    return Bottom(vectors, values, residual, size)


def _by_inverse(
    matrix: Any, pin: int, count: int, admit: Callable[[Outline], None], crew: Crew
) -> tuple[Array, int]:
    """Lanczos on M's pseudo-inverse. Adding 1 at (pin, pin) makes the matrix regular, and changes
    no solution but by a constant as long as the right side lies in the range."""
    rows, shape = matrix.shape[0], outline(matrix)
    admit(shape)
    places = np.argsort(shape.order).astype(matrix.indices.dtype)
    pinned = matrix + sparse.csr_array(([1.0], ([pin], [pin])), matrix.shape)
    pinned.indices = places[pinned.indices].astype(pinned.indptr.dtype)
    factors = Factors(pinned[shape.order], shape, crew)
    del pinned
    outside = factors.solve((shape.order == pin).astype(np.float64), transposed=True)
    outside /= np.linalg.norm(outside)

    def inverse(vector: Array) -> Array:
        halfway = factors.solve(vector - vector.mean(), transposed=True)
        solution = factors.solve(halfway - (outside @ halfway) * outside)
        return solution - solution.mean()

    start = inverse(np.random.default_rng(0).standard_normal(rows))
    operator = LinearOperator((rows, rows), inverse, dtype=np.float64)
    try:
        _, vectors = eigsh(
            operator, count, v0=start, ncv=basis_size(count), maxiter=MOST_RESTARTS, tol=TOLERANCE
        )
    except ArpackError as error:
        raise _unconverged(str(error)) from error
    return vectors[places, ::-1], shape.nbytes


def _unconverged(reason: str) -> DimredError:
    return DimredError(
        f"The eigensolver did not converge ({reason}), so nothing was published. "
        "Try more --neighbors or a larger --regularization."
    )
