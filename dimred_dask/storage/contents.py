"""What a result has for each row."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dimred_dask.errors import InputError
from dimred_dask.storage import results
from dimred_dask.storage.arrays import Array
from dimred_dask.storage.decoding import as_text
from dimred_dask.storage.inputs import require_store
from dimred_dask.storage.opening import Opener
from dimred_dask.storage.places import Place
from dimred_dask.storage.tables import DenseTable, Table, bytes_a_row

VALUES = ("embedding", "X", "indices", "distances", "probabilities", "score")
DESCRIPTIONS = ("row_ids", "labels", "target")
BLOCK_BYTES = 32_000_000


class Contents(NamedTuple):
    path: Place
    record: dict[str, Any]
    values: dict[str, Table]
    descriptions: dict[str, DenseTable]
    column_names: list[str] | None

    @classmethod
    def of(cls, path: Place) -> "Contents":
        require_store(path)
        if (record := results.read_record(path)) is None:
            raise InputError(f"{path} is not a dimred result.")
        results.require_members(path, record)
        opener, members, rows = (
            Opener(fill_absent=False),
            record["members"],
            record["metrics"]["rows"],
        )
        values = {name: opener.table(path / name) for name in VALUES if name in members}
        if not values:
            raise InputError(f"{path} holds only a model. Run transform with it first.")
        described = {
            name: opener.column(path / name, rows, "") for name in DESCRIPTIONS if name in members
        }
        names, width = None, next(iter(values.values())).shape[1]
        for member in {"feature_names", "classes"} & set(members):
            names = list(
                map(str, as_text(opener.column(path / member, width, "").entries()).tolist())
            )
        return cls(path, record, values, described, names)

    @property
    def rows(self) -> int:
        return int(self.record["metrics"]["rows"])

    @property
    def method(self) -> str:
        """For what a model gave, the model's."""
        return self.record.get("fitted_method", self.record["method"])

    def spans(self, is_dense: bool = True) -> Iterator[slice]:
        """Whole chunks, where they are small enough."""
        table = next(iter(self.values.values()))
        row_bytes = 8 * table.shape[1] if is_dense else bytes_a_row(table)
        step = max(table.grain[0], BLOCK_BYTES // max(64, row_bytes))
        step -= step % table.grain[0]
        return (slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def read(self, name: str, rows: slice) -> Array:
        """Dense, with one axis for columns; a description has none."""
        if name in self.descriptions:
            return as_text(self.descriptions[name].entries(rows))
        table = self.values[name]
        block: Any = table.read(rows, slice(0, table.shape[1]))
        return block.toarray() if table.is_sparse else block
