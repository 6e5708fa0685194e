"""The stages that read the rows: a sample fixes the space and the regions, all rows are sorted
into regions on scratch, and each region is cut into cells. After them the input is not needed."""

from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import Runner, map_numbers
from dimred_dask.errors import TooLittleError
from dimred_dask.methods.knn.routes import PROBES, SearchRoute, check_neighbors, searches_exactly
from dimred_dask.methods.knn.sampling import draw_sample
from dimred_dask.methods.knn.shelves import Parts, Shelves, Tally, merge_tallies, plan_parts
from dimred_dask.methods.rows import Rows
from dimred_dask.numerics.blocks import Array, Block, float_type
from dimred_dask.numerics.neighbors import keys, recall
from dimred_dask.numerics.neighbors.cells import Cells, Points, make_cells
from dimred_dask.numerics.neighbors.regions import RegionTree, fit_tree
from dimred_dask.numerics.neighbors.search import Search
from dimred_dask.numerics.neighbors.space import Space, choose_space
from dimred_dask.settings import KNNSettings
from dimred_dask.storage.places import Place

BOUNDING_ROWS = 8192


class Goal(NamedTuple):
    neighbors: int
    is_self: bool
    columns: int
    shares: Array | None = None  # see `recall.choose_shares`


class Setup(NamedTuple):
    space: Space
    tree: RegionTree


class Probes(NamedTuple):
    """The sampled queries on which recall is measured."""

    points: Points
    cells: Cells
    bounds: Array  # on their squared k-th distances, from the sample alone


class Extent(NamedTuple):
    """A ball around each part's points, and the part's size."""

    centres: Array
    radii: Array
    places: Array

    @classmethod
    def of(cls, cells: Cells) -> "Extent":
        centre = np.average(cells.centres.astype(np.float64), axis=0, weights=cells.sizes)
        reaches = np.linalg.norm(cells.centres - centre, axis=1) + cells.radii[: len(cells.sizes)]
        return cls(centre[None], reaches.max(keepdims=True) * 1.001, np.array([cells.rows.size]))


@dataclass(frozen=True)
class Shelved:
    """Rows that are ready to be searched. Without new rows, `asking` is `stored`."""

    runner: Runner
    goal: Goal
    wanted_recall: float
    stored: Shelves
    asking: Shelves
    stored_parts: int
    asking_parts: int
    stored_rows: int
    asking_rows: int
    space: Space  # without its axes
    extent: Delayed
    probes: Delayed | None  # None for an exact search
    exact: Delayed  # the probes' true neighbours


def shelve(
    stored: Rows,
    queries: Rows | None,
    settings: KNNSettings,
    route: SearchRoute,
    seed: int,
    scratch: Place,
) -> Shelved:
    """Without `queries`, the stored rows will be searched among themselves."""
    runner, rows, columns = stored.runner, stored.count, stored.values.shape[1]
    goal = Goal(settings.neighbors, queries is None, columns + 1)
    stored = stored.numbered()
    dtype = np.result_type(*(float_type(each.values.dtype) for each in (stored, queries or stored)))
    sample = drawn = draw_sample(stored, route.sample_rows, seed, "sample")
    regions = -(-rows // route.region_rows)
    setup = runner.call(_set_up, sample, dtype, settings, regions, seed, stage="choose regions")
    shelves = asking = Shelves(scratch / "stored")
    parts = _sort(stored, shelves, setup, route, "sort into regions")
    complete_rows, count = runner.fetch(_count, parts)
    check_neighbors(goal.neighbors, complete_rows, goal.is_self)
    asking_count, asking_rows = count, (queries or stored).count
    is_exact = searches_exactly(settings, rows, asking_rows)
    if queries is not None:
        queries = queries.numbered()
        asking = Shelves(scratch / "new")
        asking_count = _group_new(queries, asking, setup, route)
        is_exact |= not asking_count
        if not is_exact:
            drawn = draw_sample(queries, 2 * PROBES, seed, "sample new rows")
    probes = None if is_exact else runner.call(_choose_probes, sample, drawn, setup, goal, seed)
    del sample, drawn
    building = map_numbers(partial(_build, shelves, goal), count, parts, setup, probes)
    built = runner.fold("build cells", building, _merge_built, 4)
    return Shelved(
        runner,
        goal,
        settings.recall,
        shelves,
        asking,
        count,
        asking_count,
        rows,
        asking_rows,
        runner.fetch(_bare_space, setup),
        runner.call(itemgetter(0), built),
        probes,
        runner.call(itemgetter(1), built),
    )


def _set_up(
    sample: tuple[Array, Block],
    dtype: np.dtype[Any],
    settings: KNNSettings,
    regions: int,
    seed: int,
) -> Setup:
    numbers, block = sample
    space = choose_space(
        block.astype(dtype, copy=False), settings.metric == "cosine", np.random.default_rng(seed)
    )
    return Setup(space, fit_tree(space.points(block, numbers).coordinates, regions))


def _bare_space(setup: Setup) -> Space:
    return setup.space._replace(mean=None, axes=None, origin=None)


def _sort(rows: Rows, shelves: Shelves, setup: Delayed, route: SearchRoute, stage: str) -> Delayed:
    sorting = partial(_sort_block, shelves)
    tally = replace(rows, fan_in=64).reduce(stage, sorting, merge_tallies, setup)
    return rows.runner.call(plan_parts, tally, 3 * route.region_rows // 2, route.region_bytes)


def _group_new(queries: Rows, asking: Shelves, setup: Delayed, route: SearchRoute) -> int:
    """Returns the number of parts: none if every new row is skipped."""
    try:
        parts = _sort(queries, asking, setup, route, "sort new rows")
    except TooLittleError:
        return 0
    _, count = queries.runner.fetch(_count, parts)
    queries.runner.drain(
        "group new rows", map_numbers(partial(_group, asking), count, parts, setup)
    )
    return count


def _sort_block(shelves: Shelves, block: Block, rows: Array, setup: Setup) -> Tally:
    return shelves.sort_block(block, rows, *setup)


def _count(parts: Parts) -> tuple[int, int]:
    """The rows and the parts."""
    return int(parts.ends[-1].sum(dtype=np.int64)), len(parts.spans)


def _choose_probes(
    sample: tuple[Array, Block], drawn: tuple[Array, Block], setup: Setup, goal: Goal, seed: int
) -> Probes:
    chosen = np.sort(np.random.default_rng(seed).permutation(len(drawn[0]))[:PROBES])
    points = setup.space.points(drawn[1][chosen], drawn[0][chosen])
    search = Search(make_cells(points, origin=setup.space.origin), *goal, recall.EXACT)
    some = slice(None, None, -(-len(sample[0]) // BOUNDING_ROWS))
    candidates = setup.space.points(sample[1][some], sample[0][some])
    search.offer(make_cells(candidates, goal.neighbors + 1, 0, setup.space.origin))
    return Probes(points, search.queries, keys.key_squares(search.neighbours()[1][:, -1]))


def _build(
    shelves: Shelves, goal: Goal, part: int, parts: Parts, setup: Setup, probes: Probes | None
) -> tuple[Extent, Array | None]:
    """With the probes' exact neighbours within this part."""
    cells = make_cells(shelves.points(parts, part), goal.neighbors + 1, origin=setup.space.origin)
    shelves.put_cells(part, cells)
    if probes is None:
        return Extent.of(cells), None
    search = Search(probes.cells, *goal, recall.EXACT, probes.bounds)
    search.offer(cells)
    return Extent.of(cells), search.neighbours()[1]


def _merge_built(*parts: tuple[Extent, Array | None]) -> tuple[Extent, Array | None]:
    extents, found = zip(*parts, strict=True)
    extent = Extent(*map(np.concatenate, zip(*extents, strict=True)))
    return extent, None if found[0] is None else keys.nearest_of(*found)


def _group(shelves: Shelves, part: int, parts: Parts, setup: Setup) -> None:
    shelves.put_cells(part, make_cells(shelves.points(parts, part), origin=setup.space.origin))
