"""The input as a fit sees it: blocks of complete values, reduced in a fixed order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import Runner, make_blocks, map_blocks
from dimred_dask.errors import InputError, TooLittleError
from dimred_dask.numerics import missing
from dimred_dask.numerics.blocks import Array, Block, float_type, stacked
from dimred_dask.numerics.columns import column_moments, merge_column_moments
from dimred_dask.storage.labels import UNLABELLED
from dimred_dask.storage.tables import region

# Below this many multiplications float64 costs nothing that a user would notice.
FLOAT32_WORTH = 1e9
SKIPPED = UNLABELLED - 1


@dataclass(frozen=True)
class Rows:
    """`values` is cut along one axis only. `codes` begins with each row's class, or -1 for none."""

    runner: Runner
    values: da.Array
    codes: da.Array | None = None
    missing: str = "error"
    fan_in: int = 4
    fill: Delayed | None = None
    numbers: int | None = None  # how many, where the codes number only some rows, without gaps

    @property
    def count(self) -> int:
        return self.numbers or self.values.shape[0]

    def numbered(self) -> "Rows":
        """With row numbers as codes, unless the rows have codes already."""
        return replace(self, codes=row_numbers(self.values)) if self.codes is None else self

    def precisions(self) -> tuple[Any, ...]:
        """The types in which to take products, the quicker first."""
        rows, columns = self.values.shape
        is_large = rows * columns * min(rows, columns) > FLOAT32_WORTH
        if is_large and float_type(self.values.dtype) == np.float32:
            return np.float32, np.float64
        return (np.float64,)

    def with_means_filled(self) -> "Rows":
        """Under `--missing mean`, one more pass finds the values that later passes fill in."""
        return self.filled_from(self)

    def filled_from(self, fitted: "Rows") -> "Rows":
        if self.missing != "mean":
            return self
        if fitted.fill is not None:
            return replace(self, fill=fitted.fill)
        return replace(self, fill=self.runner.call(attrgetter("means"), fitted.column_moments()))

    def column_moments(self) -> Delayed:
        return self.reduce("column means", _column_moments, merge_column_moments)

    def reduce(
        self,
        stage: str,
        summarise: Callable[..., Any],
        merge: Callable[..., Any],
        *shared: Delayed,
    ) -> Delayed:
        """Merge `summarise(block, codes, *shared)` over the rows that take part in the fit."""
        task = partial(_summarise_rows, summarise, self.missing == "skip")
        parts = map_blocks(task, self.values, self.codes, self.fill, *shared)
        total = self.runner.fold(stage, parts, partial(_merge_present, merge), self.fan_in)
        return self.runner.call(_require_rows, total)

    def by_columns(self) -> "ColumnBlocks":
        """For values that are cut into blocks of columns."""
        skipped = None
        if self.missing == "skip":
            parts = map_blocks(missing.incomplete_rows, self.values)
            skipped = self.runner.fold("find incomplete rows", parts, _any)
        codes = None if self.codes is None else self.codes.to_delayed().item()
        return ColumnBlocks(
            self, self.runner.call(_row_roles, self.values.shape[0], codes, skipped)
        )


@dataclass(frozen=True)
class ColumnBlocks:
    """Blocks that hold all rows and some columns."""

    rows: Rows
    roles: Delayed  # each row's class (0 without labels), UNLABELLED or SKIPPED

    def reduce(
        self,
        stage: str,
        summarise: Callable[..., Any],
        merge: Callable[..., Any],
        *shared: Delayed,
    ) -> Delayed:
        """Merge `summarise(block, codes, *shared)`. Skipped rows are gone; unlabelled ones stay."""
        task = partial(_summarise_columns, summarise, self.rows.missing == "mean")
        parts = map_blocks(task, self.rows.values, self.roles, *shared)
        return self.rows.runner.fold(stage, parts, merge, self.rows.fan_in)

    def with_skipped_rows(self, embedding: Delayed) -> Delayed:
        return self.rows.runner.call(_with_skipped_rows, embedding, self.roles)


def refuse_missing(values: da.Array, source: str, first_row: int = 0) -> da.Array:
    """The same array, whose tasks fail on the first NaN or infinity and name its place."""
    if values.dtype.kind != "f":
        return values
    return map_blocks(partial(_checked, source, first_row), values)


def row_numbers(values: da.Array) -> da.Array:
    """Codes that tell each task which rows it holds."""
    return make_blocks(_row_numbers, (values.chunks[0], (1,)), np.empty((0, 0), np.int64))


def _row_numbers(block_info: dict[Any, Any]) -> Array:
    rows = region(block_info, None)[0]
    return np.arange(rows.start, rows.stop)[:, None]


def stack(*parts: tuple[Block, ...]) -> tuple[Block, ...]:
    """Merges results for blocks of rows."""
    return tuple(stacked(pieces) for pieces in zip(*parts, strict=True))


def side_by_side(*parts: tuple[Array, ...]) -> tuple[Array, ...]:
    """Merges results for blocks of columns, whose last axis runs over those columns."""
    return tuple(np.concatenate(pieces, axis=-1) for pieces in zip(*parts, strict=True))


def _checked(source: str, rows_before: int, block: Block, block_info: dict[Any, Any]) -> Block:
    (first_row, _), (first_column, _) = block_info[0]["array-location"]
    return checked_block(source, block, (rows_before + first_row, first_column))


def checked_block(source: str, block: Block, corner: tuple[int, int]) -> Block:
    if missing.is_complete(block):
        return block
    row, column = missing.first_missing(block)
    raise InputError(
        f"{source} holds {'NaN' if np.isnan(block[row, column]) else 'infinity'} at "
        f"row {corner[0] + row}, column {corner[1] + column} (counted from 0). "
        "Pass --missing mean to fill such values, or --missing skip to leave their rows out."
    )


def _summarise_rows(
    summarise: Callable[..., Any],
    skip: bool,
    block: Block,
    codes: Array | None,
    fill: Array | None,
    *shared: Any,
) -> Any:
    used = np.ones(block.shape[0], bool) if codes is None else codes[:, 0] != UNLABELLED
    if skip:
        used &= ~missing.incomplete_rows(block)
    if not used.any():
        return None
    if not used.all():
        block = block[used]
    if fill is not None:
        block = missing.filled(block, fill)
    if codes is not None:
        codes = codes[used, 0] if codes.shape[1] == 1 else codes[used]
    return summarise(block, codes, *shared)


def _summarise_columns(
    summarise: Callable[..., Any], fill: bool, block: Array, roles: Array, *shared: Any
) -> Any:
    if (roles == SKIPPED).any():
        block, roles = block[roles != SKIPPED], roles[roles != SKIPPED]
    if fill and not missing.is_complete(block):
        block = missing.filled(block, column_moments(block[roles != UNLABELLED]).means)
    return summarise(block, roles, *shared)


def _column_moments(block: Block, _: Array | None) -> Any:
    return column_moments(block)


def _merge_present(merge: Callable[..., Any], *parts: Any) -> Any:
    present = [part for part in parts if part is not None]
    return merge(*present) if len(present) > 1 else next(iter(present), None)


def _require_rows(total: Any) -> Any:
    if total is None:
        raise TooLittleError("No row is left to fit: every one has a missing value or no label.")
    return total


def _any(*masks: Array) -> Array:
    return np.logical_or.reduce(masks)


def _row_roles(rows: int, codes: Array | None, skipped: Array | None) -> Array:
    roles = np.zeros(rows, np.int64) if codes is None else codes[:, 0]
    if skipped is not None:
        roles = np.where(skipped, SKIPPED, roles)
    return _require_rows(roles if (roles >= 0).any() else None)


def _with_skipped_rows(embedding: Array, roles: Array) -> Array:
    full = np.full((len(roles), embedding.shape[1]), np.nan)
    full[roles != SKIPPED] = embedding
    return full
