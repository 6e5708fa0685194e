"""A finished search: the neighbours on scratch, read back by runs of rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dimred_dask.errors import InputError
from dimred_dask.methods.base import Outputs
from dimred_dask.methods.knn.shelves import Shelves
from dimred_dask.numerics.neighbors import keys
from dimred_dask.numerics.neighbors.space import Space


@dataclass(frozen=True)
class Graph:
    shelves: Shelves
    parts: int
    count: int
    index_type: np.dtype[Any]
    space: Space
    metrics: dict[str, Any]

    def unitless(self) -> "Graph":
        """With distances in the search's own units, which always fit float32."""
        return replace(self, space=self.space._replace(scale=1.0))

    def read(self, rows: slice) -> Outputs:
        """Indices and distances of some rows. A skipped row has -1 and NaN."""
        found = keys.empty_keys(np.full(rows.stop - rows.start, np.nan), self.count)
        self.shelves.collect_found(self.parts, rows.start, found)
        squares = keys.key_squares(found)
        with np.errstate(over="ignore"):
            distances = self.space.distances(squares).astype(np.float32, copy=False)
        skipped = np.isnan(squares[:, 0])
        if not np.isfinite(distances[~skipped, -1]).all():
            row = rows.start + int(np.argmax(~skipped & ~np.isfinite(distances[:, -1])))
            raise InputError(f"Row {row} has distances too large for float32. Scale the values.")
        indices = keys.key_rows(found).astype(self.index_type)
        indices[skipped] = -1
        return {"indices": indices, "distances": distances, "skipped": skipped}
