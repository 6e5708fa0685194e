"""Fits a PCA by each of its routes.

All start in float32 where the input allows it. They repeat a pass in float64, and then along the
axes already found, only when a wanted variance turns out too small for the precision used.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import deferred
from dimred_dask.errors import InputError, TooLittleError
from dimred_dask.methods.base import Fit, Problem, Route
from dimred_dask.methods.pca.iteration import Iteration, Operator
from dimred_dask.methods.pca.model import PCAModel
from dimred_dask.methods.pca.routes import COVARIANCE, KRYLOV, ROW_GRAM, most_components
from dimred_dask.methods.rows import ColumnBlocks, Rows, side_by_side
from dimred_dask.numerics import krylov, spectrum
from dimred_dask.numerics.blocks import Array, Block, row_tiles
from dimred_dask.numerics.columns import ColumnMoments
from dimred_dask.numerics.moments import Moments, block_moments, merge_moments
from dimred_dask.numerics.products import Centred, add
from dimred_dask.numerics.row_gram import centre, shifted_tiles
from dimred_dask.numerics.spectrum import Spectrum, Wanted
from dimred_dask.settings import PCASettings

KRYLOV_FLOAT32_RANGE = 1e-3
FIRST_SHARE_COMPONENTS = 26


class Found(NamedTuple):
    spectrum: Spectrum
    columns: ColumnMoments | None  # the row gram route learns them later


class Goal(NamedTuple):
    wanted: Wanted
    standardize: bool
    whiten: bool


def fit_model(rows: Rows, problem: Problem, settings: PCASettings, route: Route, seed: int) -> Fit:
    wanted = Wanted(settings.components, settings.variance, most_components(problem))
    goal = Goal(wanted, settings.standardize, settings.whiten)
    if route.name == ROW_GRAM:
        return _fit_row_gram(rows, goal, seed)
    rows = rows.with_means_filled()
    solvers: dict[str, Callable[[], tuple[Delayed, Any]]] = {
        COVARIANCE: partial(_solve_covariance, rows, goal),
        KRYLOV: partial(_solve_krylov, rows, goal, route, seed),
    }
    found, precision = solvers[route.name]()
    if rows.runner.fetch(attrgetter("spectrum.needs_rotation"), found):
        columns = rows.runner.call(attrgetter("columns"), found)
        found = _deflate(
            rows, partial(_scatter_operator, rows, columns, goal, np.float64), found, seed
        )
        rotated = rows.reduce("refine", partial(_rotated_scatter, goal), add, found)
        found, precision = rows.runner.call(_refine, found, rotated), np.float64
    return Fit(rows.runner.call(_model, found, goal, precision))


def _is_final(rows: Rows, found: Delayed, precision: Any) -> bool:
    is_coarse = precision == np.float32
    return not (is_coarse and rows.runner.fetch(attrgetter("spectrum.needs_float64"), found))


def _stage(name: str, rows: Rows, precision: Any) -> str:
    return name if precision == rows.precisions()[0] else f"{name} in float64"


def _within(wanted: Wanted, fitted: int) -> Wanted:
    """Skipped rows lower the number of components that exist."""
    if fitted < (needed := max(2, wanted.number or 0)):
        raise TooLittleError(
            f"Only {fitted} of the rows are complete, and this fit needs {needed}."
        )
    return wanted._replace(most=min(wanted.most, fitted))


def _deflate(rows: Rows, operator: Operator, found: Delayed, seed: int) -> Delayed:
    """`refine` turns the vectors within their span, so a partial span must first be made right."""
    runner = rows.runner
    if not runner.fetch(attrgetter("spectrum.is_partial"), found):
        return found
    deflated = Iteration(runner, seed).deflate(operator, runner.call(attrgetter("spectrum"), found))
    return runner.call(Found, deflated, deferred(attrgetter("columns"), found))


def _refine(found: Found, rotated: Array) -> Found:
    return found._replace(spectrum=spectrum.refine(found.spectrum, rotated))


def _rotated_scatter(goal: Goal, block: Block, _: None, found: Found) -> Array:
    assert found.columns is not None
    weights = found.spectrum.vectors / found.columns.scale(goal.standardize)[:, None]
    scatter = np.zeros((weights.shape[1],) * 2)
    for rows in row_tiles(block.shape[0], min(weights.shape[1], 1024)):
        along = Centred(block[rows], found.columns.means, np.float64).times(weights)
        scatter += along.T @ along
    return scatter


def _model(found: Found, goal: Goal, precision: Any) -> PCAModel:
    columns, (squares, vectors, total, *_) = found.columns, found.spectrum
    assert columns is not None
    fitted = int(columns.counts[0])
    count = min(_within(goal.wanted, fitted).among(squares, total), len(squares))
    squares, components = squares[:count], np.array(vectors[:, :count].T, order="C")
    components[np.ix_(squares > 0, columns.squares <= 0)] = 0
    components *= spectrum.signs(components)[:, None]
    return PCAModel(
        mean=columns.means,
        fitted_rows=fitted,
        precision=np.dtype(precision if spectrum.fits_float32(columns) else np.float64).name,
        scale=columns.scale(goal.standardize),
        components=components,
        explained_variance=squares / (fitted - 1),
        explained_variance_ratio=squares / total,
        whiten=goal.whiten,
    )


# Tall data: the columns' scatter matrix, in one pass.


def _solve_covariance(rows: Rows, goal: Goal) -> tuple[Delayed, Any]:
    for precision in rows.precisions():
        summarise = partial(block_moments, precision=precision)
        moments = rows.reduce(_stage("covariance", rows, precision), summarise, merge_moments)
        found = rows.runner.call(_decompose_scatter, moments, goal, stage="solve")
        if _is_final(rows, found, precision):
            break
    return found, precision


def _decompose_scatter(moments: Moments, goal: Goal) -> Found:
    fitted, scatter = int(moments.counts[0]), moments.scatter
    squares = np.maximum(scatter.diagonal(), 0)
    columns = ColumnMoments(np.full(len(scatter), fitted), moments.means[0], squares)
    if goal.standardize:
        spectrum.check_total(float(squares.sum()))
        scale = columns.scale(True)
        scatter = scatter / scale
        scatter /= scale[:, None]
    return Found(spectrum.decompose(scatter, _within(goal.wanted, fitted), fitted - 1), columns)


# Large both ways: block Lanczos, one pass for each product.


def _solve_krylov(rows: Rows, goal: Goal, route: Route, seed: int) -> tuple[Delayed, Any]:
    runner, columns = rows.runner, rows.column_moments()
    total, fitted, fits_float32 = runner.fetch(_totals, columns, goal)
    wanted = _within(goal.wanted, fitted)
    precision = rows.precisions()[0] if fits_float32 else np.float64
    count = wanted.number or min(FIRST_SHARE_COMPONENTS, route.width)
    found, solver = None, Iteration(runner, seed, route.basis)
    while True:
        state = runner.call(_start, rows.values.shape[1], count, seed, found)
        state = solver.converge(
            partial(_scatter_operator, rows, columns, goal, precision), state, count
        )
        found = runner.call(_ritz_pairs, state, columns, wanted, count, total)
        del state
        squares = runner.fetch(attrgetter("spectrum.squares"), found)
        if not _is_final(rows, found, precision):
            precision = np.float64
        elif wanted.share is None or squares.sum() >= (wanted.share - 1e-12) * total:
            return found, precision
        else:
            # No later component explains more than the last one found.
            least = count + (wanted.share * total - squares.sum()) / max(squares[-1], 1e-300)
            if least > route.width:
                raise InputError(
                    f"--variance {wanted.share:g} needs more than the {route.width} components "
                    f"that memory allows here; the first {count} explain "
                    f"{squares.sum() / total:.1%}. Ask for less, give -k, or allow more memory."
                )
            count = min(route.width, max(2 * count, int(1.5 * least)))


def _totals(columns: ColumnMoments, goal: Goal) -> tuple[float, int, bool]:
    fitted = int(columns.counts[0])
    _within(goal.wanted, fitted)
    total = float((columns.squares / columns.scale(goal.standardize) ** 2).sum())
    return spectrum.check_total(total), fitted, spectrum.fits_float32(columns)


def _start(size: int, count: int, seed: int, found: Found | None) -> krylov.Lanczos:
    guess = None if found is None else found.spectrum.vectors
    return krylov.start(size, krylov.block_width(count), seed, guess)


def _scatter_operator(
    rows: Rows, columns: Delayed, goal: Goal, precision: Any, stage: str, vectors: Delayed
) -> Delayed:
    operands = rows.runner.call(_operands, vectors, columns, goal, precision)
    product = rows.reduce(stage, _scatter_times, add, operands)
    return deferred(_unscaled, product, columns, goal)


def _unscaled(vectors: Array, columns: ColumnMoments, goal: Goal) -> Array:
    return vectors / columns.scale(True)[:, None] if goal.standardize else vectors


def _operands(
    vectors: Array, columns: ColumnMoments, goal: Goal, precision: Any
) -> tuple[Array, Array, bool]:
    is_near = bool((np.abs(columns.means) <= 2 * np.sqrt(columns.squares / columns.counts)).all())
    return columns.means, _unscaled(vectors, columns, goal).astype(precision), is_near


def _scatter_times(block: Block, _: None, operands: tuple[Array, Array, bool]) -> Array:
    means, weights, is_near = operands
    centred = Centred(block, means, weights.dtype, is_near)
    return centred.transposed_times(centred.times(weights))


def _ritz_pairs(
    state: krylov.Lanczos, columns: ColumnMoments, wanted: Wanted, count: int, total: float
) -> Found:
    squares = np.maximum(state.values[:count], 0)
    squares = squares[: wanted.among(squares, total)]
    least = squares[-1] / squares[0]
    needs = least < KRYLOV_FLOAT32_RANGE, least < spectrum.FLOAT64_RANGE
    return Found(Spectrum(squares, state.vectors(len(squares)), total, *needs, True), columns)


# Wide data: the rows' Gram matrix, summed over blocks of columns.


def _fit_row_gram(rows: Rows, goal: Goal, seed: int) -> Fit:
    runner, blocks = rows.runner, rows.by_columns()
    for precision in rows.precisions():
        summarise = partial(_row_gram, goal, precision)
        gram = blocks.reduce(_stage("row products", rows, precision), summarise, add)
        found = runner.call(_decompose_gram, gram, goal, stage="solve")
        del gram
        if _is_final(rows, found, precision):
            break
    if runner.fetch(attrgetter("spectrum.needs_rotation"), found):
        precision = np.float64
        found = _deflate(rows, partial(_gram_operator, blocks, goal), found, seed)
        rotated = blocks.reduce("refine", partial(_row_gram, goal, precision), add, found)
        found = runner.call(_refine, found, rotated)
    loadings = blocks.reduce("components", partial(_loadings, goal, precision), side_by_side, found)
    both = runner.call(_wide_model, found, loadings, goal, precision)
    embedding = blocks.with_skipped_rows(runner.call(itemgetter(1), both))
    return Fit(runner.call(itemgetter(0), both), embedding)


def _row_gram(
    goal: Goal, precision: Any, block: Array, _: Array, found: Found | None = None
) -> Array:
    """With `found`, the Gram matrix along its vectors."""
    gram = np.zeros((len(block) if found is None else found.spectrum.vectors.shape[1],) * 2)
    for tile, _moments in shifted_tiles(block, goal.standardize, precision):
        along = tile if found is None else centre(found.spectrum.vectors).T @ tile
        gram += along @ along.T
    return gram


def _gram_operator(blocks: ColumnBlocks, goal: Goal, stage: str, vectors: Delayed) -> Delayed:
    return blocks.reduce(stage, partial(_gram_times, goal), add, vectors)


def _gram_times(goal: Goal, block: Array, _: Array, vectors: Array) -> Array:
    tiles = shifted_tiles(block, goal.standardize, np.float64)
    return centre(add(*(tile @ (tile.T @ centre(vectors)) for tile, _moments in tiles)))


def _decompose_gram(gram: Array, goal: Goal) -> Found:
    wanted, gram = _within(goal.wanted, len(gram)), centre(centre(gram).T)
    return Found(spectrum.decompose(gram, wanted, len(gram) - 1), None)


def _loadings(
    goal: Goal, precision: Any, block: Array, _: Array, found: Found
) -> tuple[Array, ...]:
    squares, vectors, total, *_rest = found.spectrum
    count = _within(goal.wanted, len(block)).among(squares, total)
    weights = centre(vectors[:, :count]).T
    parts = [
        (weights.astype(tile.dtype) @ tile, *moments)
        for tile, moments in shifted_tiles(block, goal.standardize, precision)
    ]
    return side_by_side(*parts)


def _wide_model(
    found: Found, loadings: tuple[Array, ...], goal: Goal, precision: Any
) -> tuple[PCAModel, Array]:
    axes, columns = loadings[0].astype(np.float64), ColumnMoments(*loadings[1:])
    squares = found.spectrum.squares[: len(axes)]
    spectrum.orthonormalise(axes, squares)
    model = _model(Found(found.spectrum._replace(vectors=axes.T), columns), goal, precision)
    signs = np.sign(np.einsum("ij,ij->i", model.components, axes))
    lengths = np.sqrt(squares) * signs * model.gains
    return model, found.spectrum.vectors[:, : len(axes)] * lengths
