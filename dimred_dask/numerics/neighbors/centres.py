"""The search for each row's nearest cells, by their centres.

In many dimensions, planes scatter a cluster over many cells, and a cell mixes many clusters. Its
rows then have little in common, so each must choose for itself where to look.
"""

import numpy as np

from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.neighbors.cells import Cells, Points, make_cells
from dimred_dask.numerics.neighbors.search import Search

MOST_AXES = 256  # more would rank the centres only a little better
REACH = 2.0  # passes no likely centre by, but lets a sweep end early


def telling_axes(cells: Cells) -> Array:
    """Those along which the centres differ most."""
    if cells.is_coded:
        return np.arange(len(cells.origin))
    variances = cells.centres.var(axis=0, dtype=np.float64)
    return np.sort(np.argsort(-variances, kind="stable")[:MOST_AXES])


def search_for_centres(queries: Cells, axes: Array, count: int) -> Search:
    if len(axes) < queries.centres.shape[1]:
        panels, centres = (x.take(axes, axis=1) for x in (queries.panels, queries.centres))
        queries = queries._replace(panels=panels, centres=centres, shown_centres=centres)
    return Search(queries._replace(slack=queries.slack[:0]), count, False, 0, None, REACH)


def as_targets(cells: Cells, axes: Array) -> Cells:
    """The centres of the cells that are searched, each named after its cell's first row."""
    searched = np.isfinite(cells.centre_panels[:, 0]).sum()
    points = Points(cells.rows[:searched, 0], cells.centres[:searched, axes], None, None)
    return make_cells(points, rounds=0, origin=cells.origin if cells.is_coded else None)
