"""Fits an LDA from the within-class scatter, or for wide data from the rows' Gram matrix."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from dimred_dask.methods.base import Fit, Problem, Route
from dimred_dask.methods.lda.model import LDAModel
from dimred_dask.methods.lda.routes import ROW_GRAM, count_components
from dimred_dask.methods.rows import UNLABELLED, Rows, side_by_side
from dimred_dask.numerics import discriminant
from dimred_dask.numerics.blocks import Array, sample_means
from dimred_dask.numerics.discriminant import Columns, Solution
from dimred_dask.numerics.moments import Moments, block_moments, merge_moments
from dimred_dask.numerics.products import add
from dimred_dask.numerics.row_gram import column_spans
from dimred_dask.numerics.spectrum import signs
from dimred_dask.settings import LDASettings


class Goal(NamedTuple):
    classes: Array
    features: int
    settings: LDASettings

    def width(self, counts: Array) -> int:
        """Checked again, since skipped rows may take whole classes with them."""
        wanted = self.settings.components
        return count_components(len(counts), int(counts.sum()), self.features, wanted)


def fit_model(rows: Rows, problem: Problem, settings: LDASettings, route: Route, seed: int) -> Fit:
    assert problem.classes is not None
    goal = Goal(problem.classes, problem.columns, settings)
    if route.name == ROW_GRAM:
        return _fit_row_gram(rows, goal)
    rows, stage = rows.with_means_filled(), "class scatter"
    for precision in rows.precisions():
        moments = rows.reduce(stage, partial(block_moments, precision=precision), merge_moments)
        solved = rows.runner.call(_solve_scatter, moments, goal, precision, stage="solve")
        del moments
        if precision == np.float64 or not rows.runner.fetch(itemgetter(1), solved):
            break
        stage += " in float64"
    return Fit(rows.runner.call(itemgetter(0), solved))


def _solve_scatter(moments: Moments, goal: Goal, precision: Any) -> tuple[LDAModel, bool]:
    goal.width(moments.counts)
    columns, solution = discriminant.solve_tall(moments, goal.settings.shrinkage)
    model, _ = _model(goal, moments.groups, moments.counts, columns, solution, precision)
    return model, discriminant.needs_float64(solution)


def _model(
    goal: Goal, groups: Array, counts: Array, columns: Columns, solution: Solution, precision: Any
) -> tuple[LDAModel, Array]:
    """The model, and the matrix that turns the solution's coordinates into the embedding."""
    width, found = goal.width(counts), solution.axes.shape[1]
    discriminants = solution.axes.T * columns.weights
    flips = signs(discriminants)
    discriminants = np.ascontiguousarray(discriminants * flips[:, None])
    # Constant columns may leave fewer axes than were asked for; the rest stay 0.
    missing = max(0, width - found)
    model = LDAModel(
        mean=columns.mean,
        fitted_rows=int(counts.sum()),
        precision=np.dtype(precision).name,
        components=np.pad(discriminants[:width], ((0, missing), (0, 0))),
        explained_variance_ratio=np.pad(solution.ratios[:width], (0, missing)),
        classes=goal.classes[groups],
        priors=counts / counts.sum(),
        class_means=columns.class_means,
        discriminants=discriminants,
        centroids=solution.centroids * flips,
        weights=columns.weights,
        within_axes=np.ascontiguousarray(solution.within_axes.T),
        within_variances=solution.within_variances,
        other_variance=solution.other_variance,
        shrinkage=solution.shrinkage,
    )
    return model, np.eye(found, width) * flips[:, None]


# Wide data. Each tile of columns becomes a stack: the labelled rows less their class means,
# then the class means, then the unlabelled rows, the last two less the overall mean.


class Classes(NamedTuple):
    labelled: Array  # a mask over the rows
    groups: Array
    members: Array  # of the labelled rows, as positions in `groups`
    counts: Array

    @classmethod
    def of(cls, roles: Array) -> "Classes":
        codes = roles[roles >= UNLABELLED]
        labelled = codes != UNLABELLED
        return cls(labelled, *np.unique(codes[labelled], return_inverse=True, return_counts=True))

    @property
    def fitted(self) -> int:
        """How many rows of the stack the fit uses."""
        return len(self.members) + len(self.groups)


def _fit_row_gram(rows: Rows, goal: Goal) -> Fit:
    runner, blocks = rows.runner, rows.by_columns()
    gram = blocks.reduce("row products", partial(_stack_gram, goal.settings), _add_each)
    solved = runner.call(_solve_gram, gram, blocks.roles, goal, stage="solve")
    del gram
    solution = runner.call(itemgetter(0), solved)
    axes = blocks.reduce("components", partial(_axes, goal.settings), side_by_side, solution)
    both = runner.call(_wide_model, solved, axes, blocks.roles, goal)
    embedding = blocks.with_skipped_rows(runner.call(itemgetter(1), both))
    return Fit(runner.call(itemgetter(0), both), embedding)


def _stacks(
    settings: LDASettings, block: Array, classes: Classes
) -> Iterator[tuple[Array, Columns]]:
    labelled, groups, members, counts = classes
    for span in column_spans(block):
        values = block[:, span]
        stack = np.empty((len(block) + len(groups), values.shape[1]))
        residuals = stack[: len(members)]
        residuals[:] = values if labelled.all() else values[labelled]
        means = sample_means(residuals, members, len(groups))
        residuals -= means[members]
        within = np.einsum("ij,ij->j", residuals, residuals)
        columns = discriminant.weigh_columns(counts, means, within, settings.shrinkage)
        stack[len(members) : classes.fitted] = means - columns.mean
        stack[classes.fitted :] = values[~labelled] - columns.mean
        stack *= columns.weights
        yield stack, columns


def _stack_gram(settings: LDASettings, block: Array, codes: Array) -> tuple[Array, int]:
    """With the number of columns that vary."""
    classes = Classes.of(codes)
    gram, live = np.zeros((len(block) + len(classes.groups),) * 2), 0
    for stack, columns in _stacks(settings, block, classes):
        gram += stack @ stack.T
        live += int(np.count_nonzero(columns.weights))
    return gram, live


def _add_each(*parts: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(add(*pieces) for pieces in zip(*parts, strict=True))


def _solve_gram(products: tuple[Array, int], roles: Array, goal: Goal) -> tuple[Solution, Array]:
    """With the place of every row of the stack along the discriminants."""
    (gram, live), classes = products, Classes.of(roles)
    goal.width(classes.counts)
    fitted = gram[: classes.fitted, : classes.fitted]
    shrinkage = goal.settings.shrinkage
    solution = discriminant.solve_wide(fitted, classes.counts, shrinkage, live, goal.features)
    return solution, gram[:, : classes.fitted] @ solution.axes


def _axes(
    settings: LDASettings, block: Array, codes: Array, solution: Solution
) -> tuple[Array, ...]:
    classes = Classes.of(codes)
    return side_by_side(
        *(
            (
                solution.axes.T @ stack[: classes.fitted],
                solution.within_axes.T @ stack[: classes.fitted],
                *columns,
            )
            for stack, columns in _stacks(settings, block, classes)
        )
    )


def _wide_model(
    solved: tuple[Solution, Array], axes: tuple[Array, ...], roles: Array, goal: Goal
) -> tuple[LDAModel, Array]:
    (solution, places), classes = solved, Classes.of(roles)
    labelled, groups, members, counts = classes
    solution = solution._replace(axes=axes[0].T, within_axes=axes[1].T)
    model, turn = _model(goal, groups, counts, Columns(*axes[2:]), solution, np.float64)
    embedding = np.empty((len(labelled), places.shape[1]))
    embedding[labelled] = places[: len(members)] + places[len(members) + members]
    embedding[~labelled] = places[classes.fitted :]
    return model, embedding @ turn
