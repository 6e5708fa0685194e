"""Searches shelved rows until the recall measured on the probes holds."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import map_numbers
from dimred_dask.methods.knn.following import follow_leads
from dimred_dask.methods.knn.graph import Graph
from dimred_dask.methods.knn.shelves import Shelves
from dimred_dask.methods.knn.shelving import Probes, Shelved
from dimred_dask.methods.knn.sweep import measure, search_part
from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.neighbors import recall
from dimred_dask.numerics.products import add

ATTEMPTS = ("search", "wider search", "still wider search")  # then the search is exact
# A search for only the probes' cells sets the reach better. On fewer rows it saves too little.
TRIAL, TRIAL_WORTH_ROWS, MOST_TRIALS = "trial search", 500_000, 3
TRIAL_OFFSET = 0.025  # real searches usually do a little better than their reach promises


def find_neighbours(shelved: Shelved) -> Graph:
    measured = None if shelved.probes is None else _approximate(shelved)
    count = shelved.goal.neighbors
    metrics: dict[str, Any] = {"neighbors": count, "exact": measured is None, "recall": 1.0}
    if measured is None and shelved.asking_parts:
        _search(shelved, recall.EXACT, "exact search")
    elif measured is not None:
        metrics |= {
            "recall": measured.mean,
            "recall_error": measured.error,
            "recall_rows": measured.rows,
        }
    index_type = np.dtype(np.int32 if shelved.stored_rows < 2**31 else np.int64)
    return Graph(shelved.asking, shelved.asking_parts, count, index_type, shelved.space, metrics)


def _search(shelved: Shelved, reach: float, stage: str) -> Delayed:
    task = partial(search_part, shelved.stored, shelved.asking, shelved.goal, reach, stage == TRIAL)
    tasks = map_numbers(task, shelved.asking_parts, shelved.extent, shelved.probes)
    return shelved.runner.fold(stage, tasks, add)


def _approximate(shelved: Shelved) -> recall.Recall | None:
    """None if only an exact search will do."""
    runner, wanted = shelved.runner, shelved.wanted_recall
    tasks = map_numbers(
        partial(_needs, shelved.stored), shelved.stored_parts, shelved.probes, shelved.exact
    )
    needs = runner.fold("calibrate", tasks, recall.merge_needs, 4)
    shares = runner.fetch(recall.choose_shares, needs, wanted)
    shelved = replace(shelved, goal=shelved.goal._replace(shares=shares))
    reach = runner.fetch(recall.choose_reach, needs, wanted, -np.inf, None)
    if shelved.goal.is_self and not shelved.space.is_sparse:
        first = runner.fetch(recall.reach_before_leads, needs, reach)
        if first is not None and (measured := follow_leads(shelved, needs, first)):
            return measured
    if shelved.asking_rows >= TRIAL_WORTH_ROWS:
        reach = _tried_reach(shelved, needs, reach - TRIAL_OFFSET)
    for stage in ATTEMPTS:
        if reach == recall.EXACT:
            break
        measured = runner.fetch(measure, _search(shelved, reach, stage), shelved.exact)
        if measured.holds(wanted):
            return measured
        reach = runner.fetch(recall.choose_reach, needs, wanted, reach, measured)
    return None


def _tried_reach(shelved: Shelved, needs: Delayed, reach: float) -> float:
    """The probes fare in a trial just as in the full search, so a reach that passes one is safe."""
    runner, wanted, safe = shelved.runner, shelved.wanted_recall, recall.EXACT
    for _ in range(MOST_TRIALS):
        if reach >= safe:
            break
        measured = runner.fetch(measure, _search(shelved, reach, TRIAL), shelved.exact)
        if measured.holds(wanted):
            safe = reach
            if not measured.holds(wanted, recall.WASTEFUL_ERRORS):
                break
        reach = runner.fetch(recall.choose_reach, needs, wanted, reach, measured)
    return reach if safe == recall.EXACT else safe


def _needs(shelves: Shelves, part: int, probes: Probes, exact: Array) -> recall.Needs:
    return recall.needs_within(probes.points, exact, shelves.cells(part))
