"""Leads: the cells that hold the neighbours of a row's neighbours, in either direction.

Distance to a cell's centre says little where clusters overlap but run in directions of their own.
What the neighbours have found says more. While leads are followed, a key names its row by address:
the row's place, counted over all parts.
"""

from typing import Any, NamedTuple

import numpy as np

from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.compiled import lean_kernel
from dimred_dask.numerics.neighbors import keys
from dimred_dask.numerics.neighbors.panels import WIDTH

FORWARD, BACKWARD = 15, 8  # links of a row: to its neighbours, and to rows that list it
LINKS = 1 + FORWARD + BACKWARD  # the first is the row itself
MOST_LEADS = 32 * WIDTH  # of one cell of queries; further ones are dropped
LEAD_BYTES = 36 * MOST_LEADS // WIDTH + 2 * 4 * LINKS  # for each query


class Visits(NamedTuple):
    """Leads in the order of their cells, each of which then stays in cache for all its visitors."""

    cells: Array
    origins: Array  # cells of queries
    masks: Array

    def within(self, first: int, stop: int) -> "Visits":
        span = slice(*np.searchsorted(self.cells, [first, stop]))
        return Visits(self.cells[span] - first, self.origins[span], self.masks[span])


class Leads(NamedTuple):
    """For each cell of queries, the cells to visit, with a bit for each visitor."""

    counts: Array
    cells: Array
    masks: Array
    slots: Array  # for all cells of all parts: -1, except while a kernel runs

    @classmethod
    def empty(cls, query_cells: int, all_cells: int) -> "Leads":
        shape = (query_cells, MOST_LEADS)
        return cls(
            np.zeros(query_cells, np.int64),
            np.empty(shape, np.uint32),
            np.empty(shape, np.uint64),
            np.full(all_cells, -1, np.int32),
        )

    def visits(self) -> Visits:
        entries = np.flatnonzero(np.arange(MOST_LEADS) < self.counts[:, None])
        entries = entries[self.masks.ravel()[entries] != 0]
        entries |= self.cells.ravel()[entries].astype(np.int64) << 32
        entries.sort()
        cells = entries >> 32
        entries &= 0xFFFFFFFF
        return Visits(cells, entries // MOST_LEADS, self.masks.ravel()[entries])


def forward_keys(found: Array) -> Array:
    """Spread over all ranks, since far neighbours know the far cells."""
    return np.ascontiguousarray(found[:, np.arange(FORWARD) * found.shape[1] // FORWARD])


def no_backward_keys(places: int) -> Array:
    return keys.empty_keys(np.full(places, np.inf), BACKWARD)


@lean_kernel
def note_backward(ours: Any, first: int, theirs: Any, their_first: int, backward: Any) -> None:
    """Keep the nearest rows that list one of ours from a cell where it has no neighbour."""
    low = np.uint64(keys.NO_ROW)
    for source, listed in enumerate(theirs):
        address = np.uint64(their_first + source)
        for key in listed:
            place = np.int64(key & low) - first
            if not 0 <= place < len(ours):
                continue
            turned, rank = key & ~low | address, BACKWARD - 1
            if turned >= backward[place, rank]:
                continue
            is_known = False
            for own in ours[place]:
                is_known |= ((own & low) ^ address) < WIDTH
            if is_known:
                continue
            while rank and backward[place, rank - 1] > turned:
                backward[place, rank], rank = backward[place, rank - 1], rank - 1
            backward[place, rank] = turned


@lean_kernel
def mark_leads(leads: Any, links: Any, theirs: Any, first: int, is_wanted: bool) -> None:
    """Send each row to the cells that its links list in `theirs`, or call it back from them."""
    slots = leads.slots
    for cell, count in enumerate(leads.counts):
        cells, masks, is_open = leads.cells[cell], leads.masks[cell], False
        for lane in range(WIDTH):
            bit = np.uint64(1) << np.uint64(lane)
            for link in links[cell * WIDTH + lane]:
                if not 0 <= np.int64(link) - first < len(theirs):
                    continue
                for slot in range(0 if is_open else count):
                    slots[cells[slot]] = slot
                is_open = True
                for address in theirs[np.int64(link) - first]:
                    if address == keys.NO_ROW:
                        continue
                    slot = slots[address // WIDTH]
                    if slot >= 0:
                        masks[slot] = masks[slot] | bit if is_wanted else masks[slot] & ~bit
                    elif is_wanted and count < MOST_LEADS:
                        slots[address // WIDTH] = count
                        cells[count], masks[count] = address // WIDTH, bit
                        count += 1
        for slot in range(count if is_open else 0):
            slots[cells[slot]] = -1
        leads.counts[cell] = count


@lean_kernel
def number_rows(addresses: Any, rows: Any, first: int, numbers: Any) -> None:
    """Look up the row numbers of the addresses that lie in the part which holds `rows`."""
    for entry, address in enumerate(addresses):
        if 0 <= np.int64(address) - first < len(rows):
            numbers[entry] = rows[np.int64(address) - first]
