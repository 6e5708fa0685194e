"""Readers of other formats. Each gives rows a block at a time, so memory stays flat."""

from pathlib import Path

from dimred_dask.errors import InputError
from dimred_dask.settings import IngestSettings, option_name
from dimred_dask.storage.arrays import local_path
from dimred_dask.storage.importers import array_files, torchvision_sets
from dimred_dask.storage.importers.streams import Source

TORCHVISION = "torchvision:"


def open_source(location: str, settings: IngestSettings) -> Source:
    if location.lower().startswith(TORCHVISION):
        rows, labels = torchvision_sets.open_set(location[len(TORCHVISION) :], settings)
    else:
        for name in ("split", "download_folder"):
            if getattr(settings, name):
                raise InputError(f"{option_name(name)} applies only to torchvision: sources.")
        path = local_path(location)
        rows = array_files.open_file(path)
        # Beside the name as given, which may be a link to a file that is named otherwise.
        named = Path(location).expanduser().absolute()
        beside = None if settings.labels else array_files.labels_beside(named)
        labels = array_files.open_file(beside.resolve()) if beside else None
    if settings.labels:
        labels = array_files.open_file(local_path(settings.labels))

    if rows.dtype.kind not in "biuf":
        raise InputError(f"{rows.name} holds {rows.dtype} values, not real numbers or booleans.")
    if not rows.shape or 0 in rows.shape:
        raise InputError(f"{rows.name} has no rows to read: its shape is {rows.shape}.")
    if labels is not None:
        if labels.dtype.kind not in "biufSU":
            raise InputError(f"{labels.name} holds {labels.dtype} values, not numbers or strings.")
        if labels.shape not in (rows.shape[:1], (rows.shape[0], 1)):
            raise InputError(
                f"The labels {labels.name} have shape {labels.shape}, "
                f"but {rows.name} has {rows.shape[0]:,} rows."
            )
    return Source(rows, labels)
