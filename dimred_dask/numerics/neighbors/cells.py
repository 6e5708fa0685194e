"""Rows grouped into cells of up to 64, ready to search and to be searched."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dimred_dask.numerics.blocks import Array, Block, spans, stacked
from dimred_dask.numerics.neighbors import codes, comparing, partition
from dimred_dask.numerics.neighbors.panels import WIDTH, aligned

SPLIT_AXES = 64  # of projected rows, whose first axes matter most
MOST_NARROW_AXES = 72
TRADING_ROUNDS = 2
TRADING_PARTNERS = 14


class Points(NamedTuple):
    """Rows as the search sees them."""

    rows: Array  # their numbers
    coordinates: Array
    originals: Block | None  # where the coordinates are only a projection
    slack: Array | None  # how far rounding may have moved each projection

    def take(self, chosen: Any) -> "Points":
        taken: Any = (None if part is None else part[chosen] for part in self)
        return Points(*taken)


def join_points(*pieces: Points) -> Points:
    fields = zip(*pieces, strict=True)
    joined: Any = (None if parts[0] is None else stacked(parts) for parts in fields)
    return Points(*joined)


class Cells(NamedTuple):
    """A row's place is its cell x WIDTH + its lane. Cells of surplus copies come last."""

    rows: Array  # (cells, WIDTH)
    sizes: Array
    panels: Array  # (cells, axes, WIDTH), of coordinates or of `codes`
    origin: Array  # of the codes, or empty
    centres: Array
    shown_centres: Array  # in the form that the panels have
    centre_panels: Array  # the centres of the cells that are searched, as panels
    spreads: Array  # root mean square distance of a cell's rows from its centre
    radii: Array
    # Empty unless the panels hold projections or codes. The originals lie like CSR, by place.
    slack: Array
    lengths: Array  # squared
    values: Array
    indices: Array
    offsets: Array

    @property
    def is_coded(self) -> bool:
        return len(self.origin) > 0

    @property
    def is_wide(self) -> bool:
        """Whether a cell's rows have too little in common to choose together where to look."""
        return self.centres.shape[1] > MOST_NARROW_AXES

    def slab_starts(self) -> Array:
        return comparing.slab_starts(self.centres.shape[1], self.is_coded)

    def coordinates(self, places: Array) -> Array:
        if self.is_coded:
            axes = self.centres.shape[1]
            return self.values.reshape(-1, axes)[self.offsets[places] // axes]
        return self.panels[places // WIDTH, :, places % WIDTH]

    def places(self) -> Array:
        """Those in use, in the order of their rows' numbers."""
        used = np.flatnonzero(np.arange(WIDTH) < self.sizes[:, None])
        return used[np.argsort(self.rows.ravel()[used])]


def make_cells(
    points: Points,
    most_copies: int | None = None,
    rounds: int = TRADING_ROUNDS,
    origin: Array | None = None,
) -> Cells:
    """Copies of a row beyond `most_copies` still get neighbours, but are nobody's candidates.
    With an `origin`, the panels hold codes."""
    coordinates = np.ascontiguousarray(points.coordinates)
    leading = coordinates
    if points.originals is not None:
        leading = np.ascontiguousarray(coordinates[:, :SPLIT_AXES])
    surplus = _surplus_copies(points, most_copies)
    order = np.flatnonzero(~surplus)
    starts = partition.split_into_cells(leading, order)
    for number in range(rounds if len(starts) > 2 else 0):
        centres = partition.cell_centres(leading, order, starts)
        if number == 0:
            partners = _partners(centres)
        partition.trade_rows(leading, order, starts, centres, partners)
    searched = len(starts) - 1
    if surplus.any():
        extra = np.flatnonzero(surplus)
        starts = np.concatenate(
            [starts, len(order) + partition.split_into_cells(leading, extra)[1:]]
        )
        order = np.concatenate([order, extra])

    centres = partition.cell_centres(coordinates, order, starts)
    spreads, radii = partition.cell_radii(coordinates, order, starts, centres)
    shown, shown_centres = coordinates, centres
    if origin is not None:
        shown, shown_centres = codes.encode(coordinates, origin), codes.encode(centres, origin)
        points = points._replace(originals=coordinates, slack=np.zeros(len(shown), np.float32))
    panels = _panels(shown, order, starts)
    sizes = np.diff(starts)
    used = np.arange(WIDTH) < sizes[:, None]

    def by_place(values: Array) -> Array:
        placed = np.zeros(used.shape, values.dtype)
        placed[used] = values
        return placed

    groups = np.minimum(np.arange(0, searched + WIDTH, WIDTH), searched)
    centre_panels = _panels(centres, np.arange(searched), groups)
    spreads, radii = (np.pad(values, (0, WIDTH)) for values in (spreads, radii))
    rows = by_place(points.rows[order].astype(np.uint32))
    if points.originals is None or points.slack is None:
        slack, values = np.empty((0, WIDTH), np.float32), np.empty(0, coordinates.dtype)
        lengths, indices, offsets = (
            values.reshape(0, WIDTH),
            np.empty(0, np.uint32),
            np.empty(0, np.int64),
        )
    else:
        slack, originals = by_place(points.slack[order]), points.originals[order]
        if sparse.issparse(originals):
            values, indices = originals.data, originals.indices.astype(np.uint32)
            counts, lengths = np.diff(originals.indptr), by_place(originals.power(2).sum(axis=1))
        else:
            values, indices = originals.ravel(), np.empty(0, np.uint32)
            counts, lengths = (
                np.full(len(order), originals.shape[1]),
                np.empty((0, WIDTH), values.dtype),
            )
        offsets = np.concatenate([[0], np.cumsum(by_place(counts), dtype=np.int64)])
    return Cells(
        rows,
        sizes,
        panels,
        centres[0, :0] if origin is None else origin,
        centres,
        shown_centres,
        centre_panels,
        spreads,
        radii,
        slack,
        lengths,
        values,
        indices,
        offsets,
    )


def _panels(points: Array, order: Array, starts: Array) -> Array:
    # NaN, which for codes is in their terms.
    blank = np.full(points.shape[1], np.nan, f"f{points.itemsize}").view(points.dtype)
    panels = aligned((len(starts) - 1, len(blank), WIDTH), points.dtype)
    partition.fill_panels(points, order, starts, blank, panels)
    return panels


def _partners(centres: Array) -> Array:
    """Pairs of cells of which one is among the other's nearest."""
    count = min(TRADING_PARTNERS, len(centres) - 1)
    centres = centres.astype(np.float64) - centres[0]
    halves, pairs = np.einsum("ij,ij->i", centres, centres) / 2, []
    for band in spans(len(centres), 256):
        cells = np.arange(band.start, band.stop)
        remoteness = halves - centres[band] @ centres.T
        remoteness[cells - band.start, cells] = np.inf
        nearest = np.argpartition(remoteness, count - 1, axis=1)[:, :count]
        pairs.append(
            np.minimum(cells[:, None], nearest) * len(centres) + np.maximum(cells[:, None], nearest)
        )
    return np.column_stack(np.divmod(np.unique(np.concatenate(pairs)), len(centres)))


def _surplus_copies(points: Points, most_copies: int | None) -> Array:
    """Ties go to the lowest row numbers, so later copies can never be a neighbour. Leaving them
    out keeps heavy duplication from making the search quadratic."""
    surplus = np.zeros(len(points.rows), bool)
    if most_copies is None:
        return surplus
    values = points.coordinates if points.originals is None else points.originals
    digests = row_digests(values)
    order = np.argsort(digests, kind="stable")
    later = (
        np.flatnonzero(digests[order[most_copies:]] == digests[order[:-most_copies]]) + most_copies
    )
    surplus[order[later]] = True
    return surplus


def row_digests(block: Block) -> Array:
    """A 64-bit hash of each row."""
    words = block.dtype.itemsize // 4
    if not sparse.issparse(block):
        offsets = np.arange(block.shape[0] + 1) * block.shape[1] * words
        return partition.digest_runs(block.ravel().view(np.uint32), offsets)
    offsets = block.indptr.astype(np.int64)
    columns = partition.digest_runs(block.indices.astype(np.uint32), offsets)
    return columns * np.uint64(3) + partition.digest_runs(
        block.data.view(np.uint32), offsets * words
    )
