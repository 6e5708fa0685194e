"""The jobs that apply a stored model: transform, reconstruct, predict and score."""

from typing import Any

import numpy as np

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner
from dimred_dask.errors import InputError, count_text
from dimred_dask.methods.mapping import Mapping
from dimred_dask.methods.select.model import SelectModel
from dimred_dask.runs import estimates, pace
from dimred_dask.runs.blockwise import BlockwiseJob, Location
from dimred_dask.runs.models import (
    FEATURE_NAMES,
    FOLDER,
    bare_model,
    model_for,
    require_same_columns,
)
from dimred_dask.settings import InputSettings
from dimred_dask.storage import results
from dimred_dask.storage.arrays import TEXT_BYTES
from dimred_dask.storage.inventory import fingerprint
from dimred_dask.storage.places import Place, locate
from dimred_dask.storage.publish import Staging
from dimred_dask.storage.tables import bytes_a_row, table_bytes


class ApplyJob(BlockwiseJob):
    lacks_target = False

    def __init__(
        self,
        action: str,
        model: str | Place,
        location: Location,
        reading: InputSettings | None = None,
    ) -> None:
        self.method, self.model_path = action, locate(model)
        self.model, self.feature_names, self.fitted = model_for(action, self.model_path)
        is_raw = action != "reconstruct"
        super().__init__(location, reading or InputSettings(), self.fitted["settings"], is_raw)
        self.settings["model"] = self.fitted["model"]
        self.protected.append(self.model_path)
        self.fingerprints[self.model_path / FOLDER] = fingerprint(self.model_path / FOLDER)
        if action == "reconstruct":
            self._check_embedding()
        else:
            self._allow_for_target()
            require_same_columns(self.source, self.model_path, self.fitted, self.feature_names)

        outputs = Mapping(action, self.missing).preview(self.model, self.source.table.dtype)
        self.companions = {name: t for name, t in self.companions.items() if name not in outputs}
        self.members = [*outputs, *self.companions, *self._extras()]
        self.row_bytes = sum(
            int(np.prod(empty.shape[1:]))
            * (TEXT_BYTES if empty.dtype.kind == "T" else empty.itemsize)
            for empty in outputs.values()
        )
        table = self.source.table
        if self.model.keeps_sparse and table.is_sparse:
            self.row_bytes = bytes_a_row(table)
        speed = pace.of_products(table, self.model.nbytes // self.model.mean.nbytes)
        self.seconds = max(table_bytes(table), self.row_bytes * table.shape[0]) / speed

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        self.chosen_plan = self.feed.needs().plan_mapping(
            self.row_bytes, self.model.nbytes, capacity
        )
        work = estimates.mapping(self.chosen_plan, self.row_bytes)
        return self.chosen_plan.describe() | self.estimate(work)

    def execute(self, runner: Runner, staging: Staging) -> dict[str, Any]:
        assert self.chosen_plan.write is not None
        values = self.feed.values(runner, staging, self.chosen_plan.write)
        model = runner.call(bare_model, self.model_path)
        if self.lacks_target:
            model = runner.call(SelectModel.without_target, model)
        row_shape = tuple(self.fitted["input"]["row_shape"])
        metrics = self.write_outputs(runner, staging, values, model, self.method, row_shape)
        for name, (labels, dimension) in self._extras().items():
            results.write_array(staging.result / name, labels, (dimension,))
        return {
            "metrics": metrics,
            "model": self.fitted["model"],
            "model_path": str(self.model_path),
            "fitted_method": self.fitted["method"],
        }

    def _extras(self) -> dict[str, tuple[Any, str]]:
        """What names the output's columns, with its dimension."""
        if self.method == "predict":
            return {"classes": (self.model.parts()["classes"], "class")}
        if self.method == "reconstruct" and self.feature_names is not None:
            return {FEATURE_NAMES: (self.feature_names, "feature")}
        if isinstance(self.model, SelectModel) and self.feature_names is not None:
            return {FEATURE_NAMES: (self.model.output_names(self.feature_names), "component")}
        return {}

    def _allow_for_target(self) -> None:
        """If a column of the fitted rows held the target, new rows need not have it."""
        if not isinstance(self.model, SelectModel) or (column := self.model.target_column) is None:
            return
        columns = len(self.model.mean) - 1
        self.lacks_target = self.source.table.shape[1] == columns
        if not self.lacks_target:
            self.ignored_column = column
            return
        self.model = self.model.without_target()
        self.fitted["input"] |= {"columns": columns, "row_shape": [columns]}
        if self.feature_names is not None:
            self.feature_names = np.delete(self.feature_names, column)

    def _check_embedding(self) -> None:
        source = self.source
        if source.table.shape[1] != self.model.width:
            is_raw = source.table.shape[1] == len(self.model.mean)
            advice = " To denoise rows, run transform on them first." if is_raw else ""
            raise InputError(
                f"reconstruct takes an embedding with {count_text(self.model.width, 'column')}, "
                f"but {source.path} has {source.table.shape[1]:,}.{advice}"
            )
        if source.made_by not in (None, self.fitted["model"]):
            raise InputError(f"{source.path} was made by another model than {self.model_path}.")
