"""The weights that best rebuild a row from its neighbours and add up to 1."""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dimred_dask.numerics.blocks import Array, Block


class Rule(NamedTuple):
    neighbors: int
    regularization: float


def barycentric(rows: Block, neighbours: Block, is_used: Array, rule: Rule) -> Array:
    """`neighbours` holds each row's, one after another. `is_used` is (rows, neighbours).

    A search ranks in float32, and one wrong neighbour can turn the whole embedding. So there may
    be a spare neighbour, and the farthest in float64 then gets no weight.
    """
    grams, is_used = _grams(rows, neighbours, is_used.shape[1]), is_used.copy()
    full = np.flatnonzero(is_used.sum(axis=1) > rule.neighbors)
    is_used[full, -1 - np.einsum("ijj->ij", grams)[full, ::-1].argmax(axis=1)] = False
    grams *= is_used[:, :, None] & is_used[:, None]
    # With more neighbours than dimensions the Gram matrix is singular.
    traces = np.einsum("ijj->i", grams)
    grams /= np.where(traces > 0, traces, 1)[:, None, None]
    np.einsum("ijj->ij", grams)[...] += rule.regularization
    weights = np.linalg.solve(grams, is_used[..., None].astype(np.float64))[..., 0]
    return weights / weights.sum(axis=1, keepdims=True)


def _grams(rows: Block, neighbours: Block, count: int) -> Array:
    if not sparse.issparse(rows):
        gaps = np.subtract(
            neighbours.reshape(len(rows), count, -1), rows[:, None], dtype=np.float64
        )
        gaps *= _rescaling(gaps)
        return gaps @ gaps.transpose(0, 2, 1)
    rows, grams = rows.astype(np.float64), np.empty((rows.shape[0], count, count))
    gaps = [neighbours[rank::count] - rows for rank in range(count)]
    scale = min(_rescaling(each.data) for each in gaps)
    gaps = [each * scale for each in gaps]
    for one, other in combinations_with_replacement(range(count), 2):
        grams[:, one, other] = grams[:, other, one] = gaps[one].multiply(gaps[other]).sum(axis=1)
    return grams


def _rescaling(values: Array) -> float:
    """A power of two, so that squares stay in range and nothing is rounded."""
    largest = max(values.max(initial=0), -values.min(initial=0))
    return float(np.ldexp(1.0, min(-np.frexp(largest)[1], 1000) if largest else 1000))
