"""A model's way into a result and out of it."""

from pathlib import Path
from typing import Any, NamedTuple

from dimred_dask.errors import InputError
from dimred_dask.methods import NAMES, find_method
from dimred_dask.methods.base import Model
from dimred_dask.numerics.blocks import Array
from dimred_dask.storage import results
from dimred_dask.storage.inputs import require_store

FOLDER = "model"
FEATURE_NAMES = "feature_names"


class StoredModel(NamedTuple):
    model: Model
    feature_names: Array | None
    record: dict[str, Any]


def save_model(
    model: Model, feature_names: Array | None, result: Path
) -> tuple[str, dict[str, Any]]:
    """Returns the model's digest and its metrics."""
    parts, dimensions = model.parts(), model.dimensions()
    if feature_names is not None:
        parts[FEATURE_NAMES], dimensions[FEATURE_NAMES] = feature_names, ("feature",)
    return results.write_model(result / FOLDER, parts, dimensions), model.metrics()


def load_model(result: Path) -> StoredModel:
    require_store(result)
    record = results.read_record(result)
    if record is None or FOLDER not in record["members"]:
        found = f"it is the output of {record['method']}" if record else "it is not a dimred result"
        raise InputError(
            f"{result} holds no model: {found}. MODEL is the output of {' or '.join(NAMES)}."
        )
    parts = results.read_model(result / FOLDER) if (result / FOLDER).is_dir() else {}
    if results.model_digest(parts) != record["model"]:
        raise InputError(f"The model in {result} is damaged or was edited: its digest differs.")
    feature_names = parts.pop(FEATURE_NAMES, None)
    return StoredModel(find_method(record["method"]).model(**parts), feature_names, record)
