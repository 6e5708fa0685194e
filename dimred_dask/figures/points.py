"""An embedding's rows as points with colours: a sample of them, and all of them as a raster."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dimred_dask.errors import InputError
from dimred_dask.figures.style import short
from dimred_dask.figures.subject import Subject
from dimred_dask.numerics.blocks import Array, dense
from dimred_dask.numerics.chance import chances
from dimred_dask.storage import conventions
from dimred_dask.storage.decoding import as_text, natural_order
from dimred_dask.storage.opening import Opener
from dimred_dask.storage.origins import lineage
from dimred_dask.storage.places import locate
from dimred_dask.storage.tables import DenseTable

SAMPLE_ROWS, MOST_CLASSES, MOST_PIXELS = 50_000, 100, 640
MOST_COUNTED = 10_000
OTHER = -1  # no label, or one of the rarest classes


class Sample(NamedTuple):
    """In a random order, so that no class is always drawn on top."""

    numbers: Array
    points: Array
    shades: Array | None  # the stored labels or values


class Raster(NamedTuple):
    counts: Array
    shades: Array  # the class of a random row in each pixel, or the mean value
    extent: tuple[float, float, float, float]


class Points:
    def __init__(self, subject: Subject, axes: tuple[int, ...]) -> None:
        self.contents, self.table = subject.contents, subject.contents.values["embedding"]
        if max(axes) >= self.table.shape[1]:
            raise InputError(
                f"--axes must be from 1 to {self.table.shape[1]}, the embedding's columns."
            )
        self._counts = Counter[Any]()  # of all rows, so that no rare class is missed
        self.axes, (self.shading, self.shading_name) = list(axes), _shading(subject)

    @cached_property
    def sample(self) -> Sample:
        share, parts = SAMPLE_ROWS / self.contents.rows, []
        for numbers, points, shades in self._blocks():
            chosen = chances(numbers, 0) < share
            if self.shading:
                counted = shades if len(self._counts) < MOST_COUNTED else shades[chosen]
                self._counts.update(counted[counted == counted].tolist())
            parts.append((numbers[chosen], points[chosen], shades[chosen]))
        numbers, points, shades = map(np.concatenate, zip(*parts, strict=True))
        if not len(numbers):
            raise InputError(f"{self.contents.path} has no complete row to draw.")
        order = np.argsort(chances(numbers, 0))
        if not self._counts.keys() - {""}:
            self.shading = None
        return Sample(numbers[order], points[order], shades[order] if self.shading else None)

    @cached_property
    def classes(self) -> list[Any] | None:
        """The commonest, in rising order. None where the shades are measurements, or absent."""
        if (shades := self.sample.shades) is None:
            return None
        counts = Counter({name: n for name, n in self._counts.items() if name != ""})
        if shades.dtype.kind != "T":
            is_fractional = any(name % 1 for name in counts)
            if is_fractional or len(counts) > (
                MOST_CLASSES if self.shading_name == "labels" else 20
            ):
                return None
        names = [name for name, _ in counts.most_common(MOST_CLASSES)]
        return sorted(names, key=natural_order if shades.dtype.kind == "T" else None)

    @property
    def names(self) -> list[str]:
        return list(map(short, self.classes or ()))

    def codes(self, shades: Array) -> Array:
        if shades.dtype.kind == "T":
            places = {name: place for place, name in enumerate(self.classes or ())}
            return np.array([places.get(name, OTHER) for name in shades.tolist()], np.int64)
        known = np.array(self.classes or [np.nan])
        found = np.searchsorted(known, shades).clip(max=len(known) - 1)
        return np.where(known[found] == shades, found, OTHER)

    def raster(self) -> tuple[Raster, int]:
        """With the number of rows that lie outside it, far from the rest."""
        side = min(MOST_PIXELS, int(self.contents.rows**0.5))  # finer, and few would be filled
        low, high = np.quantile(self.sample.points, [0.0002, 0.9998], axis=0)
        margin = np.where(high > low, high - low, 1) * 0.06
        low, size, outside = low - margin, high - low + 2 * margin, 0
        counts, winners = np.zeros((2, side**2), np.int64)
        sums, valued = np.zeros((2, side**2))
        for numbers, points, shades in self._blocks():
            cells = np.floor((points - low) / size * side)
            inside = ((cells >= 0) & (cells < side)).all(axis=1)
            pixels, shades = (cells[inside] @ [1, side]).astype(np.int64), shades[inside]
            counts += np.bincount(pixels, minlength=len(counts))
            outside += len(inside) - len(pixels)
            if self.classes is not None:
                luck = (chances(numbers[inside], 1) * 2**40).astype(np.int64)
                np.maximum.at(winners, pixels, luck << 8 | self.codes(shades) + 1)
            elif self.shading:
                known = np.isfinite(shades)
                sums += np.bincount(pixels[known], shades[known], len(sums))
                valued += np.bincount(pixels[known], minlength=len(sums))
        means = sums / np.where(valued > 0, valued, np.nan)
        planes = counts, means if self.classes is None else (winners & 255) - 1
        extent = low[0], low[0] + size[0], low[1], low[1] + size[1]
        return Raster(planes[0].reshape(side, -1), planes[1].reshape(side, -1), extent), outside

    def _blocks(self) -> Iterator[tuple[Array, Array, Array]]:
        """Without skipped rows."""
        for rows in self.contents.spans(is_dense=False):
            block = self.table.read(rows, slice(0, self.table.shape[1]))
            points, numbers = (
                dense(block[:, self.axes]).astype(np.float64),
                np.arange(rows.start, rows.stop),
            )
            shades = as_text(self.shading.entries(rows)) if self.shading else numbers
            whole = np.isfinite(points).all(axis=1)
            yield (
                (numbers, points, shades)
                if whole.all()
                else (numbers[whole], points[whole], shades[whole])
            )


def _shading(subject: Subject) -> tuple[DenseTable | None, str]:
    contents, name = subject.contents, subject.settings.color
    if name is None:
        name = next(
            (each for each in ("labels", "target") if each in contents.descriptions), "none"
        )
    if name == "none" or name in contents.descriptions:
        return contents.descriptions.get(name), name
    origins = [locate(record["input"]["path"]) for record in lineage(contents.record)]
    for table in (contents.path / "embedding", *origins):
        if place := conventions.find_column(table.parent, table, name):
            reason = f"{contents.path} has {contents.rows:,} rows"
            return Opener(fill_absent=False).column(place, contents.rows, reason), place.name
    raise InputError(
        f"--color {name!r} is no array in {contents.path} or beside its input, and no path of one. "
        + conventions.columns_on_offer(origins[-1].parent, origins[-1])
    )
