"""A first step to fewer columns by PCA, kept in the model so that new rows take it too."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import make_blocks
from dimred_dask.methods import pca
from dimred_dask.methods.base import Problem, Route
from dimred_dask.methods.pca.model import PCAModel
from dimred_dask.methods.rows import Rows
from dimred_dask.numerics import missing
from dimred_dask.numerics.blocks import Array, Block, dense, float_type
from dimred_dask.numerics.lengths import squared_lengths, unit_rows
from dimred_dask.numerics.neighbors.space import power_of_two_scale
from dimred_dask.numerics.products import Centred
from dimred_dask.settings import PCASettings

DIMENSIONS = {"mean": ("feature",), "origin": ("feature",), "components": ("reduced", "feature")}
ORIGIN_ROWS, KEPT_BITS = 255, 24


class Reduction(NamedTuple):
    mean: Array
    origin: Array  # an ordinary row. Far outliers would move the mean, and cost the rest its digits
    components: Array
    scale: float  # a power of two that keeps the results inside float32
    is_cosine: bool  # rows are scaled to unit length first
    explained_variance: float


def reduction_routes(problem: Problem, width: int, is_cosine: bool) -> list[Route]:
    """A block of columns does not know the lengths of its rows."""
    routes = pca.offer_routes(problem, PCASettings(components=width))
    return [
        replace(route, advice="use --pca 0")
        for route in routes
        if not (is_cosine and route.by_columns)
    ]


def fit_reduction(
    rows: Rows, problem: Problem, width: int, is_cosine: bool, route: Route, seed: int
) -> Delayed:
    if is_cosine:
        meta = rows.values._meta.astype(float_type(rows.values.dtype))
        rows = replace(rows, values=make_blocks(_unit, rows.values.chunks, meta, rows.values))
    fitted = pca.fit_model(rows, problem, PCASettings(components=width), route, seed)
    first = rows.values.to_delayed(optimize_graph=False)[0, 0]
    return rows.runner.call(_reduction, fitted.model, first, is_cosine)


def reduced(values: da.Array, reduction: Delayed, width: int, rule: str) -> da.Array:
    """Under the rule `skip`, incomplete rows become NaN."""
    chunks, meta = (values.chunks[0], (width,)), np.empty((0, 0), np.float32)
    return make_blocks(partial(_reduce, rule), chunks, meta, values, reduction)


def _unit(block: Block) -> Block:
    return unit_rows(block.astype(float_type(block.dtype), copy=False))[0]


def _reduction(model: PCAModel, block: Block, is_cosine: bool) -> Reduction:
    rows = missing.filled(block[:ORIGIN_ROWS], model.mean).astype(np.float64)
    middle = np.argsort(squared_lengths(rows))[rows.shape[0] // 2]
    origin = dense(rows[[middle]]).ravel()
    variances = model.explained_variance
    scale = power_of_two_scale(float(np.sqrt(np.median(variances[variances > 0]))))
    share = float(model.explained_variance_ratio.sum())
    return Reduction(model.mean, origin, model.components, scale, is_cosine, share)


def _reduce(rule: str, block: Block, reduction: Reduction) -> Array:
    skipped = missing.incomplete_rows(block) if rule == "skip" else None
    block = _unit(block) if reduction.is_cosine else block
    if rule != "error":
        block = missing.filled(block, reduction.mean)
    weights = np.multiply(reduction.components.T, reduction.scale, order="C")
    along = Centred(block, reduction.origin, np.float64).times(weights)
    # BLAS rounds a row by where it stands in the block, but equal rows must stay equal.
    unit = np.ldexp(1.0, np.frexp(np.abs(along).max(axis=1, keepdims=True))[1] - KEPT_BITS)
    along = np.round(along / unit) * unit
    limit = np.finfo(np.float32).max  # the search names a row that lies so far out
    along = np.clip(along, -limit, limit).astype(np.float32)
    if skipped is not None:
        along[skipped] = np.nan
    return along
