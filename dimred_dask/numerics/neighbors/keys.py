"""A neighbour as one integer: its float32 squared distance above its row number.

Keys sort by distance and then by row, so ties never depend on the order of the search.
"""

import numpy as np

from dimred_dask.numerics.blocks import Array

NO_ROW = 0xFFFFFFFF
MOST_ROWS = NO_ROW - 1
_SHIFT = np.uint64(32)


def empty_keys(squares: Array, count: int) -> Array:
    """Lists of `count` free places, which take only neighbours within these squared distances."""
    bounds = squares.astype(np.float32).view(np.uint32).astype(np.uint64)
    return np.repeat((bounds << _SHIFT | np.uint64(NO_ROW))[..., None], count, axis=-1)


def key_rows(keys: Array) -> Array:
    return keys.astype(np.uint32)


def key_squares(keys: Array) -> Array:
    return (keys >> _SHIFT).astype(np.uint32).view(np.float32)


def nearest_of(*lists: Array) -> Array:
    """Merges lists of the same rows' neighbours, found among different candidates."""
    return np.sort(np.concatenate(lists, axis=1), axis=1)[:, : lists[0].shape[1]].copy()
