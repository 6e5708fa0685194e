"""The tasks and traffic of the passes that a plan makes over its table."""

import math
from dataclasses import asdict
from typing import Any

from dimred_dask.methods.work import WIDE_FAN_IN, Work, stage
from dimred_dask.runs.feed import Feed
from dimred_dask.runs.plan import Layout, Plan, embedding_bytes, row_layout
from dimred_dask.storage.tables import DenseTable, table_bytes
from dimred_dask.storage.transposing import ColumnTable


def described(work: Work) -> dict[str, Any]:
    """The entries for a plan."""
    estimate = asdict(work)
    return {"estimate": estimate, "assumed": list(dict.fromkeys(estimate.pop("assumed")))}


def passes(layout: Layout, fan_ins: list[int], keep: bool = False) -> Work:
    """One pass for each of `fan_ins`."""
    table, work = layout.table, sum((stage(layout.count, each) for each in fan_ins), Work())
    if keep:
        return work + Work(layout.count, table_bytes(table))
    if not (layout.copy_bytes or isinstance(table, ColumnTable)):
        return work + Work(read_bytes=len(fan_ins) * table_bytes(table))
    copied = (
        math.prod(table.shape) * table.dtype.itemsize if layout.by_columns else table_bytes(table)
    )
    return work + stage(layout.count) + Work(read_bytes=table_bytes(table), scratch_bytes=copied)


def fit_passes(feed: Feed, plan: Plan, merged: int, wide: int = 0) -> Work:
    """`merged` passes merge as the route says. Filling in the means takes one more."""
    assert plan.fit is not None and plan.route is not None
    merged += feed.missing == "mean" and not plan.fit.by_columns
    return passes(plan.fit, [plan.route.fan_in] * merged + [WIDE_FAN_IN] * wide, plan.keep)


def fitting(feed: Feed, plan: Plan, row_bytes: int | None = None) -> Work:
    """The route's passes, and one that writes `row_bytes` for each row."""
    assert plan.route is not None
    row_bytes = row_bytes or embedding_bytes(feed.table, plan.route.width)
    work = fit_passes(feed, plan, plan.route.reads, wide=plan.write == plan.fit)
    if plan.write not in (None, plan.fit):
        work += passes(plan.write, [WIDE_FAN_IN])
    return work + Work(written_bytes=row_bytes * feed.table.shape[0], assumed=plan.route.assumed)


def mapping(plan: Plan, row_bytes: int) -> Work:
    assert plan.write is not None
    written = Work(written_bytes=row_bytes * plan.write.table.shape[0])
    return passes(plan.write, [WIDE_FAN_IN]) + written


def outcomes(column: DenseTable, plan: Plan) -> Work:
    """The driver goes through them once, and each pass of the fit again."""
    assert plan.route is not None
    return Work(read_bytes=(1 + plan.route.reads) * table_bytes(column))


def companions(feed: Feed) -> Work:
    return sum(
        (
            passes(row_layout(table), [WIDE_FAN_IN]) + Work(written_bytes=table_bytes(table))
            for table in feed.companions
        ),
        Work(),
    )
