"""One Zarr array on disk: opening it, and reading it with damage reported by chunk."""

import itertools
import math
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.buffer.cpu import NDBuffer

from dimred_dask.errors import DimredError, InputError

Array: TypeAlias = NDArray[Any]
TEXT_BYTES = 64  # what one string is taken to occupy

_opening = threading.Lock()  # Zarr's configuration is shared by all threads


def local_path(location: str | Path) -> Path:
    if "://" in str(location):
        scheme = str(location).split("://")[0]
        raise InputError(f"{scheme}:// addresses are not supported. Give a path on a file system.")
    if not str(location):
        raise InputError("A path is empty.")
    return Path(location).expanduser().resolve()


def is_node(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def open_node(path: Path) -> Any:
    """The array or group at `path`, read-only. Consolidated metadata may be stale; it is unused."""
    try:
        if (path / ".zarray").exists() or (path / "zarr.json").exists():
            try:
                return zarr.open_array(path, mode="r")
            except zarr.errors.NodeTypeValidationError:
                pass
        return zarr.open_group(path, mode="r", use_consolidated=False)
    except (ValueError, TypeError, KeyError, AttributeError, OSError) as error:
        raise InputError(f"Cannot read the Zarr metadata of {path}: {error}") from error


def open_array(path: Path, mode: Any, *, compiled: bool) -> Any:
    """`compiled` picks the zarrs codecs, which are ten times faster on small chunks."""
    config: dict[str, Any] = {"array.write_empty_chunks": True}
    if compiled:
        config["codec_pipeline.path"] = "zarrs.ZarrsCodecPipeline"
    with _opening, zarr.config.set(config), warnings.catch_warnings():
        # zarrs hands codecs that it lacks to Zarr's own pipeline, and warns that it does.
        warnings.filterwarnings("ignore", "Array is unsupported")
        return zarr.open_array(path, mode=mode)


@dataclass(frozen=True)
class StoredArray:
    """Describes an array without holding it open, so tasks can carry it."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]  # the unit that is decoded: the inner chunk of a shard
    files: tuple[int, ...]  # the unit that is stored: the shard, or else the chunk
    compiled: bool

    @classmethod
    def of(cls, array: Any, path: Path) -> "StoredArray":
        try:
            chunks, files = array.chunks, array.shards or array.chunks
        except NotImplementedError:
            raise InputError(f"{path} has chunks of varying size, which cannot be read.") from None
        dtype = np.dtype(array.dtype)
        plain = dtype.isnative and getattr(array.metadata, "order", "C") == "C"
        compiled = plain and dtype.kind in "biuf" and array.metadata.fill_value is not None
        native = dtype if dtype.isnative else dtype.newbyteorder("=")
        return cls(path, array.shape, native, chunks, files, compiled)

    @property
    def item_bytes(self) -> int:
        return TEXT_BYTES if self.dtype.kind in "OT" else self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.item_bytes

    def read(self, *spans: slice) -> Array:
        """The region given by a span for each leading axis."""
        spans += tuple(slice(0, length) for length in self.shape[len(spans) :])
        try:
            array = open_array(self.path, "r", compiled=self.compiled)
        except FileNotFoundError:
            raise DimredError(f"{self.path} is gone, or a worker cannot see it.") from None
        try:
            return self._read(array, spans)
        except MemoryError:
            raise
        except Exception:
            for place in self._files_within(spans):
                try:
                    self._read(array, self._overlap(place, spans))
                except Exception as error:
                    name = self.path / array.metadata.encode_chunk_key(place)
                    state = "unreadable" if isinstance(error, PermissionError) else "damaged"
                    raise InputError(f"The chunk {name} is {state}: {error}") from error
            raise

    def _read(self, array: Any, spans: tuple[slice, ...]) -> Array:
        shape = tuple(span.stop - span.start for span in spans)
        if not self.compiled or 0 in shape:
            return np.ascontiguousarray(array[spans]).astype(self.dtype, copy=False)
        values = np.empty(shape, self.dtype)
        array.get_basic_selection(spans, out=NDBuffer(values))
        return values

    def _files_within(self, spans: tuple[slice, ...]) -> Iterator[tuple[int, ...]]:
        return itertools.product(
            *(
                range(span.start // size, -(-span.stop // size))
                for span, size in zip(spans, self.files, strict=True)
            )
        )

    def _overlap(self, place: tuple[int, ...], spans: tuple[slice, ...]) -> tuple[slice, ...]:
        return tuple(
            slice(max(span.start, index * size), min(span.stop, (index + 1) * size))
            for index, size, span in zip(place, self.files, spans, strict=True)
        )
