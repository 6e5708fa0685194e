"""A short search, then rounds in which rows follow leads: see `numerics.neighbors.leads`.

Where leads run out, as between parts of a cluster that list only their own rows, a further search
goes on from what was found. It reaches just far enough for what the probes still lack.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import map_numbers
from dimred_dask.methods.knn.shelves import Shelves
from dimred_dask.methods.knn.shelving import Extent, Goal, Probes, Shelved
from dimred_dask.methods.knn.sweep import Probed, in_order, measure, sweep
from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.neighbors import centres, keys, leads
from dimred_dask.numerics.neighbors.cells import Cells
from dimred_dask.numerics.neighbors.panels import WIDTH
from dimred_dask.numerics.neighbors.recall import (
    EXACT,
    Needs,
    Recall,
    choose_reach,
    still_needed,
)
from dimred_dask.numerics.neighbors.search import Search
from dimred_dask.numerics.products import add

MOST_ROUNDS, MOST_FURTHER = 6, 3
STALLED = 0.7  # of the misses: leads have run out if a round leaves more
LEFT_TO_LEADS = 0.3  # of the misses
LEAST_WIDENING = 0.04
FIRST_CELLS, MOST_CELLS = 10, leads.MOST_LEADS // WIDTH


class Book(NamedTuple):
    """The parts, with addresses in place of row numbers."""

    shelves: Shelves
    goal: Goal
    firsts: Array  # each part's first address, and the end of the last

    def addresses(self, part: int) -> Array:
        return np.arange(self.firsts[part], self.firsts[part + 1], dtype=np.uint32)

    def cells(self, part: int) -> Cells:
        return self.shelves.cells(part)._replace(rows=self.addresses(part).reshape(-1, WIDTH))

    def parts_of(self, addresses: Array) -> list[int]:
        is_named = np.zeros(self.firsts[-1] // WIDTH + 1, bool)
        is_named[np.minimum(addresses // WIDTH, len(is_named) - 1)] = True
        return np.flatnonzero(np.logical_or.reduceat(is_named, self.firsts // WIDTH)[:-1]).tolist()

    def kept(self, number: int, part: int) -> dict[str, Array]:
        return self.shelves.get(f"round/{number}/{part}")

    def links(self, number: int, part: int) -> leads.Links:
        return leads.Links(**self.shelves.get(f"links/{number}/{part}"))

    def no_leads(self, part: int) -> leads.Leads:
        places = self.firsts[part + 1] - self.firsts[part]
        return leads.Leads.empty(places // WIDTH, self.firsts[-1] // WIDTH)

    def search(self, part: int, reach: float) -> Search:
        count = max(self.goal.neighbors, leads.FORWARD)
        return Search(self.cells(part), *self.goal._replace(neighbors=count), reach)


def follow_leads(shelved: Shelved, needs: Delayed, reach: float) -> Recall | None:
    """The recall that holds, or None if the search must start afresh."""
    runner, parts = shelved.runner, shelved.stored_parts
    firsts = runner.fetch(_firsts, shelved.extent)
    if firsts[-1] > keys.MOST_ROWS:
        return None
    book = Book(shelved.stored, shelved.goal, firsts)
    tasks = map_numbers(partial(_start, book, reach), parts, shelved.extent, shelved.probes)
    probed, wanted = runner.fold("first search", tasks, add), shelved.wanted_recall
    rounds, links, missed, reaches = 0, 0, np.inf, [-np.inf]
    while not (measured := runner.fetch(measure, probed, shelved.exact)).holds(wanted):
        runner.fetch(Shelves.discard, book.shelves, f"round/{rounds - 1}")
        if 1 - measured.mean <= STALLED * missed and links < MOST_ROUNDS:
            runner.drain("link rows", map_numbers(partial(_link, book, rounds, links), parts))
            runner.fetch(Shelves.discard, book.shelves, f"links/{links - 1}")
            stage, task = "follow leads", partial(_follow, book, rounds, links)
            missed, links = 1 - measured.mean, links + 1
        else:
            # New neighbours bring new leads, so the first such search need not find all.
            is_first = len(reaches) == 1 and links < MOST_ROUNDS
            aim = min(wanted, 1 - is_first * LEFT_TO_LEADS * (1 - measured.mean))
            reach = runner.fetch(_reach_for, aim, needs, probed, shelved.exact)
            if reach == EXACT or len(reaches) > MOST_FURTHER:
                return None
            reaches.append(max(reach, reaches[-1] + LEAST_WIDENING))
            stage, task = "further search", partial(_search_further, book, rounds, reaches[-1])
            missed = np.inf
        probed = runner.fold(stage, map_numbers(task, parts, shelved.extent, shelved.probes), add)
        rounds += 1
    runner.drain("number rows", map_numbers(partial(_finish, book, rounds), parts))
    return measured


def _firsts(extent: Extent) -> Array:
    return np.concatenate([[0], np.cumsum(extent.places)])


def _start(book: Book, reach: float, part: int, extent: Extent, probes: Probes) -> Probed:
    search = book.search(part, reach)
    search.roughen()
    if search.queries.is_wide:
        wanted, count = book.no_leads(part), FIRST_CELLS + book.goal.neighbors // 6
        wanted.send(_nearest_cells(book, part, extent, min(count, MOST_CELLS)))
        visits = wanted.visits()
        del wanted
        _visit(book, part, search, visits)
        search.restart_unfilled()
    if len(search.cells):
        sweep(search, extent, book.cells)
    return _keep(book, 0, part, search.work.keys, probes, np.ones(len(search.work.keys), bool))


def _nearest_cells(book: Book, part: int, extent: Extent, count: int) -> Array:
    """For each place, an address in each of the cells whose centres are nearest."""
    axes = centres.telling_axes(book.cells(part))
    search = centres.search_for_centres(book.cells(part), axes, count)
    narrowed = extent._replace(centres=extent.centres[:, axes])
    sweep(search, narrowed, lambda other: centres.as_targets(book.cells(other), axes))
    return keys.key_rows(search.work.keys)


def _visit(book: Book, part: int, search: Search, visits: leads.Visits) -> None:
    # The part's own cells tighten the limits most.
    for other in sorted(book.parts_of(visits.cells * WIDTH), key=lambda other: other != part):
        search.visit(visits.within(*book.firsts[other : other + 2] // WIDTH), book.cells(other))


def _keep(
    book: Book, number: int, part: int, found: Array, probes: Probes, is_owed: Array
) -> Probed:
    """`is_owed` marks the rows that have not followed all their leads so far."""
    found.sort(axis=1)
    forward = leads.forward_keys(found)
    named = np.array(book.parts_of(keys.key_rows(forward)))
    name = f"round/{number}/{part}"
    book.shelves.put(name, keys=found, forward=forward, named=named, is_owed=is_owed)
    cells = book.shelves.cells(part)
    places = cells.places()
    rows = cells.rows.ravel()[places]
    is_probe = np.isin(rows, probes.points.rows)
    return ((rows[is_probe], found[places[is_probe]]),)


def _link(book: Book, number: int, version: int, part: int) -> None:
    kept = book.kept(number, part)
    ours = kept["forward"]
    backward = leads.no_backward_keys(len(ours))
    for other, first in enumerate(book.firsts[:-1]):
        theirs = book.kept(number, other)
        if part in theirs["named"]:
            leads.note_backward(ours, book.firsts[part], theirs["forward"], first, backward)
    links = np.column_stack([book.addresses(part), keys.key_rows(backward), keys.key_rows(ours)])
    followed = (book.links(version - 1, part).addresses if version else links).copy()
    followed[kept["is_owed"]] = keys.NO_ROW
    book.shelves.put(f"links/{version}/{part}", **leads.Links.since(links, followed)._asdict())


def _reach_for(aim: float, needs: Needs, probed: Probed, exact: Array) -> float:
    return choose_reach(still_needed(needs, in_order(probed), exact), aim, -np.inf, None)


def _search_further(
    book: Book, number: int, reach: float, part: int, extent: Extent, probes: Probes
) -> Probed:
    search, kept = book.search(part, reach), book.kept(number, part)
    search.go_on_from(kept["keys"], may_repeat=True)
    sweep(search, extent, book.cells)
    return _keep(book, number + 1, part, search.work.keys, probes, kept["is_owed"])


def _follow(
    book: Book, number: int, links: int, part: int, extent: Extent, probes: Probes
) -> Probed:
    wanted = book.no_leads(part)
    _mark_leads(book, links, part, wanted, True)
    if links:
        _mark_leads(book, links, part, wanted, False)
    search = book.search(part, 0)
    search.go_on_from(book.kept(number, part)["keys"], may_repeat=False)
    # A row has been to the cells of its neighbours. A second visit would list them twice.
    wanted.call_back(keys.key_rows(search.work.keys))
    visits, is_owed = wanted.visits(), wanted.is_cut_short
    del wanted
    _visit(book, part, search, visits)
    return _keep(book, number + 1, part, search.work.keys, probes, is_owed)


def _mark_leads(book: Book, number: int, part: int, wanted: leads.Leads, is_wanted: bool) -> None:
    links = book.links(number, part)
    for other in book.parts_of(links.addresses):
        leads.mark_leads(wanted, links, book.links(number, other), book.firsts[other], is_wanted)


def _finish(book: Book, number: int, part: int) -> None:
    cells = book.shelves.cells(part)
    places = cells.places()
    found = book.kept(number, part)["keys"][places]
    addresses = keys.key_rows(found).ravel()
    numbers = np.empty_like(addresses)
    for other in book.parts_of(addresses):
        rows = book.shelves.cells(other).rows.ravel()
        leads.number_rows(addresses, rows, book.firsts[other], numbers)
    found ^= (addresses ^ numbers).reshape(found.shape)
    found.sort(axis=1)
    found = found[:, : book.goal.neighbors]
    book.shelves.put(f"found/{part}", rows=cells.rows.ravel()[places], keys=found)
