"""The shape of a sparse matrix's triangular factors, and so their cost, before any is computed.

The pattern is made symmetric, so both factors have the same shape. Columns that share their rows
form a panel, which is stored densely.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spilu

from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.compiled import lean_kernel

MOST_WIDTH = 128
# A panel takes in a further column while this share of its entries, or this many, are zeros.
ZERO_SHARE, FREE_ZEROS = 0.12, 48


class Panels(NamedTuple):
    firsts: Array  # each panel's first column, and the end of the last
    owners: Array  # each column's panel
    row_offsets: Array
    rows: Array  # rising; a panel's first rows are its own columns
    value_offsets: Array
    # For each panel, the earlier ones that have rows among its columns, and where those begin.
    update_offsets: Array
    updates: Array


class Outline(NamedTuple):
    order: Array
    lower: Any  # the pattern below the diagonal, in that order
    parents: Array  # in the elimination tree
    firsts: Array
    heights: Array

    @property
    def nbytes(self) -> int:
        """Of both factors, with their rows and updates."""
        return int((16 * np.diff(self.firsts) + 8) @ self.heights)

    @property
    def operations(self) -> float:
        return float(2 * np.diff(self.firsts) @ self.heights.astype(np.float64) ** 2)

    def panels(self) -> Panels:
        widths, count = np.diff(self.firsts), len(self.heights)
        owners = np.repeat(np.arange(count, dtype=np.int32), widths)
        above = owners[self.parents[self.firsts[1:] - 1]]
        row_offsets, value_offsets = (_offsets(x) for x in (self.heights, self.heights * widths))
        rows, ends = np.empty(row_offsets[-1], np.int32), row_offsets[:-1].copy()
        _list_rows(self.lower.indptr, self.lower.indices, owners, above, ends, rows)
        targets = owners[rows]
        is_new = np.diff(targets, prepend=-1) != 0
        is_new[row_offsets[:-1]] = False
        places = np.flatnonzero(is_new)
        places = places[np.argsort(targets[places], kind="stable")]
        sources = np.searchsorted(row_offsets, places, "right") - 1
        updates = np.column_stack([sources, places - row_offsets[sources]]).astype(np.int32)
        update_offsets = _offsets(np.bincount(targets[places], minlength=count))
        return Panels(
            self.firsts, owners, row_offsets, rows, value_offsets, update_offsets, updates
        )


def outline(matrix: Any) -> Outline:
    size, entries = matrix.shape[0], sparse.coo_array(matrix)
    ends = entries.row.astype(np.int32), entries.col.astype(np.int32)
    lower = _lower(*ends, np.arange(size, dtype=np.int32))
    places = _minimum_degree(lower)
    lower, parents = _lower(*ends, places), np.full(size, size - 1, np.int32)
    marks, counts = np.full(size, -1, np.int32), np.ones(size, np.int64)
    _count_columns(lower.indptr, lower.indices, parents, marks, counts)
    moved = _postorder(parents, counts)
    before = np.argsort(moved)
    places, parents, counts = moved[places], moved[parents[before]], counts[before]
    is_first = np.ones(size + 1, bool)
    _merge_columns(parents, counts, is_first)
    firsts = np.flatnonzero(is_first)
    heights = np.diff(firsts) + counts[firsts[1:] - 1] - 1
    return Outline(np.argsort(places), _lower(*ends, places), parents, firsts, heights)


def _offsets(sizes: Array) -> Array:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def _lower(rows: Array, columns: Array, places: Array) -> Any:
    """With repeated entries, which cost less to walk than to remove."""
    ends = places[rows], places[columns]
    listing = (
        np.ones(len(rows), bool),
        np.maximum(*ends),
        np.arange(len(rows) + 1, dtype=np.int32),
    )
    by_row = sparse.csc_array(listing, (len(places), len(rows))).tocsr()
    parts = (by_row.data, np.minimum(*ends)[by_row.indices], by_row.indptr)
    return sparse.csr_array(parts, (len(places),) * 2)


def _minimum_degree(lower: Any) -> Array:
    """Each column's place. SciPy offers the ordering only with a factorisation: this keeps none."""
    lower.sum_duplicates()
    pattern = sparse.csc_array(lower.T + sparse.eye_array(lower.shape[0], dtype=bool), dtype="f4")
    options = {"SymmetricMode": True, "Equil": False, "RowPerm": "NOROWPERM"}
    dropped = spilu(pattern, 1e9, 1, "basic", "MMD_AT_PLUS_A", 0, 1, 1, options)
    return dropped.perm_c.astype(np.int32)


def _postorder(parents: Array, counts: Array) -> Array:
    """Each column's new place. The child with the most rows comes just before its parent."""
    sizes, places = np.ones(len(parents), np.int32), np.empty(len(parents), np.int32)
    _sum_subtrees(parents, sizes)
    # Parents before their children, and among siblings the fullest first.
    _place_subtrees(np.lexsort((-counts[:-1], -parents[:-1])), parents, sizes, places)
    return places


@lean_kernel
def _count_columns(offsets: Any, columns: Any, parents: Any, marks: Any, counts: Any) -> None:
    """A row of the factor fills the tree's paths from the matrix's entries up to the diagonal."""
    for row in range(len(parents)):
        marks[row] = row
        for column in columns[offsets[row] : offsets[row + 1]]:
            while marks[column] != row:
                if counts[column] == 1:
                    parents[column] = row
                marks[column] = row
                counts[column] += 1
                column = parents[column]


@lean_kernel
def _sum_subtrees(parents: Any, sizes: Any) -> None:
    for column in range(len(parents) - 1):
        sizes[parents[column]] += sizes[column]


@lean_kernel
def _place_subtrees(columns: Any, parents: Any, sizes: Any, places: Any) -> None:
    places[-1], parent, free = len(places) - 1, -1, 0
    for column in columns:
        if parents[column] != parent:
            parent, free = parents[column], places[parents[column]] - 1
        places[column], free = free, free - sizes[column]


@lean_kernel
def _merge_columns(parents: Any, counts: Any, is_first: Any) -> None:
    width, zeros = 1, 0
    for column in range(1, len(parents)):
        zeros += width * (counts[column] + 1 - counts[column - 1])
        allowed = max(FREE_ZEROS, ZERO_SHARE * width * (counts[column] + width / 2))
        if parents[column - 1] == column and width < MOST_WIDTH and zeros <= allowed:
            is_first[column], width = False, width + 1
        else:
            width, zeros = 1, 0


@lean_kernel
def _list_rows(offsets: Any, columns: Any, owners: Any, above: Any, ends: Any, rows: Any) -> None:
    for row, owner in enumerate(owners):
        rows[ends[owner]] = row
        ends[owner] += 1
        for column in columns[offsets[row] : offsets[row + 1]]:
            panel = owners[column]
            while rows[ends[panel] - 1] != row:
                rows[ends[panel]] = row
                ends[panel] += 1
                panel = above[panel]
