"""The methods that see more than straight lines: mutual-info and trees.

Each gives scores from all rows, and for each fold scores from the rows outside it.
"""

from functools import partial
from itertools import permutations
from typing import NamedTuple

import numpy as np
from dask.delayed import Delayed

from dimred_dask.errors import TooLittleError
from dimred_dask.methods.rows import Rows
from dimred_dask.methods.select.model import SelectModel
from dimred_dask.methods.select.samples import Samples, draw_samples
from dimred_dask.methods.select.task import Sizing, Task, chosen_model, whole_profile
from dimred_dask.numerics.blocks import Array, Block, dense
from dimred_dask.numerics.chance import chances
from dimred_dask.numerics.moments import block_moments
from dimred_dask.numerics.products import add
from dimred_dask.numerics.selection.folds import FOLDS, Curve, folds_of, ranked
from dimred_dask.numerics.selection.regression import HeldOut, Regression, path_scores

# Each task's trees never see the first of its folds, and are judged on the second.
TREE_TASKS = list(permutations(range(FOLDS), 2))
TREE_WORK, LEAST_TREES, MOST_TREES = 100_000, 16, 25  # rows x trees, and trees, of one task
MOST_TRIED, FOREST_ROWS, LEAST_GAIN = 1024, 5000, 0.005
EVIDENCE = 2  # standard errors by which a column's gain must exceed 0


class Scores(NamedTuple):
    whole: Array
    by_fold: list[Array]
    most: int | None = None  # columns that cross-validation may keep


class Bins(NamedTuple):
    edges: Array
    target_edges: Array | None
    classes: int


def by_information(rows: Rows, task: Task, sizing: Sizing) -> Delayed:
    samples = draw_samples(rows, task, sizing, 1)
    bins = rows.runner.call(_bins, task, samples, stage="choose bins")
    counts = rows.reduce("count", partial(_counts, task), add, bins)
    return _finish(rows, task, samples, rows.runner.call(_information, task, counts))


def by_trees(rows: Rows, task: Task, sizing: Sizing) -> Delayed:
    samples = draw_samples(rows, task, sizing, len(TREE_TASKS))
    rows.runner.fetch(_check, task, samples)
    gains = rows.runner.fold_numbers("grow trees", partial(_grow, task), len(TREE_TASKS), samples)
    return _finish(rows, task, samples, rows.runner.call(_importances, gains))


def _finish(rows: Rows, task: Task, samples: Delayed, scores: Delayed) -> Delayed:
    tested = None
    if task.is_cross_validated:
        scoring = partial(_fold_scores, task)
        tested = rows.runner.fold_numbers("cross-validate", scoring, FOLDS, samples, scores)
    return rows.runner.call(_model, task, samples, scores, tested)


def _check(task: Task, samples: Samples) -> None:
    whole_profile(task, [samples.profile])


def _bins(task: Task, samples: Samples) -> Bins:
    from dimred_dask.numerics.selection import information

    assert task.outcome is not None
    count, (sample, codes) = whole_profile(task, [samples.profile]).rows, samples.read(0)
    classes, target_edges = task.outcome.classes, None
    if not classes:
        bins = information.target_bins(count)
        (target_edges,) = information.bin_edges(codes[:, 1:], bins, information.MOST_TARGET_BINS)
        classes = int(np.isfinite(target_edges).sum()) + 1
    edges = information.bin_edges(sample, information.column_bins(count, classes))
    return Bins(edges, target_edges, classes)


def _counts(task: Task, block: Block, codes: Array, bins: Bins) -> Array:
    """(folds, classes, columns, bins)"""
    from dimred_dask.numerics.selection.information import block_counts

    values = codes[:, 1]
    classes = values if bins.target_edges is None else np.searchsorted(bins.target_edges, values)
    groups = task.folds_of(codes) * bins.classes + classes.astype(np.int64)
    counts = block_counts(block, groups, task.folds * bins.classes, bins.edges)
    return counts.reshape(task.folds, bins.classes, *counts.shape[1:])


def _information(task: Task, counts: Array) -> Scores:
    from dimred_dask.numerics.selection.information import mutual_information

    total = counts.sum(axis=0)
    by_fold = [mutual_information(total - fold) for fold in counts] if task.folds > 1 else []
    return Scores(mutual_information(total), by_fold)


def _grow(task: Task, number: int, samples: Samples) -> tuple[Array]:
    from dimred_dask.numerics.selection import trees

    assert task.outcome is not None
    (block, codes), (unseen, judged) = samples.read(number), TREE_TASKS[number]
    folds, block = folds_of(codes[:, 0], FOLDS, task.seed), trees.squashed(block)
    roles = (folds != unseen) & (folds != judged), folds == judged
    count = int(np.clip(TREE_WORK // len(codes), LEAST_TREES, MOST_TREES))
    return (
        trees.held_out_gains(block, codes[:, 1], task.outcome, roles, count, [task.seed, number]),
    )


def _importances(gains: tuple[Array, ...]) -> Scores:
    by_fold = np.reshape(gains, (FOLDS, FOLDS - 1, -1)).mean(axis=1)
    whole, errors = by_fold.mean(axis=0), np.std(gains, axis=0, ddof=1) / len(gains) ** 0.5
    # Further down, the order is chance, and a longer list only stumbles on weak columns.
    return Scores(whole, list(by_fold), max(1, int(np.sum(whole > EVIDENCE * errors))))


def _fold_scores(task: Task, fold: int, samples: Samples, scores: Scores) -> tuple[Array, ...]:
    """At each size the better of least squares and a small forest, on the first sample."""
    from dimred_dask.numerics.selection import trees

    assert task.outcome is not None
    (block, codes), profile = samples.read(0), samples.profile
    is_test = task.folds_of(codes) == fold
    if is_test.all() or not is_test.any():
        return ()
    order = ranked(scores.by_fold[fold], profile.varies)[
        : min(MOST_TRIED, scores.most or MOST_TRIED)
    ]
    rows = dense(block[:, order])
    fitted_moments, tested = (
        block_moments(task.outcome.appended(rows[side], codes[side, 1]), precision=np.float64)
        for side in (~is_test, is_test)
    )
    fitted = Regression.of(fitted_moments, np.ones(len(order), bool))
    held_out = HeldOut.of(tested, fitted, profile.outcome.squares.sum() / profile.rows)
    straight = path_scores(fitted, np.arange(len(order)), held_out)

    # The forest is fitted only at some sizes, and to fewer rows.
    few = chances(codes[:, 0], task.seed + 2) < FOREST_ROWS / len(codes)
    sizes = np.unique(np.r_[1:9, 1.5 ** np.arange(6, 19)].astype(int).clip(max=len(order)))
    rows, values, is_test = trees.squashed(rows[few]), codes[few, 1], is_test[few]
    bent: list[float] = []
    for size in sizes:
        bent.append(trees.forest_score(rows[:, :size], values, task.outcome, is_test, task.seed))
        if len(bent) > 10 and max(bent[-3:]) < max(bent[:-3]) + LEAST_GAIN:
            break
    bent_scores = np.interp(np.arange(1, len(order) + 1), sizes[: len(bent)], bent)
    return (np.maximum(straight, bent_scores),)


def _model(
    task: Task, samples: Samples, scores: Scores, tested: tuple[Array, ...] | None
) -> SelectModel:
    if tested is not None and len(tested) < 2:
        raise TooLittleError("There are too few rows to cross-validate.")
    profile, curve = samples.profile, Curve.of(list(tested)) if tested else None
    order = ranked(scores.whole, profile.varies)
    return chosen_model(task, profile, order, scores.whole.clip(0), curve=curve)
