"""The lengths of rows, and rows of length 1."""

import numpy as np
from scipy import sparse

from dimred_dask.numerics import missing
from dimred_dask.numerics.blocks import Array, Block


def squared_lengths(block: Block) -> Array:
    if sparse.issparse(block):
        return block.astype(np.float64).power(2).sum(axis=1)
    return np.einsum("ij,ij->i", block, block, dtype=np.float64)


def unit_rows(block: Block) -> tuple[Block, Array]:
    """Also tells which rows are all zeros. Missing values stay, and add nothing to a length."""
    squares = squared_lengths(block)
    if not np.isfinite(squares).all():
        squares = squared_lengths(missing.filled(block, np.zeros(block.shape[1])))
    lengths = np.sqrt(np.where(squares == 0, 1, squares))
    if not sparse.issparse(block):
        unit = np.divide(block, lengths[:, None], out=np.empty_like(block), casting="same_kind")
        return unit, squares == 0
    values = (block.data / np.repeat(lengths, np.diff(block.indptr))).astype(block.dtype)
    return sparse.csr_array((values, block.indices, block.indptr), block.shape), squares == 0


def on_sphere(block: Block) -> Block:
    """Rows whose squared distances are twice their cosine distances. A row of zeros points along
    an extra axis, at a right angle to all others."""
    unit, is_zero = unit_rows(block)
    extra = is_zero[:, None].astype(block.dtype)
    if sparse.issparse(block):
        return sparse.hstack([unit, sparse.csr_array(extra)], format="csr")
    return np.hstack([unit, extra])
