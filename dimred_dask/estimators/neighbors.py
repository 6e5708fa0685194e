"""Estimators whose model holds the fitted rows. It stays a result, in a private folder."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from dimred_dask.errors import InputError
from dimred_dask.estimators.base import SETTING_NAMES, Estimator, estimator
from dimred_dask.estimators.inputs import caller_for, is_in_memory
from dimred_dask.numerics.blocks import Array
from dimred_dask.runs.calling import PrivateFolder, run_for
from dimred_dask.runs.catalogue import searching_job
from dimred_dask.runs.saving import copy_members
from dimred_dask.settings import InputSettings, KNNSettings, LLESettings, TSNESettings
from dimred_dask.storage import results
from dimred_dask.storage.arrays import StoredArray, open_node
from dimred_dask.storage.inputs import Input
from dimred_dask.storage.places import Place, listing, write_whole


class _Result(PrivateFolder):
    """It is pickled with its files."""

    @classmethod
    def of(cls, job: Any, source: Input) -> tuple[Self, dict[str, Any]]:
        """With its record."""
        result = cls.for_job(caller := caller_for(source), job)
        return result, run_for(caller, job, result.path)

    def read(self, member: str) -> Array:
        return StoredArray.of(open_node(self.path / member), self.path / member).read()

    def __reduce__(self) -> Any:
        files = {name: (self.path / name).read_bytes() for name, _, _ in listing(self.path)}
        return _Result, (self.in_memory,), files

    def __setstate__(self, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            write_whole(self.path / name, [content])


class SearchingEstimator(Estimator):
    def fit(self, X: Any, y: Any = None) -> Self:
        self._fit(self._source(X))
        return self

    def _fit(self, source: Input) -> None:
        self._result, self.record_ = _Result.of(self._job(source), source)

    def _open(self, result: Place) -> None:
        self._result = _Result()  # a copy, since the job's OUT may be replaced or removed
        copy_members(result, self.record_["members"], self._result.path)
        write_whole(self._result.path / "zarr.json", [(result / "zarr.json").read_bytes()])
        if results.read_record(self._result.path) != self.record_:
            raise InputError(f"{result} changed while it was loaded.")

    def _saving(self) -> tuple[list[str], Callable[[Place], dict[str, Any]]]:
        members = self.record_["members"]
        return members, partial(copy_members, self._result.path, members)

    def _searched(self, source: Input, **changes: Any) -> _Result:
        record = self.record_ | {"settings": self.record_["settings"] | changes}
        job = searching_job(self._result.path, record, source, InputSettings())
        return _Result.of(job, source)[0]

    @staticmethod
    def _like(source: Input, values: Any) -> Any:
        """A search cannot be put off block by block, so a Dask array holds its finished rows."""
        if is_in_memory(source):
            return values
        return da.from_array(values, (1 << 18, -1), asarray=False, name=False)


class MapEstimator(SearchingEstimator):
    @property
    def embedding_(self) -> Array:
        return self._result.read("embedding")

    @property
    def _n_features_out(self) -> int:
        return int(self.record_["metrics"]["components"])

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        self._fit(source := self._source(X))
        return self._like(source, self.embedding_)

    def transform(self, X: Any) -> Any:
        """Places new rows in the fitted map."""
        source = self._new_rows(X)
        return self._like(source, self._searched(source).read("embedding"))


@estimator
class TSNE(MapEstimator):
    """t-SNE that can place new rows."""

    method = "tsne"
    setting_names: ClassVar[dict[str, str]] = SETTING_NAMES | {
        "max_iter": "iterations",
        "init": "start",
    }

    n_components: int = TSNESettings.components
    perplexity: float | None = None
    metric: str = TSNESettings.metric
    pca: int | None = None
    max_iter: int = TSNESettings.iterations
    early_exaggeration: float = TSNESettings.early_exaggeration
    exaggeration: float = TSNESettings.exaggeration
    init: str = TSNESettings.start

    @property
    def kl_divergence_(self) -> float:
        return float(self.record_["metrics"].get("kl_divergence", 0))

    @property
    def n_iter_(self) -> int:
        return int(self.record_["settings"]["iterations"])


@estimator
class LLE(MapEstimator):
    """Standard locally linear embedding."""

    method = "lle"
    setting_names: ClassVar[dict[str, str]] = SETTING_NAMES | {"reg": "regularization"}

    n_components: int = LLESettings.components
    n_neighbors: int = LLESettings.neighbors
    reg: float = LLESettings.regularization

    @property
    def reconstruction_error_(self) -> float:
        return float(self.record_["metrics"].get("reconstruction_cost", 0))


@estimator
class KNeighborsGraph(SearchingEstimator):
    """As scikit-learn's KNeighborsTransformer: a fitted row is its own nearest neighbour, and in
    distance mode a row has `n_neighbors` more."""

    method = "knn"
    own_parameters = ("mode",)

    n_neighbors: int = KNNSettings.neighbors
    mode: str = "distance"
    metric: str = KNNSettings.metric
    exact: bool = KNNSettings.exact
    recall: float = KNNSettings.recall

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    @property
    def n_samples_fit_(self) -> int:
        return int(self.record_["metrics"]["rows"])

    _n_features_out = n_samples_fit_

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Distances and indices, nearest first. Without X, of the fitted rows among the others."""
        check_is_fitted(self)
        result, fitted = self._result, self.record_["settings"]["neighbors"]
        if X is not None:
            result = self._searched(self._new_rows(X), neighbors=n_neighbors or fitted)
        elif (n_neighbors or 0) > fitted:
            raise InputError(f"Without X, n_neighbors is at most the {fitted} of the fit.")
        distances, indices = (
            result.read(name)[:, :n_neighbors] for name in ("distances", "indices")
        )
        return (distances, indices) if return_distance else indices

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        count = self._row_length(self.n_neighbors)
        self._fit(source := self._source(X))
        distances, indices = self.kneighbors()
        own = np.where(indices[:, 0] < 0, -1, np.arange(len(indices)))
        distances, indices = np.c_[np.zeros_like(distances[:, 0]), distances], np.c_[own, indices]
        return self._like(source, self._graph(distances[:, :count], indices[:, :count]))

    def transform(self, X: Any) -> Any:
        source = self._new_rows(X)
        result = self._searched(
            source, neighbors=self._row_length(self.record_["settings"]["neighbors"])
        )
        return self._like(source, self._graph(result.read("distances"), result.read("indices")))

    def _row_length(self, neighbors: int) -> int:
        if self.mode not in ("distance", "connectivity"):
            raise InputError(f"mode must be distance or connectivity, not {self.mode!r}.")
        return neighbors + (self.mode == "distance")

    def _graph(self, distances: Array, indices: Array) -> Any:
        found = indices >= 0
        values = distances if self.mode == "distance" else np.ones_like(distances)
        parts = values[found], indices[found], np.cumsum(np.r_[0, found.sum(axis=1)])
        return sparse.csr_matrix(parts, (len(indices), self.n_samples_fit_))
