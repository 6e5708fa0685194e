"""One task finds all neighbours of one part's rows, visiting the other parts nearest first.
So nothing is merged afterwards, and no task holds more than two parts."""

from collections.abc import Callable

import numpy as np

from dimred_dask.methods.knn.shelves import Shelves
from dimred_dask.methods.knn.shelving import Extent, Goal, Probes
from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.neighbors import recall
from dimred_dask.numerics.neighbors.cells import Cells
from dimred_dask.numerics.neighbors.search import Search

# An approximate search ends after this many parts in a row that gave nothing.
BARREN_PARTS = 24

Probed = tuple[tuple[Array, Array], ...]  # row numbers of probes, with the keys found for them


def sweep(search: Search, extent: Extent, cells_of: Callable[[int], Cells]) -> None:
    own = Extent.of(search.queries)
    distances = np.linalg.norm(extent.centres - own.centres, axis=1)
    barren, may_stop = 0, search.work.reach != recall.EXACT
    for other in np.argsort(distances, kind="stable").tolist():
        if distances[other] - extent.radii[other] - own.radii[0] > search.widest():
            continue
        barren = 0 if search.offer(cells_of(other)) else barren + 1
        if may_stop and barren >= BARREN_PARTS and search.widest() < np.inf:
            break


def search_part(
    stored: Shelves,
    asking: Shelves,
    goal: Goal,
    reach: float,
    is_trial: bool,
    part: int,
    extent: Extent,
    probes: Probes | None,
) -> Probed:
    """Stores the part's neighbours. A trial searches only for the cells that hold a probe."""
    search = Search(asking.cells(part), *goal, reach)
    probed = probes.points.rows if probes else np.empty(0)
    trial = f"trial/{reach}/{part}"
    if is_trial:
        search.restrict_to(search.cells_of(probed))
    elif asking.has(trial):
        search.adopt(search.cells_of(probed), asking.get(trial)["keys"])
    sweep(search, extent, stored.cells)
    rows, found = search.neighbours()
    asking.put(trial if is_trial else f"found/{part}", rows=rows, keys=found)
    is_probe = np.isin(rows, probed)
    return ((rows[is_probe], found[is_probe]),)


def in_order(probed: Probed) -> Array:
    rows, found = map(np.concatenate, zip(*probed, strict=True))
    return found[np.argsort(rows)]


def measure(probed: Probed, exact: Array) -> recall.Recall:
    return recall.measure(in_order(probed)[:, : exact.shape[1]], exact)
