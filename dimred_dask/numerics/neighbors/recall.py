"""Recall against the exact neighbours of sampled rows, and the reach that a wanted recall needs."""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from dimred_dask.numerics.blocks import Array, row_tiles
from dimred_dask.numerics.neighbors import comparing, keys, leads, scan
from dimred_dask.numerics.neighbors.cells import Cells, Points
from dimred_dask.numerics.neighbors.panels import WIDTH

EXACT = np.inf
REACHES = np.linspace(-1, 2, 601)
# The sampled mean must beat the wanted recall by this many standard errors.
ACCEPTED_ERRORS, AIMED_ERRORS, WASTEFUL_ERRORS = 1.5, 2.5, 10
EXACT_WORTH = 0.6  # if approximation visits more of exact search's cells, it does not pay
LOST_A_SLAB = 0.03  # of the neighbours that may be missed
PAIRS_FOR_SHARES, SHARE_MARGIN, LEAST_SHARE = 3000, 1.02, 0.01
COUNTED_EVERY = 8  # visits are counted for one probe in so many
# Leads are followed from a search with this recall, unless it would make more visits than these.
RECALL_BEFORE_LEADS, VISITS_BEFORE_LEADS = 0.65, 40
LEAD_VISITS = 400  # about what a round costs for narrow rows, most of it in bookkeeping
WIDE_LEAD_SHARE = 0.25  # of LEAD_VISITS, since visits to wide rows cost more
POOR_START_ROUNDS = 4  # after a search that was cut to under half of its visits
WIDE_POOR_START_ROUNDS = 2
SHAPELESS = 0.6  # of remoteness: in noise, neighbours are hardly nearer than any rows of a cell
RANKING_VISITS = 1.5  # what it costs to rank a panel of centres


class Recall(NamedTuple):
    mean: float
    error: float  # standard
    rows: int

    @classmethod
    def of(cls, shares: Array) -> "Recall":
        """From each sampled row's share of right neighbours."""
        return cls(float(shares.mean()), float(shares.std() / np.sqrt(len(shares))), len(shares))

    def holds(self, wanted: float, errors: float = ACCEPTED_ERRORS) -> bool:
        return self.mean - errors * self.error >= wanted


def measure(found: Array, exact: Array) -> Recall:
    """A neighbour as near as the true k-th is right, whichever of several tied rows it is."""
    return Recall.of((keys.key_squares(found) <= keys.key_squares(exact[:, -1:])).mean(axis=1))


class Needs(NamedTuple):
    """What it takes for the sampled rows to meet their true neighbours."""

    reaches: Array  # (rows, k), for each true neighbour
    shares: Array  # (rows, k, slabs): how much of the row's limit it has used after each slab
    visits: Array  # cells that a row visits at each of REACHES, and last by an exact search
    # Each row's limit, over the mean squared distance between the rows of its neighbour's cell.
    remoteness: Array
    is_wide: bool = False


def needs_within(probes: Points, exact: Array, cells: Cells) -> Needs:
    squares = keys.key_squares(exact[:, -1]).astype(np.float64)
    if probes.slack is not None:
        squares = (np.sqrt(squares) + probes.slack) ** 2
    by_cell = scan.least_reaches(probes.coordinates, squares, cells)
    counted = by_cell[::COUNTED_EVERY]
    visited = np.sort(counted[counted < np.inf])
    visits = np.append(np.searchsorted(visited, REACHES, "right"), len(visited)) / len(counted)

    places = cells.places()
    rows, wanted = cells.rows.ravel()[places], keys.key_rows(exact)
    spots = np.minimum(np.searchsorted(rows, wanted), len(rows) - 1)
    probe, rank = np.nonzero(rows[spots] == wanted)
    reaches = np.full(exact.shape, -np.inf, np.float32)
    met = places[spots[probe, rank]]
    cell = met // WIDTH
    reaches[probe, rank] = by_cell[probe, cell]
    starts = cells.slab_starts()
    shares = np.zeros((*exact.shape, len(starts)), np.float32)
    for some in row_tiles(len(probe), cells.centres.shape[1]):
        gaps = cells.coordinates(met[some]) - probes.coordinates[probe[some]]
        used = np.add.reduceat(gaps * gaps, starts, axis=1).cumsum(axis=1)
        shares[probe[some], rank[some]] = used / np.maximum(squares[probe[some], None], 1e-300)
    remoteness, asking, home = np.zeros(len(exact)), probe[rank == 0], cell[rank == 0]
    within = 2 * cells.spreads[home].astype(np.float64) ** 2
    remoteness[asking] = np.minimum(squares[asking], within) / np.maximum(within, 1e-300)
    return Needs(reaches, shares, visits, remoteness, cells.is_wide)


def merge_needs(*parts: Needs) -> Needs:
    reaches, shares, visits, remoteness, is_wide = zip(*parts, strict=True)
    largest, summed = partial(reduce, np.maximum), np.sum(visits, axis=0)
    return Needs(largest(reaches), largest(shares), summed, largest(remoteness), is_wide[0])


def still_needed(needs: Needs, found: Array, exact: Array) -> Needs:
    """For a search that goes on from the neighbours found so far."""
    squares, wanted = keys.key_squares(found), keys.key_squares(exact)
    is_found = [np.isin(*pair) for pair in zip(wanted, squares, strict=True)]
    return needs._replace(reaches=np.where(is_found, -np.inf, needs.reaches))


def choose_shares(needs: Needs, wanted: float) -> Array:
    """For each slab of axes, a share of the limit that true neighbours very seldom pass."""
    apart = needs.shares[needs.shares[..., -1] > 0]
    if len(apart) < PAIRS_FOR_SHARES:
        return np.ones(needs.shares.shape[2])
    shares = np.quantile(apart, 1 - LOST_A_SLAB * (1 - wanted), axis=0, method="higher")
    return np.clip(SHARE_MARGIN * shares, LEAST_SHARE, 1)


def choose_reach(needs: Needs, wanted: float, tried: float, measured: Recall | None) -> float:
    """The least reach that should give the wanted recall, or EXACT if that would not pay.

    `needs` assumes that each row knows its k-th distance from the start. A real search does
    better or worse, by an offset in reach that its last measurement, at `tried`, reveals.
    """
    rows, count = needs.reaches.shape
    is_dropped = (needs.shares > choose_shares(needs, wanted) + comparing.ROUNDING).any(axis=2)
    reaches = np.where(is_dropped, np.inf, needs.reaches)
    met = np.zeros((rows, len(REACHES) + 1))
    np.add.at(met, (np.arange(rows)[:, None], np.searchsorted(REACHES, reaches)), 1 / count)
    promised = [Recall.of(shares) for shares in met.cumsum(axis=1).T[:-1]]
    enough = [each.holds(wanted, AIMED_ERRORS) for each in promised]
    if not any(enough):
        return EXACT
    reach = REACHES[enough.index(True)]
    if measured is not None:
        means = [each.mean for each in promised]
        if is_short := not measured.holds(wanted):
            # A few rows that miss nearly everything make the error larger than was promised.
            aim = min(wanted + AIMED_ERRORS * measured.error, (1 + wanted) / 2, means[-1])
            reach = max(reach, REACHES[np.searchsorted(means, aim)])
        reach -= REACHES[min(int(np.searchsorted(means, measured.mean)), len(means) - 1)] - tried
        if is_short:
            reach = max(reach, tried + 2 * (REACHES[1] - REACHES[0]))
    visits = np.interp(reach, REACHES, needs.visits[:-1])
    return EXACT if visits > EXACT_WORTH * needs.visits[-1] else float(reach)


def reach_before_leads(needs: Needs, plain: float) -> float | None:
    """None unless following leads should beat one search with the reach `plain`."""
    first = choose_reach(needs, RECALL_BEFORE_LEADS, -np.inf, None)
    affordable = np.searchsorted(needs.visits[:-1], VISITS_BEFORE_LEADS, "right") - 1
    if affordable < 0:
        return None
    wanted, visits = (
        needs.visits[-1] if reach == EXACT else np.interp(reach, REACHES, needs.visits[:-1])
        for reach in (first, plain)
    )
    return min(first, float(REACHES[affordable])) if _lead_visits(needs, wanted) < visits else None


def _lead_visits(needs: Needs, first_visits: float) -> float:
    """What following leads will cost, where the first search would need so many visits."""
    count = needs.reaches.shape[1]
    is_poor = first_visits > min(2 * VISITS_BEFORE_LEADS, needs.visits[-1] / 5)
    # Long lists reach beyond small clusters, where leads are weak.
    may_stall = count > 2 * leads.FORWARD or np.median(needs.remoteness) > SHAPELESS
    if not needs.is_wide or (is_poor and may_stall):
        return LEAD_VISITS * (POOR_START_ROUNDS if is_poor else 1)
    share = WIDE_LEAD_SHARE * max(count / leads.FORWARD, 1)
    rounds = WIDE_POOR_START_ROUNDS if is_poor else 1
    return rounds * LEAD_VISITS * min(share, 1) + RANKING_VISITS * float(needs.visits[-1]) / WIDTH
