"""Wide rows as small integers, whose products a processor sums several times faster than floats.

Two codes give a lower bound on their rows' distance. A code is a row of 32-bit words, in slabs of
one size. A slab has four levels in each word, about a common origin, and then the TERMS.
"""

import numpy as np

from dimred_dask.numerics.blocks import Array, row_tiles

MOST_SLAB_AXES = 256  # a panel's slab stays in the first cache
MOST_LEVEL = 63  # with an eighth bit, AVX2's sum of two products could overflow
LIFT = MOST_LEVEL + 1  # one side of such a product must not be negative
# As float32: the step, the squared length, LIFT x the sum of the levels, and the rounding's length.
TERMS = 4
CANCELLATION = 1e-3  # of a length: what float32 loses of a distance that comes from products
LIKELY_ERRORS = 3  # standard ones, in each slab


def slab_axes(axes: int) -> int:
    """A whole number of pairs of words."""
    slabs = -(-axes // MOST_SLAB_AXES)
    return 8 * -(-axes // (8 * slabs))


def slab_words(axes: int) -> int:
    return slab_axes(axes) // 4 + TERMS


def likely_share(axes: int) -> float:
    """Of a rounding error's length, how much may lie along the way to another row."""
    return min(1.0, LIKELY_ERRORS / slab_axes(axes) ** 0.5)


def encode(rows: Array, origin: Array) -> Array:
    (count, axes), size = rows.shape, slab_axes(rows.shape[1])
    codes = np.empty((count, -(-axes // size), slab_words(axes)), np.int32)
    levels, terms = codes.view(np.int8)[..., :size], codes.view(np.float32)[..., -TERMS:]
    for tile in row_tiles(count, 16 * axes):  # small enough to stay in the cache
        gaps = np.zeros(levels[tile].shape, np.float32)
        np.subtract(rows[tile], origin, out=gaps.reshape(len(gaps), -1)[:, :axes])
        steps = np.maximum(np.abs(gaps).max(axis=2) / MOST_LEVEL, np.finfo(np.float32).tiny)
        gaps /= steps[..., None]
        levels[tile] = rounded = np.rint(gaps)
        gaps -= rounded
        lengths, errors = (steps * np.sqrt(np.vecdot(each, each)) for each in (rounded, gaps))
        lifted = LIFT * rounded.sum(axis=2)
        terms[tile] = np.stack([steps, lengths**2, lifted, errors + CANCELLATION * lengths], 2)
    return codes.reshape(count, -1)


def errors(codes: Array, axes: int) -> Array:
    """How far each code may lie from its row."""
    slabs = codes.view(np.float32).reshape(len(codes), -1, slab_words(axes))
    return np.linalg.norm(slabs[..., -1], axis=1)
