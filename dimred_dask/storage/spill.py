"""Scratch files that pass arrays between tasks. A reader touches only what it needs."""

import json
import mmap
import uuid
from pathlib import Path

import numpy as np

from dimred_dask.storage.arrays import Array

ALIGNMENT = 64  # a cache line


def write_spill(file: Path, arrays: dict[str, Array]) -> None:
    places, end = {}, 0
    for name, array in arrays.items():
        places[name], end = (end, array.dtype.str, array.shape), _aligned(end + array.nbytes)
    header = json.dumps(places).encode() + b"\n"
    file.parent.mkdir(parents=True, exist_ok=True)
    # A task can run twice, and its second run must not show a reader half a file.
    draft = file.with_name(f".{uuid.uuid4().hex}")
    with draft.open("wb") as stream:
        stream.write(header)
        for array in arrays.values():
            stream.write(bytes(-stream.tell() % ALIGNMENT))
            stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        stream.write(bytes(-stream.tell() % ALIGNMENT))
    draft.rename(file)


def read_spill(file: Path) -> dict[str, Array]:
    """The pages count as this process's memory until the arrays are dropped."""
    with file.open("rb") as stream:
        header = stream.readline()
        mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
    start = _aligned(len(header))
    return {
        name: np.ndarray(shape, dtype, mapped, start + offset)
        for name, (offset, dtype, shape) in json.loads(header).items()
    }


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
