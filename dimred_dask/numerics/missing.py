"""Finding and filling values that are NaN or infinite."""

import numpy as np
from scipy import sparse

from dimred_dask.numerics.blocks import Array, Block


def _values(block: Block) -> Array:
    return block.data if sparse.issparse(block) else block


def is_complete(block: Block) -> bool:
    values = _values(block)
    if values.dtype.kind != "f" or values.size == 0:
        return True
    if values.dtype.itemsize > 2:
        # BLAS reads faster than isfinite does, and any bad value spoils the product.
        flat = values.ravel(order="K")
        with np.errstate(all="ignore"):
            if np.isfinite(np.dot(flat, flat)):
                return True
    return bool(np.isfinite(values).all())


def first_missing(block: Block) -> tuple[int, int]:
    """Row and column of the first missing value of an incomplete block."""
    place = int(np.argmin(np.isfinite(_values(block))))
    if sparse.issparse(block):
        return int(np.searchsorted(block.indptr, place, "right")) - 1, int(block.indices[place])
    return divmod(place, block.shape[1])


def incomplete_rows(block: Block) -> Array:
    rows = np.zeros(block.shape[0], bool)
    if is_complete(block):
        return rows
    if not sparse.issparse(block):
        return ~np.isfinite(block).all(axis=1)
    rows[np.searchsorted(block.indptr, np.flatnonzero(~np.isfinite(block.data)), "right") - 1] = 1
    return rows


def filled(block: Block, means: Array) -> Block:
    """The block with each missing value replaced by its column's entry in `means`."""
    if is_complete(block):
        return block
    # float16 would round the means visibly.
    means = means.astype(np.promote_types(block.dtype, np.float32))
    if not sparse.issparse(block):
        return np.where(np.isfinite(block), block, means)
    values = np.where(np.isfinite(block.data), block.data, means[block.indices])
    return sparse.csr_array((values, block.indices, block.indptr), block.shape)
