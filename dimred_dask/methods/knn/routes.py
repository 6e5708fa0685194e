"""Checks a neighbour search against its limits, and lists region sizes with their memory."""

from dataclasses import dataclass

from dimred_dask.errors import InputError, count_text
from dimred_dask.methods.base import Problem, Route
from dimred_dask.numerics.neighbors.comparing import slab_starts
from dimred_dask.numerics.neighbors.keys import MOST_ROWS
from dimred_dask.numerics.neighbors.leads import FORWARD, LEAD_BYTES, LINKS
from dimred_dask.numerics.neighbors.space import MOST_RAW_AXES, PROJECTED_AXES
from dimred_dask.settings import KNNSettings

EXACT_ROUTE, APPROXIMATE_ROUTE = "exact", "approximate"
PROBES = 1024  # rows on which recall is measured
ALWAYS_EXACT_PAIRS = 10**8
REGIONS = 16  # enough tasks for a large machine, unless regions would be too small or large
LEAST_REGION_ROWS, MOST_REGION_ROWS = 4096, 1 << 17
REGION_BYTES = 100_000_000
# Each region takes rows from every block, so a huge input gets larger regions instead of more.
MANY_REGIONS = 8192
SAMPLE_ROWS, SAMPLE_BYTES = 1 << 15, 32_000_000
SAMPLE_ROWS_A_REGION = 24
MOST_AXES = max(PROJECTED_AXES)


@dataclass(frozen=True, kw_only=True)
class SearchRoute(Route):
    rows: int  # that are searched among
    row_bytes: int
    region_rows: int
    region_bytes: int
    sample_rows: int
    scratch_bytes: int


def check_neighbors(count: int, rows: int, is_self: bool) -> None:
    if count > (most := rows - is_self):
        advice = (
            f"--neighbors must be from 1 to {most:,}" if most > 0 else "There are no neighbours"
        )
        raise InputError(
            f"{advice} for {count_text(rows, 'row')}" + f", not {count}" * (most > 0) + "."
        )


def searches_exactly(settings: KNNSettings, rows: int, asking: int) -> bool:
    is_small = asking <= PROBES or rows * asking <= ALWAYS_EXACT_PAIRS
    return settings.exact or settings.recall == 1 or is_small


def offer_routes(
    stored: Problem, settings: KNNSettings, item_bytes: int, queries: int | None, *, is_huge: bool
) -> list[SearchRoute]:
    """`queries` counts new rows; without them the stored rows are searched among themselves."""
    rows, count, asking = stored.rows, settings.neighbors, queries or stored.rows
    check_neighbors(count, rows, queries is None)
    if max(rows, asking) > MOST_ROWS:
        raise InputError(f"A neighbour graph can have at most {MOST_ROWS:,} rows.")
    is_exact = searches_exactly(settings, rows, asking)
    may_follow_leads = not is_exact and queries is None
    row_bytes = _row_bytes(stored, item_bytes)
    size = min(max(-(-rows // REGIONS), LEAST_REGION_ROWS), MOST_REGION_ROWS)
    size = max(1, min(size, REGION_BYTES // max(row_bytes, 8 * count)))
    sizes = [max(1, size >> halvings) for halvings in range(5)]
    if is_huge:
        while sizes[0] * MANY_REGIONS < rows and sizes[0] < MOST_REGION_ROWS:
            sizes.insert(0, min(2 * sizes[0], MOST_REGION_ROWS))
    # Two rounds of leads are on scratch at a time.
    found_bytes = 8 * count + may_follow_leads * (16 * (count + FORWARD) + 4 * LINKS)
    # For each neighbour of a probe: keys, and a share for each slab of axes, of several parts.
    probe_bytes = 128 + 24 * len(slab_starts(min(stored.columns, row_bytes // 4)))
    routes = []
    for region_rows in dict.fromkeys(sizes):
        regions = -(-rows // region_rows)
        sample_rows = max(
            min(SAMPLE_ROWS, SAMPLE_BYTES // row_bytes), SAMPLE_ROWS_A_REGION * rows // region_rows
        )
        sample_rows = min(rows, max(sample_rows, 8192 if row_bytes < 8000 else 4096))
        part_rows = 3 * region_rows // 2  # a region may run half over its size
        region_bytes, key_bytes = part_rows * row_bytes, part_rows * 8 * count
        # Cells may be half empty. Building holds the rows twice beside them; searching holds
        # two parts, and the keys as a heap and in order.
        building, searching = 4 * region_bytes, 3 * region_bytes + 5 * key_bytes // 2
        searching += part_rows * LEAD_BYTES * may_follow_leads
        # A task ranks all parts by their centres, and lists all cells to follow leads.
        searching += is_huge * (3 * 8 * regions * min(stored.columns, row_bytes // 4) + rows // 4)
        routes.append(
            SearchRoute(
                EXACT_ROUTE if is_exact else APPROXIMATE_ROUTE,
                "1 to sample, 1 to sort the rows into regions",
                0,
                task_bytes=lambda length: 3 * length * row_bytes,
                part_bytes=0,
                solve_bytes=6 * sample_rows * row_bytes
                + 8 * 6 * MOST_AXES * min(stored.columns, 1 << 14)
                + 8 * 300 * stored.columns,
                model_bytes=0,
                resident_bytes=sample_rows * row_bytes,
                later_task_bytes=max(building, searching)
                + PROBES * count * probe_bytes * (not is_exact),
                note_bytes=4 * regions,
                advice="ask for fewer --neighbors" if 8 * count > row_bytes else "",
                rows=rows,
                row_bytes=row_bytes,
                region_rows=region_rows,
                region_bytes=region_bytes,
                sample_rows=sample_rows,
                scratch_bytes=2 * (rows + (queries or 0)) * row_bytes + asking * found_bytes,
            )
        )
    return routes


def _row_bytes(stored: Problem, item_bytes: int) -> int:
    """Of one row on scratch. Narrow rows are dense; wide ones also carry a projection or a code."""
    if stored.columns <= MOST_RAW_AXES:
        return stored.columns * item_bytes + 16
    is_sparse = stored.values < stored.rows * stored.columns
    original = stored.values * (item_bytes + 4 * is_sparse) // stored.rows
    code = 0 if is_sparse else 9 * stored.columns // 8
    return original + max(4 * min(MOST_AXES, stored.columns), code) + 16
