"""Block Lanczos with thick restarts, for a symmetric operator that the caller applies.

Each step takes the operator's product with `state.block` and returns a new state, so a step can
be a repeatable task and a product can be one pass over the data. A block at least as wide as the
number of wanted pairs finds repeated eigenvalues too.
"""

from typing import NamedTuple

import numpy as np

from dimred_dask.numerics.blocks import Array, spans
from dimred_dask.numerics.crew import Crew
from dimred_dask.numerics.products import add

ROUNDING = 1e-13  # residuals below this share of the largest eigenvalue are float64 noise
BAND_ROWS = 4096  # fixed, so that threads do not change the rounding


class Lanczos(NamedTuple):
    # m orthonormal columns that the operator has been applied to. Only the last of these pieces
    # overlaps the operator times `block`.
    basis: tuple[Array, ...]
    projected: Array  # (m, m), the operator in that basis
    block: Array  # the next columns to apply the operator to
    values: Array  # Ritz values, descending
    rotation: Array  # the Ritz vectors in the basis
    residuals: Array
    steps: int
    locked: Array  # eigenvectors already known, which the search stays clear of
    ceiling: float  # the largest of their eigenvalues

    def converged(self, count: int, tolerance: float) -> bool:
        """Each of the first `count` values is within `tolerance` of a true one, relatively."""
        values = np.abs(self.values[:count])
        noise = ROUNDING * np.maximum(values[0], np.sqrt(values * self.ceiling) / 10)
        bounds = np.maximum(tolerance * values, noise)
        return self.block.shape[1] == 0 or bool((self.residuals[:count] <= bounds).all())

    def vectors(self, count: int) -> Array:
        with Crew(1) as crew:
            return _times(self.basis, self.rotation[:, :count], crew)


def block_width(count: int) -> int:
    """Some spare columns, rounded up to whole SIMD registers."""
    return -(-(count + max(6, count // 8)) // 8) * 8


def start(
    size: int,
    width: int,
    seed: int,
    guess: Array | None = None,
    locked: Array | None = None,
    ceiling: float = 0,
) -> Lanczos:
    empty = np.empty((0, 0))
    locked = np.empty((size, 0)) if locked is None else locked
    width = min(width, size - locked.shape[1])
    block = np.random.default_rng(seed).standard_normal((size, width))
    if guess is not None:
        block[:, : guess.shape[1]] = guess
    with Crew(1) as crew:
        block = _orthonormal(block, (locked,), width, seed, crew)
    return Lanczos((), empty, block, np.empty(0), empty, np.empty(0), 0, locked, ceiling)


def step(state: Lanczos, product: Array, most_columns: int, threads: int = 1) -> Lanczos:
    """Take in `product`, the operator times `state.block`."""
    size, width = len(product) - state.locked.shape[1], product.shape[1]
    known, outside, steps = len(state.projected), product.copy(), state.steps + 1
    basis = (*state.basis, state.block)
    with Crew(threads) as crew:
        _take_out(outside, state.locked, crew)
        overlap = np.vstack([_take_out(outside, piece, crew) for piece in basis[-2:]])
        projected = np.pad(state.projected, (0, width))
        projected[-len(overlap) :, known:] = overlap
        projected[known:, :known] = projected[:known, known:].T
        projected = (projected + projected.T) / 2
        values, rotation = np.linalg.eigh(projected)
        values, rotation = values[::-1], np.ascontiguousarray(rotation[:, ::-1])

        last = rotation[known:]
        squares = np.einsum("ij,ij->j", last, _overlap(outside, outside, crew) @ last)
        residuals, wanted = np.sqrt(np.abs(squares)), min(width, size - known - width)
        block = _orthonormal(outside, (state.locked, *basis), wanted, steps, crew)
        if wanted == width and known + 2 * width > most_columns and most_columns < size:
            kept = max(width, most_columns // 2 // width * width)
            basis = (_times(basis, rotation[:, :kept], crew),)
            values, residuals = values[:kept], residuals[:kept]
            projected, rotation = np.diag(values), np.eye(kept)
    return Lanczos(
        basis, projected, block, values, rotation, residuals, steps, state.locked, state.ceiling
    )


def _times(pieces: tuple[Array, ...], small: Array, crew: Crew) -> Array:
    """The pieces, side by side, times `small`."""
    product = np.empty((len(pieces[0]), small.shape[1]))

    def fill(band: slice) -> None:
        np.matmul(np.hstack([piece[band] for piece in pieces]), small, product[band])

    crew.each(fill, spans(len(product), BAND_ROWS))
    return product


def _overlap(left: Array, right: Array, crew: Crew) -> Array:
    return add(*crew.each(lambda band: left[band].T @ right[band], spans(len(left), BAND_ROWS)))


def _take_out(block: Array, basis: Array, crew: Crew) -> Array:
    """In place. Returns how much of each column of the basis it had."""
    overlap = _overlap(basis, block, crew)

    def subtract(band: slice) -> None:
        block[band] -= basis[band] @ overlap

    crew.each(subtract, spans(len(block), BAND_ROWS) if basis.size else ())
    return overlap


def _orthonormal(
    block: Array, bases: tuple[Array, ...], width: int, seed: int, crew: Crew
) -> Array:
    """`width` orthonormal columns that span what `block` has outside the bases.

    Built from small Gram matrices, which is several times faster than Householder QR. Directions
    that `block` lacks are drawn at random.
    """
    if width == 0:
        return block[:, :0]
    rng = np.random.default_rng([seed, 1])
    for attempt in range(12):
        for basis in bases if attempt else ():
            _take_out(block, basis, crew)
        gram = _overlap(block, block, crew)
        # The first round evens out the lengths; later ones must see which columns shrank.
        lengths = np.sqrt(gram.diagonal()) if attempt == 0 else np.ones(len(gram))
        lengths[lengths == 0] = 1
        squares, turn = np.linalg.eigh(gram / np.outer(lengths, lengths))
        squares, turn = squares[-width:], turn[:, -width:]
        block = _times(
            (block,), turn / lengths[:, None] / np.sqrt(np.maximum(squares, 1e-15)), crew
        )
        if attempt and squares[0] > 0.25 and squares[-1] < 4:
            return block
        lost = np.einsum("ij,ij->j", block, block) < 1e-16
        block[:, lost] = rng.standard_normal((len(block), int(lost.sum()))) / np.sqrt(len(block))
    raise FloatingPointError("could not extend the Krylov basis")
