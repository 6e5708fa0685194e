"""Some queries and their neighbours so far. The kernels are in `scan` and `comparing`."""

from functools import cached_property

import numpy as np

from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.neighbors import codes, comparing, keys, scan
from dimred_dask.numerics.neighbors.cells import Cells
from dimred_dask.numerics.neighbors.leads import Visits
from dimred_dask.numerics.neighbors.panels import WIDTH, aligned


class Search:
    """The neighbours of some queries, among all the cells offered so far."""

    def __init__(
        self,
        queries: Cells,
        count: int,
        skips_self: bool,
        columns: int,
        shares: Array | None,
        reach: float,
        bounds: Array | None = None,
    ) -> None:
        """`columns` are those of sparse rows. `bounds` are squared, in the order of the rows."""
        self.queries, self.is_first = queries, True
        self.places, self.cells = queries.places(), np.arange(len(queries.sizes))
        squares = np.full(queries.rows.size, np.inf)
        if bounds is not None:
            squares[self.places] = bounds
        if shares is None or reach == np.inf:
            shares = np.ones(len(queries.slab_starts()))
        free = keys.empty_keys(squares, count)
        self.work = _fresh_work(queries, free, skips_self, columns, shares, float(reach))

    def roughen(self) -> None:
        """Visit only cells that suit a cell's typical query, leaving the rest to leads."""
        self.work = self.work._replace(leaning=scan.ROUGH_LEANING)

    def cells_of(self, rows: Array) -> Array:
        return np.unique(
            self.places[np.isin(self.queries.rows.ravel()[self.places], rows)] // WIDTH
        )

    def restrict_to(self, cells: Array) -> None:
        """Search for these cells of queries alone. They fare just as in a full search."""
        self.cells, self.places = cells, self.places[np.isin(self.places // WIDTH, cells)]

    def restart_unfilled(self) -> None:
        """Go on only for the cells in which a query has a free place, afresh."""
        is_short = keys.key_rows(self.work.keys[self.places, 0]) == keys.NO_ROW
        self.restrict_to(np.unique(self.places[is_short] // WIDTH))
        self.work.keys[self.places] = keys.empty_keys(np.array(np.inf), 1)

    def go_on_from(self, found: Array, may_repeat: bool) -> None:
        """`found` has each place's keys, nearest first."""
        self.work.keys[:] = found[:, ::-1]  # in falling order, keys are a heap
        self.work = self.work._replace(may_repeat=may_repeat)

    def adopt(self, cells: Array, found: Array) -> None:
        """Take over the neighbours that a search restricted to these cells has found."""
        self.work.keys[self.places[np.isin(self.places // WIDTH, cells)]] = found
        self.cells = np.setdiff1d(self.cells, cells)

    def offer(self, targets: Cells) -> int:
        """Returns how many of the targets became someone's neighbour."""
        to_centres = np.zeros((len(targets.centre_panels), WIDTH), targets.centres.dtype)
        work = self.work._replace(to_centres=to_centres)
        is_first, self.is_first = self.is_first, False
        points = self._by_rows if self.queries.is_coded else self.queries.panels
        forms = (None, self._tile) if work.mode == comparing.SPARSE else (points, None)
        return scan.search_cells(self.queries, *forms, self.cells, targets, work, is_first)

    def visit(self, visits: Visits, targets: Cells) -> None:
        """For dense rows."""
        scan.visit_cells(self.queries, self._by_rows, visits, targets, self.work)

    @cached_property
    def _by_rows(self) -> Array:
        return np.ascontiguousarray(self.queries.panels.transpose(0, 2, 1))

    @cached_property
    def _tile(self) -> Array:
        most = min(len(self.work.slots), np.diff(self.queries.offsets[::WIDTH]).max())
        return np.zeros((most + 1, WIDTH), self.queries.values.dtype)

    def widest(self) -> float:
        """No query wants a candidate farther than this."""
        return np.inf if self.is_first else float(np.sqrt(self.work.limits.max()))

    def neighbours(self) -> tuple[Array, Array]:
        """The queries' row numbers, ascending, and each one's keys, nearest first."""
        found = self.work.keys[self.places]
        found.sort(axis=1)
        return self.queries.rows.ravel()[self.places], found


def _fresh_work(
    queries: Cells, free: Array, skips_self: bool, columns: int, shares: Array, reach: float
) -> comparing.Work:
    is_sparse, has_originals = len(queries.lengths) > 0, len(queries.slack) > 0
    dtype, axes = queries.centres.dtype, queries.centres.shape[1]
    sums = aligned((WIDTH + 1, WIDTH), dtype)
    sums[:] = 0
    is_projected = has_originals and not (is_sparse or queries.is_coded)
    return comparing.Work(
        keys=free,
        limits=np.zeros(queries.rows.shape, dtype),
        sums=sums,
        to_centres=np.zeros((0, WIDTH), dtype),
        slots=np.zeros(columns * is_sparse, np.uint32),
        products=np.zeros((3, WIDTH), queries.values.dtype),
        shares=shares.astype(dtype),
        slab=codes.slab_words(axes) if queries.is_coded else comparing.SLAB,
        doubt=1.0 if reach == np.inf else codes.likely_share(axes),
        mode=comparing.SPARSE
        if is_sparse
        else comparing.BOUNDING
        if has_originals
        else comparing.RAW,
        rows_an_axis=WIDTH / float(queries.offsets[1]) if is_projected else 0.0,
        skips_self=skips_self,
        may_repeat=False,
        reach=reach,
        leaning=scan.LEANING * max(reach, 0.0) ** 2,
    )
