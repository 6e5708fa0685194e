"""Picks the route and the blocks that fit the workers' memory, before any row is read.

The first choice follows from the data alone. The cluster matters only when that does not fit.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dimred_dask.cluster.resources import Capacity
from dimred_dask.errors import InputError, count_text, size_text
from dimred_dask.methods.base import Route
from dimred_dask.numerics.blocks import TILE_BYTES
from dimred_dask.storage.restage import copy_bytes
from dimred_dask.storage.tables import DenseTable, Shape, Table, bytes_a_row, table_bytes
from dimred_dask.storage.transposing import ENTRY_BYTES, ColumnTable

# Small blocks share out a small input; large ones spread the scheduler's cost for each task.
SMALL_BLOCK_BYTES, LARGE_BLOCK_BYTES = 32_000_000, 64_000_000
LARGE_INPUT_BYTES = 750_000_000
# Past this size, the number of tasks and files matters more than keeping each of them small.
HUGE_INPUT_BYTES = 100_000_000_000
MOST_BLOCK_BYTES = 256_000_000
LEAST_BLOCK_BYTES = 1_000_000
MANY_BLOCKS = 8192  # a few for each thread of a large cluster; more only wait for the scheduler
NOTE_COPIES = 4  # in pieces, merged, stored and summed
ROW_BYTES = 64  # codes, masks and sort orders that a task makes for each row
IDLE_BYTES = 150_000_000  # a worker with its libraries loaded
NUMBA_BYTES = 110_000_000
WORKER_BYTES = IDLE_BYTES + NUMBA_BYTES
USABLE_SHARE = 0.85  # Dask's nanny ends a worker at 0.95 of its limit
KEPT_SHARE = 0.5  # Dask starts to spill at 0.6, and blocks do not spread evenly


@dataclass(frozen=True)
class Layout:
    table: Table
    block: Shape
    by_columns: bool = False  # such blocks are dense, even from a sparse table

    @property
    def count(self) -> int:
        return math.prod(
            -(-n // size) for n, size in zip(self.table.shape, self.block, strict=True)
        )

    @property
    def block_bytes(self) -> int:
        if self.by_columns:
            return math.prod(self.block) * self.table.dtype.itemsize
        return self.table.block_bytes(self.block)

    @property
    def copy_bytes(self) -> int:
        return copy_bytes(self.table, self.block, self.by_columns)

    def peak(self, threads: int, working: int) -> int:
        """Of all running tasks, when each needs `working` bytes beside its block."""
        size = self.block_bytes
        decoding = size if self.copy_bytes else self.table.decoding_bytes(self.block)
        task = size + max(decoding, working + ROW_BYTES * self.block[0])
        copies = min(threads, -(-table_bytes(self.table) // (self.copy_bytes or 1)))
        return max(min(threads, self.count) * task, copies * self.copy_bytes)


@dataclass(frozen=True)
class Plan:
    capacity: Capacity
    route: Route | None
    fit: Layout | None
    write: Layout | None  # None where the fit yields the embedding itself
    keep: bool  # hold the decoded blocks between passes
    memory: int  # projected for each worker
    large_memory: int = 0  # projected for the large worker, if it has a task

    def describe(self) -> dict[str, Any]:
        layout = self.fit or self.write
        assert layout is not None
        kept = self.keep and self.route is not None
        large = {"large_memory": self.capacity.large, "projected_large_memory": self.large_memory}
        return {
            "route": self.route.name if self.route else "blockwise",
            "passes": self.route.passes if self.route else "1",
            "block_shape": list(layout.block),
            "blocks": layout.count,
            "blocks_kept_in_memory": kept,
            "scratch_copy": bool(layout.copy_bytes) and not kept,
            "basis_columns": self.route.basis if self.route else 0,
            "workers": self.capacity.workers,
            "threads": self.capacity.threads,
            "memory_limit": self.capacity.memory,
            "projected_memory": self.memory,
            **(large if self.large_memory else {}),
        }


@dataclass(frozen=True)
class Needs:
    """What a job needs whatever its route."""

    table: Table
    companions: Sequence[DenseTable]  # copied into the result
    copies_blocks: bool  # tasks copy their block, to fill or drop rows
    uses_numba: bool

    def plan_fit(self, routes: Iterable[Route], capacity: Capacity) -> Plan:
        return _first_that_fits(
            (plan for route in routes for plan in self._fit_plans(route, capacity)), capacity
        )

    def plan_mapping(self, row_bytes: int, model_bytes: int, capacity: Capacity) -> Plan:
        """For a stored model that gives `row_bytes` of output for each row."""
        plans = (
            Plan(capacity, None, None, layout, False, self._base(capacity, peak))
            for layout in layouts(self.table, output_bytes=row_bytes)
            for peak in [self._write_peak(layout, row_bytes, model_bytes, capacity)]
        )
        return _first_that_fits(plans, capacity)

    def _base(self, capacity: Capacity, peak: int) -> int:
        copying = (row_layout(table).peak(capacity.threads, 0) for table in self.companions)
        if isinstance(self.table, ColumnTable):
            stretch = min(self.table.stretch, self.table.values)
            peak = max(peak, capacity.threads * ENTRY_BYTES * stretch)
        return IDLE_BYTES + NUMBA_BYTES * self.uses_numba + max([peak, *copying])

    def _write_peak(self, layout: Layout, row_bytes: int, model: int, capacity: Capacity) -> int:
        working = layout.block_bytes * self.copies_blocks + 2 * TILE_BYTES + model
        return 2 * model + layout.peak(capacity.threads, working + 3 * row_bytes * layout.block[0])

    def _fit_plans(self, route: Route, capacity: Capacity) -> Iterator[Plan]:
        table, threads = self.table, capacity.threads
        row_bytes = embedding_bytes(table, route.width)
        is_apart = bool(capacity.large and route.alone_bytes)
        single = max(route.solve_bytes, 0 if is_apart else route.alone_bytes)
        large_memory = WORKER_BYTES + route.alone_bytes if is_apart else 0
        # Where one of these workers solves, the room for that covers what they keep meanwhile.
        later = threads * route.later_task_bytes + route.resident_bytes * is_apart
        for fit in layouts(table, route.by_columns, route.good_length):
            working = route.task_bytes(fit.block[route.by_columns]) + route.part_bytes
            working += fit.block_bytes * self.copies_blocks
            levels = int(math.log(fit.count, route.fan_in))
            waiting = min(fit.count, (route.fan_in - 1) * levels + threads) * (fit.count > 1)
            peak = fit.peak(threads, working) + waiting * route.part_bytes + route.resident_bytes
            peak, write = max(peak, single, later), None
            if not route.by_columns:
                write, write_peak = self._write_layout(fit, row_bytes, route.model_bytes, capacity)
                peak = max(peak, write_peak)
            if is_huge(table):
                notes = fit.count * route.note_bytes
                peak = max(peak + notes, NOTE_COPIES * notes)
            memory = self._base(capacity, peak)
            kept = table_bytes(table)
            keep = kept + capacity.workers * memory < KEPT_SHARE * capacity.spare
            if fit.copy_bytes:
                # One worker can cut columns from rows that it holds. The system caches the rest.
                keep &= route.by_columns and capacity.workers == 1
            memory += keep * min(kept, -(-fit.count // capacity.workers) * fit.block_bytes)
            yield Plan(capacity, route, fit, write, keep, memory, large_memory)

    def _write_layout(
        self, fit: Layout, row_bytes: int, model_bytes: int, capacity: Capacity
    ) -> tuple[Layout, int]:
        """The fit's blocks, unless the embedding of one would be much larger than it."""
        if row_bytes * fit.block[0] <= max(4 * fit.block_bytes, LEAST_BLOCK_BYTES):
            return fit, self._write_peak(fit, row_bytes, model_bytes, capacity)
        for layout in layouts(self.table, output_bytes=row_bytes):
            peak = self._write_peak(layout, row_bytes, model_bytes, capacity)
            if _fits(self._base(capacity, peak), capacity):
                break
        return layout, peak


def plan_drawing(
    rows: int, block: Shape, row_bytes: int, model_bytes: int, capacity: Capacity
) -> dict[str, Any]:
    """For a model that makes rows from no input."""
    task = 3 * block[0] * row_bytes + 2 * TILE_BYTES + model_bytes
    memory = IDLE_BYTES + 2 * model_bytes + capacity.threads * task
    _first_that_fits(iter([Plan(capacity, None, None, None, False, memory)]), capacity)
    return plain_plan("blockwise", rows, block, capacity, memory)


def plain_plan(
    route: str, rows: int, block: Shape, capacity: Capacity, memory: int
) -> dict[str, Any]:
    """The description of one pass that reads no Zarr table."""
    return {
        "route": route,
        "passes": "1",
        "block_shape": list(block),
        "blocks": -(-rows // block[0]),
        "workers": capacity.workers,
        "threads": capacity.threads,
        "memory_limit": capacity.memory,
        "projected_memory": memory,
    }


def layouts(
    table: Table, by_columns: bool = False, good_length: int = 1, output_bytes: int = 0
) -> Iterator[Layout]:
    """From the best block to ever smaller ones, cut along the chunks where they allow it."""
    axis = int(by_columns)
    length, grain = table.shape[axis], table.grain[axis]
    if table.is_sparse and not by_columns:
        each = bytes_a_row(table)
    else:
        each = table.shape[1 - axis] * max(4, table.dtype.itemsize)
    each = max(each, output_bytes, 2 * ROW_BYTES)
    target = LARGE_BLOCK_BYTES if each * length > LARGE_INPUT_BYTES else SMALL_BLOCK_BYTES
    if is_huge(table):
        target = min(max(target, each * length // MANY_BLOCKS), MOST_BLOCK_BYTES)
    size = max(1, target // each, min(good_length, MOST_BLOCK_BYTES // each))
    if size < grain <= 4 * size and grain * each <= MOST_BLOCK_BYTES:
        size = grain
    size = min(size, length)
    while True:
        if size < length:
            size = size // grain * grain if size >= grain else -(-grain // -(-grain // size))
        block = (table.shape[0], size) if by_columns else (size, table.shape[1])
        yield Layout(table, block, by_columns)
        if size == 1 or size * each <= LEAST_BLOCK_BYTES:
            return
        size = -(-size // 2)


def is_huge(table: Table) -> bool:
    return table_bytes(table) > HUGE_INPUT_BYTES


def embedding_bytes(table: Table, width: int) -> int:
    """Of one row."""
    return width * (4 if table.dtype.itemsize <= 4 else 8)


def row_layout(table: Table) -> Layout:
    return next(layouts(table))


def room_to_solve(capacity: Capacity) -> int:
    """What one large task may take, on a worker that has run kernels and holds no blocks."""
    return int(USABLE_SHARE * capacity.memory) - WORKER_BYTES


def large_worker(capacity: Capacity) -> Capacity:
    """With the memory of the worker that takes a layout or a factorisation."""
    return capacity._replace(memory=capacity.large or capacity.memory)


def _fits(memory: int, capacity: Capacity) -> bool:
    return memory <= USABLE_SHARE * capacity.memory


def _first_that_fits(plans: Iterator[Plan], capacity: Capacity) -> Plan:
    tried = []
    for plan in plans:
        if _fits(plan.memory, capacity) and _fits(plan.large_memory, large_worker(capacity)):
            return plan
        tried.append(plan)
    if solves := [plan.large_memory for plan in tried if _fits(plan.memory, capacity)]:
        raise InputError(
            f"Too little memory: the large worker needs about {_limit_text(min(solves))} for this "
            f"job, and has {size_text(capacity.large)}. Raise --large-memory."
        )
    least = min(tried, key=lambda plan: plan.memory)
    advice = "Raise --memory-limit" + (" or lower --threads" if capacity.threads > 1 else "")
    layout = least.fit or least.write
    if layout is not None and layout.copy_bytes > least.memory / 2 / capacity.threads:
        advice += ", or store the input in smaller chunks"
    elif least.route is not None and least.route.advice:
        advice += f", or {least.route.advice}"
    raise InputError(
        f"Too little memory: a worker with {count_text(capacity.threads, 'thread')} needs about "
        f"{_limit_text(least.memory)} for this job, and has {size_text(capacity.memory)}. {advice}."
    )


def _limit_text(memory: int) -> str:
    return size_text(1.01 * memory / USABLE_SHARE)
