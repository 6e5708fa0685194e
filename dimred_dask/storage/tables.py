"""A stored array or CSR matrix seen as rows and columns, and as a blocked Dask array."""

import math
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from dimred_dask.errors import InputError
from dimred_dask.storage.arrays import Array, StoredArray, item_bytes
from dimred_dask.storage.decoding import Decoder
from dimred_dask.storage.preparation import Preparation

Shape: TypeAlias = tuple[int, int]
SCAN_ROWS = 1 << 20


@dataclass(frozen=True)
class DenseTable:
    """The first axis is rows; the others are flattened into columns."""

    stored: StoredArray
    decoder: Decoder | None = None
    preparation: Preparation | None = None
    has_chunks: bool = True
    first_row: int = field(default=0, kw_only=True)  # earlier rows are left out
    is_sparse = False

    @property
    def name(self) -> str:
        return str(self.stored.path)

    @property
    def shape(self) -> Shape:
        return self.stored.shape[0] - self.first_row, math.prod(self.row_shape)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.stored.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype = (self.decoder or self.stored).dtype
        return self.preparation.dtype(dtype) if self.preparation else dtype

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def grain(self) -> Shape:
        """The smallest block that consists of whole chunks."""
        (rows, *rest), shape = self.stored.chunks, self.stored.shape
        columns = min(rest[0], shape[1]) * math.prod(shape[2:]) if rest else 1
        return min(rows, shape[0]), self.shape[1] if self.preparation else columns

    def from_row(self, row: int) -> "DenseTable":
        return replace(self, first_row=self.first_row + row)

    def block_bytes(self, block: Shape) -> int:
        return math.prod(block) * item_bytes(self.dtype)

    def decoding_bytes(self, block: Shape) -> int:
        """Held beside a block while it is read: chunks, both packed and unpacked."""
        if self.decoder or self.preparation:
            return DenseTable(self.stored).decoding_bytes(block) + 2 * self.block_bytes(block)
        chunk = self.stored.chunk_bytes
        if self.stored.plain and isinstance(self.stored.path, Path):
            is_whole = self.stored.chunks[1:] == self.row_shape and block[1] == self.shape[1]
            is_whole &= not self.first_row
            # Only the last block, a short one, then needs a chunk to decode into.
            return chunk if is_whole and block[0] == self.stored.chunks[0] else 2 * chunk
        touched = math.prod(-(-size // unit) for size, unit in zip(block, self.grain, strict=True))
        return 2 * chunk * min(touched * -(-self.block_bytes(self.grain) // chunk), 10)

    def entries(self, rows: slice | None = None) -> Array:
        """Of a table with one column."""
        return self._decoded(rows or slice(0, self.shape[0])).ravel()

    def stretches(self) -> Iterator[Array]:
        """All entries, a few chunks at a time."""
        rows, grain = self.shape[0], max(1, self.grain[0])
        step = grain * max(1, SCAN_ROWS // grain)
        return (self.entries(slice(at, min(at + step, rows))) for at in range(0, rows, step))

    def read(self, rows: slice, columns: slice) -> Array:
        if self.preparation:
            values = self._decoded(rows).reshape(rows.stop - rows.start, -1)
            return self.preparation.apply(values, self.first_row + rows.start)[:, columns]
        if not self.row_shape:
            return self._decoded(rows)[:, None]
        inner = math.prod(self.row_shape[1:])
        first = columns.start // inner
        values = self._decoded(rows, slice(first, -(-columns.stop // inner)))
        offset = first * inner
        return values.reshape(len(values), -1)[:, columns.start - offset : columns.stop - offset]

    def _decoded(self, rows: slice, *columns: slice) -> Array:
        rows = slice(self.first_row + rows.start, self.first_row + rows.stop)
        values = self.stored.read(rows, *columns)
        return self.decoder(values, rows) if self.decoder else values


@dataclass(frozen=True)
class SparseTable:
    """A CSR matrix stored as `data`, `indices` and `indptr`."""

    data: DenseTable
    indices: DenseTable
    indptr: DenseTable
    shape: Shape
    # Every `step`-th row's offset, from which the fullest block is found. Tasks don't carry it.
    offsets: Array | None = field(default=None, compare=False)
    step: int = 1
    preparation: Preparation | None = None
    first_row: int = field(default=0, kw_only=True)
    first_value: int = field(default=0, kw_only=True)  # about as many lie before that row
    is_sparse = True
    grain = (1, 1)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.preparation.dtype(self.stored_type) if self.preparation else self.stored_type

    @property
    def stored_type(self) -> np.dtype[Any]:
        # SciPy has no sparse float16.
        return np.dtype(np.float32) if self.data.dtype == np.float16 else self.data.dtype

    @property
    def values(self) -> int:
        return self.data.shape[0] - self.first_value

    def from_row(self, row: int) -> "SparseTable":
        assert self.offsets is not None
        offsets = self.offsets[row // self.step :]
        return replace(
            self,
            indptr=self.indptr.from_row(row),
            shape=(self.shape[0] - row, self.shape[1]),
            offsets=offsets,
            first_row=self.first_row + row,
            first_value=int(offsets[0]),
        )

    def most_values(self, rows: int) -> int:
        """An upper bound on the stored values in any `rows` consecutive rows."""
        assert self.offsets is not None
        reach = min(len(self.offsets) - 1, -(-rows // self.step) + (self.step > 1))
        return int((self.offsets[reach:] - self.offsets[:-reach]).max())

    def block_bytes(self, block: Shape) -> int:
        entry = self.dtype.itemsize + self.indices.dtype.itemsize
        return self.most_values(block[0]) * entry + 8 * block[0]

    def decoding_bytes(self, block: Shape) -> int:
        entries = (max(1, self.most_values(block[0])), 1)
        decoding = max(part.decoding_bytes(entries) for part in (self.data, self.indices))
        return decoding + 4 * self.block_bytes(block) * bool(self.preparation)

    def read(self, rows: slice, columns: slice) -> Any:
        block = self.stored_rows(rows)
        block.sum_duplicates()
        if self.preparation:
            block = self.preparation.apply(block, self.first_row + rows.start)
        return block if columns == slice(0, self.shape[1]) else block[:, columns]

    def stored_rows(self, rows: slice) -> Any:
        offsets = self.indptr.entries(slice(rows.start, rows.stop + 1)).astype(np.int64)
        entries = slice(int(offsets[0]), int(offsets[-1]))
        indices = self.indices.entries(entries)
        if len(indices) and not 0 <= indices.min() <= indices.max() < self.shape[1]:
            raise InputError(
                f"{self.indices.stored.path} is damaged: rows {rows.start} to {rows.stop - 1} name "
                f"a column outside 0 to {self.shape[1] - 1}."
            )
        return sparse.csr_array(
            (
                self.data.entries(entries).astype(self.stored_type, copy=False),
                indices.astype(np.int32, copy=False),
                (offsets - offsets[0]).astype(np.int32),
            ),
            (rows.stop - rows.start, self.shape[1]),
        )


Table: TypeAlias = DenseTable | SparseTable


def unique_name(prefix: str) -> str:
    """Task names are never reused, so a long-lived cluster cannot serve stale blocks."""
    return f"{prefix}-{uuid.uuid4().hex}"


def region(block_info: dict[Any, Any], which: int | None) -> tuple[slice, ...]:
    """Where a block lies, from the `block_info` of Dask's `map_blocks`."""
    return tuple(
        slice(int(start), int(stop)) for start, stop in block_info[which]["array-location"]
    )


def blocked(table: Table, block: Shape) -> da.Array:
    """The table as a Dask array. Each task reads its own block from the store."""
    meta: Any = np.empty((0, 0), table.dtype)
    if isinstance(table, SparseTable):
        table, meta = replace(table, offsets=None), sparse.csr_array(meta)
    chunks = da.core.normalize_chunks(block, table.shape)
    return da.map_blocks(partial(_read, table), chunks=chunks, meta=meta, name=unique_name("read"))


def gathered(row_blocks: Delayed, table: Table, block: Shape) -> da.Array:
    """The table in dense blocks of columns, cut from a tuple of its row blocks."""
    chunks, meta = da.core.normalize_chunks(block, table.shape), np.empty((0, 0), table.dtype)
    return da.map_blocks(_gather, row_blocks, chunks=chunks, meta=meta, name=unique_name("gather"))


def _gather(row_blocks: tuple[Any, ...], block_info: dict[Any, Any]) -> Array:
    pieces = [block[:, region(block_info, None)[1]] for block in row_blocks]
    return np.concatenate([p.toarray() if sparse.issparse(p) else p for p in pieces])


def _read(table: Table, block_info: dict[Any, Any]) -> Any:
    return table.read(*region(block_info, None))


def table_bytes(table: Table) -> int:
    """Of all its rows, decoded."""
    return table.block_bytes(table.shape)


def bytes_a_row(table: Table) -> int:
    return max(1, table_bytes(table) // table.shape[0])
