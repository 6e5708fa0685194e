"""The job that draws new rows from a variational autoencoder."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner, map_blocks
from dimred_dask.methods.base import Model
from dimred_dask.methods.mapping import Mapping
from dimred_dask.numerics.blocks import TILE_BYTES, Array, float_type
from dimred_dask.runs import pace
from dimred_dask.runs.blockwise import write_blocks
from dimred_dask.runs.job import Job
from dimred_dask.runs.models import FEATURE_NAMES, FOLDER, bare_model, model_for
from dimred_dask.runs.plan import plan_drawing
from dimred_dask.settings import SampleSettings
from dimred_dask.storage import results
from dimred_dask.storage.inventory import fingerprint
from dimred_dask.storage.places import Place, locate
from dimred_dask.storage.publish import Staging
from dimred_dask.storage.tables import region, unique_name


class SampleJob(Job):
    method = "sample"

    def __init__(self, model: str | Place, settings: SampleSettings, seed: int) -> None:
        self.path, self.rows, self.seed = locate(model), settings.rows, seed
        self.model, self.feature_names, self.fitted = model_for("sample", self.path)
        self.settings = {"rows": self.rows, "seed": seed, "model": self.fitted["model"]}
        self.dtype = float_type(np.dtype(self.fitted["input"]["dtype"]))
        self.input = {
            "path": str(self.path),
            "rows": self.rows,
            "columns": self.model.width,
            "row_shape": [self.model.width],
            "dtype": "random codes",
            "labels": None,
        }
        self.fingerprints = {self.path / FOLDER: fingerprint(self.path / FOLDER)}
        self.protected = [self.path]
        self.members = ["X", *[FEATURE_NAMES] * (self.feature_names is not None)]
        self.row_bytes = (len(self.model.mean) + self.model.width) * self.dtype.itemsize
        self.seconds = self.rows * self.row_bytes / pace.COMPUTING

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        self.block_rows = min(self.rows, max(1, TILE_BYTES // self.row_bytes))
        block = (self.block_rows, self.model.width)
        return plan_drawing(self.rows, block, self.row_bytes, self.model.nbytes, capacity)

    def execute(self, runner: Runner, staging: Staging) -> dict[str, Any]:
        width, row_shape = self.model.width, tuple(self.fitted["input"]["row_shape"])
        codes = da.map_blocks(
            partial(_draw, self.seed, self.dtype),
            chunks=da.core.normalize_chunks((self.block_rows, width), (self.rows, width)),
            meta=np.empty((0, 0), self.dtype),
            name=unique_name("draw"),
        )
        decoding = Mapping("reconstruct", "error", bool(self.fitted["settings"].get("log1p")))
        rows = map_blocks(partial(_decode, decoding), codes, runner.call(bare_model, self.path))
        dimensions = results.row_dimensions(row_shape)
        write_blocks(
            runner, "write", rows, staging.result / "X", (self.rows, *row_shape), dimensions
        )
        if self.feature_names is not None:
            results.write_array(staging.result / FEATURE_NAMES, self.feature_names, ("feature",))
        return {
            "metrics": {"rows": self.rows},
            "model": self.fitted["model"],
            "model_path": str(self.path),
        }


def _draw(seed: int, dtype: Any, block_info: dict[Any, Any]) -> Array:
    rows, columns = region(block_info, None)
    shape = (rows.stop - rows.start, columns.stop)
    return np.random.default_rng([seed, rows.start]).standard_normal(shape, dtype)


def _decode(decoding: Mapping, codes: Array, model: Model) -> Array:
    return decoding.apply(codes, model)["X"]
