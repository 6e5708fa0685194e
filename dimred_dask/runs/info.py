"""What a path holds: one of our results, or an input for a job."""

from typing import Any

from dimred_dask.settings import InputSettings
from dimred_dask.storage import results
from dimred_dask.storage.inputs import open_input, require_store
from dimred_dask.storage.places import Place, locate
from dimred_dask.storage.tables import SparseTable, table_bytes

COMPLETE, INPUT = "complete", "input"


def describe(location: str | Place, array: str | None = None) -> dict[str, Any]:
    path = locate(location)
    require_store(path)
    if array is None and (record := results.read_record(path)) is not None:
        results.check_whole(path, record)
        return {"status": COMPLETE, "output": str(path), **record}
    # Absent chunks are counted here, not refused.
    source = open_input(path, InputSettings(array=array, absent_chunks="fill"))
    table = source.table
    stored = (table.data if isinstance(table, SparseTable) else table).stored
    details = {
        "stored_values": table.values,
        "bytes": table_bytes(table),
        "chunks": list(stored.chunks),
        "shards": list(stored.files) if stored.files != stored.chunks else None,
        "row_ids": source.row_ids is not None,
        "feature_names": source.feature_names is not None,
    }
    return {"status": INPUT, "input": source.describe() | details}
