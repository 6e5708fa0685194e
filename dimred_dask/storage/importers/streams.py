"""What an importer hands over."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dimred_dask.storage.arrays import Array


@dataclass(frozen=True)
class Stream:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    blocks: Callable[[int], Iterator[Array]]  # given the rows of a block, all blocks in order
    origin: Path  # the file or folder read


class Source(NamedTuple):
    rows: Stream
    labels: Stream | None
