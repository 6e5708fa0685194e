"""A short search, then rounds in which rows follow leads: see `numerics.neighbors.leads`."""

from functools import partial
from typing import NamedTuple

import numpy as np

from dimred_dask.cluster.runner import map_numbers
from dimred_dask.methods.knn.shelves import Shelves
from dimred_dask.methods.knn.shelving import Extent, Goal, Probes, Shelved
from dimred_dask.methods.knn.sweep import Probed, measure, sweep
from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.neighbors import keys, leads
from dimred_dask.numerics.neighbors.cells import Cells, Search
from dimred_dask.numerics.neighbors.panels import WIDTH
from dimred_dask.numerics.neighbors.recall import Recall
from dimred_dask.numerics.products import add

MOST_ROUNDS = 6
STALLED = 0.7  # a round that leaves more than this share of the misses is the last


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

    def search(self, part: int, reach: float) -> Search:
        count = max(self.goal.neighbors, leads.FORWARD)
        return Search(self.cells(part), *self.goal._replace(neighbors=count), reach)


def follow_leads(shelved: Shelved, reach: float) -> Recall | None:
    """The recall that holds, or None if the leads ran out before it did."""
    runner, parts = shelved.runner, shelved.stored_parts
    firsts = runner.fetch(_firsts, shelved.extent)
    if firsts[-1] > keys.MOST_ROWS:
        return None
    book = Book(shelved.stored, shelved.goal, firsts)
    tasks = map_numbers(partial(_start, book, reach), parts, shelved.extent, shelved.probes)
    measured = runner.fetch(measure, runner.fold("first search", tasks, add), shelved.exact)
    rounds, missed = 0, np.inf
    while not measured.holds(shelved.wanted_recall):
        if rounds == MOST_ROUNDS or 1 - measured.mean > STALLED * missed:
            return None
        runner.drain("link rows", map_numbers(partial(_link, book, rounds), parts))
        tasks = map_numbers(partial(_follow, book, rounds), parts, shelved.probes)
        probed, missed = runner.fold("follow leads", tasks, add), 1 - measured.mean
        measured = runner.fetch(measure, probed, shelved.exact)
        runner.fetch(Shelves.discard, book.shelves, f"round/{rounds}")
        rounds += 1
    runner.drain("number rows", map_numbers(partial(_finish, book, rounds), parts))
    return measured


def _firsts(extent: Extent) -> Array:
    return np.concatenate([[0], np.cumsum(extent.places)])


def _start(book: Book, reach: float, part: int, extent: Extent, probes: Probes) -> Probed:
    search = book.search(part, reach)
    search.roughen()
    sweep(search, extent, book.cells)
    return _keep(book, 0, part, search, probes)


def _keep(book: Book, number: int, part: int, search: Search, probes: Probes) -> Probed:
    found = search.work.keys
    found.sort(axis=1)
    forward = leads.forward_keys(found)
    named = np.array(book.parts_of(keys.key_rows(forward)))
    book.shelves.put(f"round/{number}/keys/{part}", keys=found, forward=forward, named=named)
    rows = book.shelves.cells(part).rows.ravel()[search.places]
    is_probe = np.isin(rows, probes.points.rows)
    return ((rows[is_probe], found[search.places[is_probe]]),)


def _link(book: Book, number: int, part: int) -> None:
    ours = book.shelves.get(f"round/{number}/keys/{part}")["forward"]
    backward = leads.no_backward_keys(len(ours))
    for other, first in enumerate(book.firsts[:-1]):
        theirs = book.shelves.get(f"round/{number}/keys/{other}")
        if part in theirs["named"]:
            leads.note_backward(ours, book.firsts[part], theirs["forward"], first, backward)
    links = np.column_stack([book.addresses(part), keys.key_rows(backward), keys.key_rows(ours)])
    book.shelves.put(f"round/{number}/links/{part}", links=links)


def _follow(book: Book, number: int, part: int, probes: Probes) -> Probed:
    links = book.shelves.get(f"round/{number}/links/{part}")["links"]
    wanted = leads.Leads.empty(len(links) // WIDTH, book.firsts[-1] // WIDTH)
    for other in book.parts_of(links):
        theirs = book.shelves.get(f"round/{number}/links/{other}")["links"]
        leads.mark_leads(wanted, links, theirs, book.firsts[other], True)
    search = book.search(part, 0)
    # In falling order, keys are a heap.
    search.work.keys[:] = book.shelves.get(f"round/{number}/keys/{part}")["keys"][:, ::-1]
    # A row has been to the cells of its neighbours. A second visit would list them twice.
    listed = keys.key_rows(search.work.keys)
    leads.mark_leads(wanted, book.addresses(part)[:, None], listed, book.firsts[part], False)
    visits = wanted.visits()
    del wanted
    # The part's own cells tighten the limits most.
    for other in sorted(book.parts_of(visits.cells * WIDTH), key=lambda other: other != part):
        search.visit(visits.within(*book.firsts[other : other + 2] // WIDTH), book.cells(other))
    return _keep(book, number + 1, part, search, probes)


def _finish(book: Book, number: int, part: int) -> None:
    cells = book.shelves.cells(part)
    places = cells.places()
    found = book.shelves.get(f"round/{number}/keys/{part}")["keys"][places]
    addresses = keys.key_rows(found).ravel()
    numbers = np.empty_like(addresses)
    for other in book.parts_of(addresses):
        rows = book.shelves.cells(other).rows.ravel()
        leads.number_rows(addresses, rows, book.firsts[other], numbers)
    found ^= (addresses ^ numbers).reshape(found.shape)
    found.sort(axis=1)
    found = found[:, : book.goal.neighbors]
    book.shelves.put(f"found/{part}", rows=cells.rows.ravel()[places], keys=found)
