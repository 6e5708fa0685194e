"""The stages of a neighbour search.

A sample fixes the space and the regions. All rows are sorted into regions on scratch, and each
region is cut into cells. One task then finds all neighbours of one region's rows, visiting the
other regions nearest first, so nothing is merged afterwards and no task holds more than two.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import Runner, map_numbers
from dimred_dask.errors import InputError
from dimred_dask.methods.base import Outputs
from dimred_dask.methods.knn.routes import EXACT_ROUTE, PROBES, SearchRoute, check_neighbors
from dimred_dask.methods.knn.sampling import draw_sample
from dimred_dask.methods.knn.shelves import Parts, Shelves, Tally, plan_parts
from dimred_dask.methods.rows import Rows, row_numbers
from dimred_dask.numerics.blocks import Array, Block, float_type
from dimred_dask.numerics.neighbors import keys, recall
from dimred_dask.numerics.neighbors.cells import Cells, Points, Search, make_cells
from dimred_dask.numerics.neighbors.regions import RegionTree, fit_tree
from dimred_dask.numerics.neighbors.space import Space, choose_space
from dimred_dask.numerics.products import add
from dimred_dask.settings import KNNSettings

# An approximate search ends after this many regions in a row that gave nothing.
BARREN_REGIONS = 24
ATTEMPTS = ("search", "wider search", "still wider search")  # then the search is exact
# A search for only the probes' cells sets the reach better. On fewer rows it saves too little.
TRIAL, TRIAL_WORTH_ROWS, MOST_TRIALS = "trial search", 500_000, 3
TRIAL_OFFSET = 0.025  # real searches usually do a little better than their reach promises
BOUNDING_ROWS = 8192


class Goal(NamedTuple):
    neighbors: int
    is_self: bool
    columns: int


class Setup(NamedTuple):
    space: Space
    tree: RegionTree


class Probes(NamedTuple):
    """The sampled queries on which recall is measured."""

    points: Points
    cells: Cells
    bounds: Array  # on their squared k-th distances, from the sample alone


class Extent(NamedTuple):
    """A ball around each part's points."""

    centres: Array
    radii: Array


@dataclass(frozen=True)
class Graph:
    """The neighbours, on scratch."""

    shelves: Shelves
    parts: int
    count: int
    index_type: np.dtype[Any]
    metrics: dict[str, Any]


def find_neighbours(
    stored: Rows,
    queries: Rows | None,
    settings: KNNSettings,
    route: SearchRoute,
    seed: int,
    scratch: Path,
) -> tuple[Graph, Delayed]:
    """The graph, and the space of its distances.

    Without `queries`, the stored rows are searched among themselves.
    """
    runner, goal = (
        stored.runner,
        Goal(settings.neighbors, queries is None, stored.values.shape[1] + 1),
    )
    stored = replace(stored, codes=row_numbers(stored.values))
    dtype = np.result_type(*(float_type(rows.values.dtype) for rows in (stored, queries or stored)))
    sample = draw_sample(stored, route.sample_rows, seed, "sample")
    setup = runner.call(
        _set_up,
        sample,
        dtype,
        settings,
        stored.values.shape[0],
        route,
        seed,
        stage="choose regions",
    )
    shelves = asking = Shelves(scratch / "stored")
    parts = asking_parts = _sort(stored, shelves, setup, route, "sort into regions")
    check_neighbors(goal.neighbors, runner.fetch(_count_rows, parts), goal.is_self)
    if queries is not None:
        queries, asking = (
            replace(queries, codes=row_numbers(queries.values)),
            Shelves(scratch / "new"),
        )
        asking_parts = _sort(queries, asking, setup, route, "sort new rows")

    probes = None
    if route.name != EXACT_ROUTE:
        drawn = (
            sample if queries is None else draw_sample(queries, 2 * PROBES, seed, "sample new rows")
        )
        probes = runner.call(_choose_probes, sample, drawn, setup, goal, seed)
        del drawn
    del sample
    count, asking_count = (runner.fetch(_count_parts, either) for either in (parts, asking_parts))
    built = runner.fold(
        "build cells",
        map_numbers(partial(_build, shelves, goal), count, parts, probes),
        _merge_built,
        4,
    )
    extent, exact = (runner.call(itemgetter(member), built) for member in (0, 1))
    if queries is not None:
        runner.drain(
            "group new rows", map_numbers(partial(_group, asking), asking_count, asking_parts)
        )

    def search(reach: float, stage: str) -> Delayed:
        task = partial(_search, shelves, asking, goal, reach, stage == TRIAL)
        return runner.fold(stage, map_numbers(task, asking_count, extent, probes), add)

    measured = None
    if probes is not None:
        tasks = map_numbers(partial(_needs, shelves), count, probes, exact)
        needs = runner.fold("calibrate", tasks, recall.merge_needs, 4)
        has_trial = (queries or stored).values.shape[0] >= TRIAL_WORTH_ROWS
        measured = _approximate(runner, search, needs, exact, settings.recall, has_trial)
    metrics: dict[str, Any] = {
        "neighbors": goal.neighbors,
        "exact": measured is None,
        "recall": 1.0,
    }
    if measured is None:
        search(recall.EXACT, "exact search")
    else:
        metrics |= {
            "recall": measured.mean,
            "recall_error": measured.error,
            "recall_rows": measured.rows,
        }
    index_type = np.dtype(np.int32 if stored.values.shape[0] < 2**31 else np.int64)
    space = runner.call(attrgetter("space"), setup)
    return Graph(asking, asking_count, goal.neighbors, index_type, metrics), space


def _approximate(
    runner: Runner,
    search: Callable[[float, str], Delayed],
    needs: Delayed,
    exact: Delayed,
    wanted: float,
    has_trial: bool,
) -> recall.Recall | None:
    """Search until the measured recall holds. None if only an exact search will do."""
    reach = runner.fetch(recall.choose_reach, needs, wanted, -np.inf, None)
    # The probes fare in a trial just as in the full search, so a reach that passes one is safe.
    safe, reach = recall.EXACT, reach - TRIAL_OFFSET * has_trial
    for _ in range(MOST_TRIALS if has_trial else 0):
        if reach >= safe:
            break
        measured = runner.fetch(_measure, search(reach, TRIAL), exact)
        if measured.holds(wanted):
            safe = reach
            if not measured.holds(wanted, recall.WASTEFUL_ERRORS):
                break
        reach = runner.fetch(recall.choose_reach, needs, wanted, reach, measured)
    reach = reach if safe == recall.EXACT else safe
    for stage in ATTEMPTS:
        if reach == recall.EXACT:
            break
        measured = runner.fetch(_measure, search(reach, stage), exact)
        if measured.holds(wanted):
            return measured
        reach = runner.fetch(recall.choose_reach, needs, wanted, reach, measured)
    return None


def read_graph(graph: Graph, rows: slice, space: Space) -> Outputs:
    """Indices and distances of some rows. A skipped row has -1 and NaN."""
    found = keys.empty_keys(np.full(rows.stop - rows.start, np.nan), graph.count)
    graph.shelves.collect_found(graph.parts, rows.start, found)
    squares = keys.key_squares(found)
    with np.errstate(over="ignore"):
        distances = space.distances(squares).astype(np.float32, copy=False)
    skipped = np.isnan(squares[:, 0])
    if not np.isfinite(distances[~skipped, -1]).all():
        row = rows.start + int(np.argmax(~skipped & ~np.isfinite(distances[:, -1])))
        raise InputError(f"Row {row} has distances too large for float32. Scale the values.")
    indices = keys.key_rows(found).astype(graph.index_type)
    indices[skipped] = -1
    return {"indices": indices, "distances": distances, "skipped": skipped}


def _set_up(
    sample: tuple[Array, Block],
    dtype: np.dtype[Any],
    settings: KNNSettings,
    rows: int,
    route: SearchRoute,
    seed: int,
) -> Setup:
    numbers, block = sample
    space = choose_space(
        block.astype(dtype, copy=False), settings.metric == "cosine", np.random.default_rng(seed)
    )
    coordinates = space.points(block, numbers).coordinates
    return Setup(space, fit_tree(coordinates, -(-rows // route.region_rows)))


def _sort(rows: Rows, shelves: Shelves, setup: Delayed, route: SearchRoute, stage: str) -> Delayed:
    tallies = replace(rows, fan_in=64).reduce(stage, partial(_sort_block, shelves), add, setup)
    return rows.runner.call(plan_parts, tallies, 3 * route.region_rows // 2, route.region_bytes)


def _sort_block(shelves: Shelves, block: Block, rows: Array, setup: Setup) -> tuple[Tally]:
    return (shelves.sort_block(block, rows, *setup),)


def _count_rows(parts: Parts) -> int:
    return int(parts.ends[-1].sum(dtype=np.int64))


def _count_parts(parts: Parts) -> int:
    return len(parts.spans)


def _choose_probes(
    sample: tuple[Array, Block], drawn: tuple[Array, Block], setup: Setup, goal: Goal, seed: int
) -> Probes:
    chosen = np.sort(np.random.default_rng(seed).permutation(len(drawn[0]))[:PROBES])
    points = setup.space.points(drawn[1][chosen], drawn[0][chosen])
    search = Search(make_cells(points), *goal, recall.EXACT)
    some = slice(None, None, -(-len(sample[0]) // BOUNDING_ROWS))
    search.offer(
        make_cells(
            setup.space.points(sample[1][some], sample[0][some]), goal.neighbors + 1, rounds=0
        )
    )
    return Probes(points, search.queries, keys.key_squares(search.neighbours()[1][:, -1]))


def _build(
    shelves: Shelves, goal: Goal, part: int, parts: Parts, probes: Probes | None
) -> tuple[Extent, Array | None]:
    """With the probes' exact neighbours within this part."""
    cells = make_cells(shelves.points(parts, part), goal.neighbors + 1)
    shelves.put_cells(part, cells)
    if probes is None:
        return _extent(cells), None
    search = Search(probes.cells, *goal, recall.EXACT, probes.bounds)
    search.offer(cells)
    return _extent(cells), search.neighbours()[1]


def _extent(cells: Cells) -> Extent:
    centre = np.average(cells.centres.astype(np.float64), axis=0, weights=cells.sizes)
    reaches = np.linalg.norm(cells.centres - centre, axis=1) + cells.radii[: len(cells.sizes)]
    return Extent(centre[None], reaches.max(keepdims=True) * 1.001)


def _merge_built(*parts: tuple[Extent, Array | None]) -> tuple[Extent, Array | None]:
    extents, found = zip(*parts, strict=True)
    extent = Extent(*map(np.concatenate, zip(*extents, strict=True)))
    return extent, None if found[0] is None else keys.nearest_of(*found)


def _group(shelves: Shelves, part: int, parts: Parts) -> None:
    shelves.put_cells(part, make_cells(shelves.points(parts, part)))


def _needs(shelves: Shelves, part: int, probes: Probes, exact: Array) -> recall.Needs:
    return recall.needs_within(probes.points, exact, shelves.cells(part))


def _search(
    shelves: Shelves,
    asking: Shelves,
    goal: Goal,
    reach: float,
    is_trial: bool,
    part: int,
    extent: Extent,
    probes: Probes | None,
) -> tuple[tuple[Array, Array], ...]:
    """Stores the part's neighbours. Returns those of the probes among its rows."""
    search = Search(asking.cells(part), *goal, reach)
    probed = probes.points.rows if probes else np.empty(0)
    if is_trial:
        search.restrict_to(search.cells_of(probed))
    elif (tried := asking.trial(part, reach)) is not None:
        search.adopt(search.cells_of(probed), tried)
    own = _extent(search.queries)
    distances = np.linalg.norm(extent.centres - own.centres, axis=1)
    barren = 0
    for other in np.argsort(distances, kind="stable").tolist():
        if distances[other] - extent.radii[other] - own.radii[0] > search.widest():
            continue
        barren = 0 if search.offer(shelves.cells(other)) else barren + 1
        if reach != recall.EXACT and barren >= BARREN_REGIONS and search.widest() < np.inf:
            break
    rows, found = search.neighbours()
    if is_trial:
        asking.put_trial(part, reach, found)
    else:
        asking.put_found(part, rows, found)
    is_probe = np.isin(rows, probed)
    return ((rows[is_probe], found[is_probe]),)


def _measure(probed: tuple[tuple[Array, Array], ...], exact: Array) -> recall.Recall:
    rows, found = map(np.concatenate, zip(*probed, strict=True))
    return recall.measure(found[np.argsort(rows)], exact)
