"""Recall against the exact neighbours of sampled rows, and the reach that a wanted recall needs."""

from typing import NamedTuple

import numpy as np

from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.neighbors import keys, scan
from dimred_dask.numerics.neighbors.cells import Cells, Points

EXACT = np.inf
REACHES = np.linspace(-1, 2, 601)
# The sampled mean must beat the wanted recall by this many standard errors.
ACCEPTED_ERRORS, AIMED_ERRORS, WASTEFUL_ERRORS = 1.5, 2.5, 10
EXACT_WORTH = 0.6  # if approximation visits more of exact search's cells, it does not pay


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
    visits: Array  # cells that some rows visit at each of REACHES, and last by an exact search


def needs_within(probes: Points, exact: Array, cells: Cells) -> Needs:
    squares = keys.key_squares(exact[:, -1]).astype(np.float64)
    if probes.slack is not None:
        squares = (np.sqrt(squares) + probes.slack) ** 2
    by_cell = scan.least_reaches(probes.coordinates, squares, cells)
    visited = np.sort(by_cell[::8][by_cell[::8] < np.inf])
    visits = np.append(np.searchsorted(visited, REACHES, "right"), len(visited))

    places = cells.places()
    rows, wanted = cells.rows.ravel()[places], keys.key_rows(exact)
    spots = np.minimum(np.searchsorted(rows, wanted), len(rows) - 1)
    probe, rank = np.nonzero(rows[spots] == wanted)
    reaches = np.full(exact.shape, -np.inf, np.float32)
    reaches[probe, rank] = by_cell[probe, places[spots[probe, rank]] // cells.rows.shape[1]]
    return Needs(reaches, visits)


def merge_needs(*parts: Needs) -> Needs:
    reaches, visits = zip(*parts, strict=True)
    return Needs(np.max(reaches, axis=0), np.sum(visits, axis=0))


def choose_reach(needs: Needs, wanted: float, tried: float, measured: Recall | None) -> float:
    """The least reach that should give the wanted recall, or EXACT if that would not pay.

    `needs` assumes that each row knows its k-th distance from the start. A real search does
    better or worse, by an offset in reach that its last measurement, at `tried`, reveals.
    """
    rows, count = needs.reaches.shape
    met = np.zeros((rows, len(REACHES) + 1))
    np.add.at(met, (np.arange(rows)[:, None], np.searchsorted(REACHES, needs.reaches)), 1 / count)
    promised = [Recall.of(shares) for shares in met.cumsum(axis=1).T[:-1]]
    enough = [each.holds(wanted, AIMED_ERRORS) for each in promised]
    if not any(enough):
        return EXACT
    reach = REACHES[enough.index(True)]
    if measured is not None:
        matching = np.searchsorted([each.mean for each in promised], measured.mean)
        reach -= REACHES[min(int(matching), len(REACHES) - 1)] - tried
        if not measured.holds(wanted):
            reach = max(reach, tried + 2 * (REACHES[1] - REACHES[0]))
    visits = np.interp(reach, REACHES, needs.visits[:-1])
    return EXACT if visits > EXACT_WORTH * needs.visits[-1] else float(reach)
