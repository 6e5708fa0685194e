"""Turns rows into points whose Euclidean distances give the wanted metric."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dimred_dask.errors import InputError
from dimred_dask.numerics.blocks import Array, Block, dense
from dimred_dask.numerics.columns import column_moments
from dimred_dask.numerics.compiled import processor_features
from dimred_dask.numerics.lengths import on_sphere, squared_lengths
from dimred_dask.numerics.neighbors import codes
from dimred_dask.numerics.neighbors.cells import Points
from dimred_dask.numerics.products import Centred

MOST_RAW_AXES = 64  # narrower rows gain nothing from a projection
PROJECTED_AXES = (32, 64, 128, 256)
SPARSE_AXES = 48
MOST_LENGTH = 1e17  # of a scaled row
# A projection must leave at most this many candidates for each neighbour found. The widest may
# leave more, since all that it has to beat is the rows as they are.
MOST_CANDIDATES, MOST_CANDIDATES_OF_WIDEST = 8, 40
PROJECTION_ROUNDING = 2e-5  # of a float32 projection, relative to the row's distance from the mean
MOST_CODE_ERROR = 0.07  # of the distance to a near row
PILOT_ROWS, PILOT_QUERIES, PILOT_RANK = 4096, 128, 3


class Space(NamedTuple):
    """Distances between projections are lower bounds, so they rule most candidates out."""

    is_cosine: bool
    is_sparse: bool
    dtype: np.dtype[Any]
    scale: float = 1.0  # a power of two that keeps squared distances inside float32
    mean: Array | None = None
    axes: Array | None = None  # orthonormal columns; None if rows are searched as they are
    origin: Array | None = None  # of their codes, if they get any

    def prepare(self, block: Block) -> Block:
        """New rows take the form of the stored ones."""
        block = block.astype(self.dtype, copy=False)
        block = sparse.csr_array(block) if self.is_sparse else dense(block)
        if self.is_cosine:
            return on_sphere(block)
        return block if self.scale == 1 else block * block.dtype.type(self.scale)

    def points(self, block: Block, rows: Array) -> Points:
        block = self.prepare(block)
        if len(too_far := _out_of_range(block)):
            raise InputError(
                f"Row {rows[too_far[0]]} is too far from the others: its squared distances would "
                "overflow. Is a huge number standing in for a missing value?"
            )
        if self.mean is None or self.axes is None:
            return Points(rows, np.ascontiguousarray(dense(block)), None, None)
        coordinates = Centred(block, self.mean, block.dtype).times(self.axes)
        # Rounding follows the larger of the row's and the mean's lengths.
        if sparse.issparse(block):
            lengths = np.sqrt(squared_lengths(block)) + np.linalg.norm(self.mean)
        else:
            lengths = np.sqrt(squared_lengths(block - self.mean.astype(block.dtype)))
        slack = (2 * PROJECTION_ROUNDING * lengths).astype(np.float32)
        return Points(rows, np.ascontiguousarray(coordinates, np.float32), block, slack)

    def distances(self, squares: Array) -> Array:
        """Between unit rows, half the squared distance is 1 - the cosine."""
        if self.is_cosine:
            return np.minimum(squares / 2, 2)
        return np.sqrt(squares, dtype=np.float64) / self.scale


def raw_space(sample: Block, is_cosine: bool, rng: np.random.Generator) -> Space:
    scale = 1.0 if is_cosine else _safe_scale(sample[rng.permutation(sample.shape[0])[:256]])
    return Space(is_cosine, sparse.issparse(sample), sample.dtype, scale)


def choose_space(sample: Block, is_cosine: bool, rng: np.random.Generator) -> Space:
    rows = rng.permutation(sample.shape[0])[: 2 * PILOT_ROWS]
    space = raw_space(sample, is_cosine, rng)
    if sample.shape[1] <= MOST_RAW_AXES:
        return space
    pilot = space.prepare(sample[rows])
    if len(_out_of_range(pilot)):
        return space  # `points` will name the row
    if sparse.issparse(pilot):
        return space._replace(**leading_axes(pilot, SPARSE_AXES, rng))
    if len(pilot) < PILOT_ROWS:
        return space
    widths = [width for width in PROJECTED_AXES if 2 * width <= pilot.shape[1]]
    projected = space._replace(**leading_axes(pilot[: len(pilot) // 2], widths[-1], rng))
    rows = pilot[len(pilot) // 2 :]
    true = _squares_from_first(rows - projected.mean)
    radii = np.sqrt(np.partition(true, PILOT_RANK, axis=1)[:, PILOT_RANK])
    if width := _enough_axes(projected, rows, true, radii, widths):
        assert projected.axes is not None
        return projected._replace(axes=np.ascontiguousarray(projected.axes[:, :width]))
    origin = np.median(pilot[:256], axis=0)
    return space._replace(origin=origin) if _are_codes_fine(rows, origin, radii) else space


def _out_of_range(block: Block) -> Array:
    values = (block.data if sparse.issparse(block) else block).ravel()
    with np.errstate(over="ignore"):
        if np.dot(values, values) < MOST_LENGTH**2:
            return np.empty(0, np.int64)
        return np.flatnonzero(squared_lengths(block) > MOST_LENGTH**2)


def power_of_two_scale(size: float) -> float:
    """Brings a typical size near 1, unless it is harmless already."""
    exponent = int(np.log2(size))
    return 1.0 if abs(exponent) < 20 else 2.0 ** -np.clip(exponent, -1000, 1000).item()


def _safe_scale(rows: Block) -> float:
    rows = rows.astype(np.float64)
    gaps = abs(rows[1:] - rows[:-1]).max(axis=1) if rows.shape[0] > 1 else np.zeros(1)
    gaps = dense(gaps).ravel()
    return power_of_two_scale(np.median(gaps[gaps > 0])) if gaps.any() else 1.0


def leading_axes(rows: Block, width: int, rng: np.random.Generator) -> dict[str, Any]:
    """Roughly the principal axes: any orthonormal ones give valid bounds."""
    mean = column_moments(rows).means
    centred = Centred(rows, mean, rows.dtype)
    axes = rng.standard_normal((rows.shape[1], width))
    for _ in range(2):
        along = np.linalg.qr(centred.times(axes))[0]
        axes = np.linalg.qr(centred.transposed_times(along))[0]
    along = centred.times(axes).astype(np.float64)
    return {"mean": mean, "axes": axes @ np.linalg.eigh(along.T @ along)[1][:, ::-1]}


def _squares_from_first(rows: Array) -> Array:
    rows = rows.astype(np.float64)
    lengths, queries = squared_lengths(rows), rows[:PILOT_QUERIES]
    return np.maximum(lengths[: len(queries), None] + lengths - 2 * queries @ rows.T, 0)


def _are_codes_fine(rows: Array, origin: Array, radii: Array) -> bool:
    """Whether they are quicker here, and tell nearly every row's neighbours from other rows."""
    errors = codes.errors(codes.encode(rows[: len(radii)], origin), len(origin))
    is_copied = radii < 1e-4 * errors
    are_fine = (errors <= MOST_CODE_ERROR * radii) | is_copied
    return "+avx2" in processor_features() and bool(are_fine.mean() >= 0.9)


def _enough_axes(
    space: Space, rows: Array, true: Array, radii: Array, widths: list[int]
) -> int | None:
    """The fewest axes that rule out nearly all rows beyond the nearest few, rounding included."""
    points = space._replace(is_cosine=False, scale=1.0).points(rows, np.arange(len(rows)))
    assert points.slack is not None
    slack = points.slack[: len(radii)]
    limits = (radii + slack)[:, None] ** 2
    # Where neighbours lie within the rounding, a projection cannot tell them apart.
    blurred = np.flatnonzero(radii < 100 * slack)
    for query in blurred:
        near = rows[true[query] <= (100 * slack[query]) ** 2]
        if len(np.unique(near[:64], axis=0)) > PILOT_RANK:
            return None
    clear = radii >= 100 * slack
    for width in widths:
        is_candidate = _squares_from_first(points.coordinates[:, :width]) <= limits
        candidates = is_candidate[clear].sum() - clear.sum()
        most = MOST_CANDIDATES_OF_WIDEST if width == widths[-1] else MOST_CANDIDATES
        if candidates <= most * PILOT_RANK * clear.sum():
            return width
    return None
