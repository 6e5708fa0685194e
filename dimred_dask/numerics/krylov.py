"""Block Lanczos with thick restarts, for a symmetric operator that the caller applies.

Each step takes the operator's product with `state.block` and returns a new state, so a step can
be a repeatable task and a product can be one pass over the data. A block at least as wide as the
number of wanted pairs finds repeated eigenvalues too.
"""

from typing import NamedTuple

import numpy as np

from dimred_dask.numerics.blocks import Array

ROUNDING = 1e-13  # residuals below this share of the largest eigenvalue are float64 noise


class Lanczos(NamedTuple):
    basis: Array  # (size, m), orthonormal; the operator has been applied to all of it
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
        return self.basis @ self.rotation[:, :count]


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
    basis, empty = np.empty((size, 0)), np.empty((0, 0))
    locked = basis if locked is None else locked
    width = min(width, size - locked.shape[1])
    block = np.random.default_rng(seed).standard_normal((size, width))
    if guess is not None:
        block[:, : guess.shape[1]] = guess
    block = _orthonormal(block, (locked,), width, seed)
    return Lanczos(basis, empty, block, np.empty(0), empty, np.empty(0), 0, locked, ceiling)


def step(state: Lanczos, product: Array, most_columns: int) -> Lanczos:
    """Take in `product`, the operator times `state.block`."""
    size, width = len(product) - state.locked.shape[1], product.shape[1]
    product = _outside(product, state.locked)
    basis = np.hstack([state.basis, state.block])
    known = state.basis.shape[1]
    overlap = basis.T @ product
    projected = np.zeros((known + width,) * 2)
    projected[:known, :known] = state.projected
    projected[:, known:] = overlap
    projected[known:, :known] = overlap[:known].T
    projected = (projected + projected.T) / 2
    values, rotation = np.linalg.eigh(projected)
    values, rotation = values[::-1], np.ascontiguousarray(rotation[:, ::-1])

    outside = product - basis @ overlap
    last = rotation[known:]
    residuals = np.sqrt(np.abs(np.einsum("ij,ij->j", last, (outside.T @ outside) @ last)))
    block = _orthonormal(
        outside, (state.locked, basis), min(width, size - known - width), state.steps + 1
    )
    if block.shape[1] == width and known + 2 * width > most_columns and most_columns < size:
        kept = max(width, most_columns // 2 // width * width)
        basis, values, residuals = basis @ rotation[:, :kept], values[:kept], residuals[:kept]
        projected, rotation = np.diag(values), np.eye(kept)
    return Lanczos(
        basis,
        projected,
        block,
        values,
        rotation,
        residuals,
        state.steps + 1,
        state.locked,
        state.ceiling,
    )


def _outside(block: Array, basis: Array) -> Array:
    return block - basis @ (basis.T @ block) if basis.size else block


def _orthonormal(block: Array, bases: tuple[Array, ...], width: int, seed: int) -> Array:
    """`width` orthonormal columns that span what `block` has outside the bases.

    Built from small Gram matrices, which is several times faster than Householder QR. Directions
    that `block` lacks are drawn at random.
    """
    if width == 0:
        return block[:, :0]
    rng = np.random.default_rng([seed, 1])
    for attempt in range(12):
        for basis in bases if attempt else ():
            block = _outside(block, basis)
        gram = block.T @ block
        # The first round evens out the lengths; later ones must see which columns shrank.
        lengths = np.sqrt(gram.diagonal()) if attempt == 0 else np.ones(len(gram))
        lengths[lengths == 0] = 1
        squares, turn = np.linalg.eigh(gram / np.outer(lengths, lengths))
        squares, turn = squares[-width:], turn[:, -width:]
        block = block @ (turn / lengths[:, None] / np.sqrt(np.maximum(squares, 1e-15)))
        if attempt and squares[0] > 0.25 and squares[-1] < 4:
            return block
        lost = np.linalg.norm(block, axis=0) < 1e-8
        block[:, lost] = rng.standard_normal((len(block), int(lost.sum()))) / np.sqrt(len(block))
    raise FloatingPointError("could not extend the Krylov basis")
