"""CSV, TSV and their kin, gzipped or not. Arrow reads the rows; at the first thing that it cannot
take, Python's slower reader goes on, and either copes or names the line."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from dimred_dask.errors import InputError
from dimred_dask.settings import IngestSettings
from dimred_dask.settings.commands import codec_name
from dimred_dask.storage.importers import arrow
from dimred_dask.storage.importers.array_files import reading
from dimred_dask.storage.importers.cells import MISSING, is_missing, is_number, number
from dimred_dask.storage.importers.grid import Grid, Row
from dimred_dask.storage.importers.layout import find_grid, first_rows
from dimred_dask.storage.importers.streams import Batch, Source
from dimred_dask.storage.places import local_path

SEPARATORS = {",": ",", "tab": "\t", ";": ";", "|": "|", "space": " "}
ENCODINGS = [
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "cp1252",
    "cp1251",
    "gb18030",
    "big5hkscs",
]
WESTERN = "Windows-1252"
NEAR = 0.45  # of the likeliest encoding's confidence
HEAD_BYTES, BLOCK_BYTES, TRIED_CELLS = 1 << 20, 1 << 21, 2000


@dataclass(frozen=True)
class Text:
    path: Path
    encoding: str
    separator: str

    def rows(self) -> Iterator[Row]:
        with reading(self.path) as file:
            lines: Any = io.TextIOWrapper(file, self.encoding, newline="")
            if self.separator == " ":
                lines = (line.strip().replace("\t", " ") for line in lines)
            reader, line = csv.reader(lines, delimiter=self.separator, skipinitialspace=True), 1
            try:
                for cells in reader:
                    yield Row(line, cells)
                    line = reader.line_num + 1
            except UnicodeError:
                raise InputError(
                    f"{self.path} is not {self.encoding} text from about line {line} on. "
                    "Name its encoding with --encoding."
                ) from None
            except csv.Error as error:
                raise InputError(
                    f"{self.path}, line {line}: {error}. Is a quote left open?"
                ) from None


def open_source(location: str, settings: IngestSettings) -> Source:
    path = local_path(location)
    encoding = settings.encoding or _encoding(path)
    names = [settings.separator] if settings.separator else list(SEPARATORS)
    texts = {name: Text(path, encoding, SEPARATORS[name]) for name in names}
    samples: dict[str, list[Row]] = {}
    for name, text in texts.items():
        with suppress(InputError) if samples else nullcontext():
            samples[name] = first_rows(text.rows(), settings)
    name = max(samples, key=lambda name: _fit(samples[name], name))
    if not settings.separator:
        name = _settled(path, name, samples, settings)
    grid = find_grid(str(path), "line", samples[name], texts[name].rows, settings, name == ";")
    batches = partial(_batches, texts[name], grid, samples[name])
    return grid.source(path, batches, separator=repr(name), encoding=encoding)


def _encoding(path: Path) -> str:
    """From the first stretch of the file that is not plain ASCII."""
    with reading(path) as file:
        stretches = iter(lambda: file.read(HEAD_BYTES) + file.readline(HEAD_BYTES), b"")
        head = next((part for part in stretches if not part.isascii() or b"\0" in part), b"")
    # Numbers would drown a table's few words. A wide encoding must keep its characters whole.
    words = b" ".join(dict.fromkeys(re.split(rb"[0-9.,;\t\r\n\x1a]+", head)))
    sample = head[: len(head) // 4 * 4] if b"\0" in head else words
    best, *others = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=2 * HEAD_BYTES, include_encodings=ENCODINGS
    )
    close = [each["encoding"] for each in others if each["confidence"] > NEAR * best["confidence"]]
    if (name := best["encoding"]) is None:
        raise InputError(
            f"{path} is no .npy, IDX, .npz, .h5ad, Parquet or .xlsx file, and no text in a known "
            "encoding. If it is text, name its encoding with --encoding."
        )
    # A lone accent reads as well in other encodings.
    if WESTERN in close and sample.decode(WESTERN, "replace") != sample.decode(name, "replace"):
        raise InputError(f"{path} could be {WESTERN} or {name} text. Say which with --encoding.")
    return codec_name(name)


def _fit(sample: list[Row], name: str) -> tuple[float, ...]:
    """How well a separator cuts the rows into columns of numbers, weightiest first."""
    width = Counter(len(row.cells) for row in sample[len(sample) // 2 :]).most_common(1)
    if not width or width[0][0] < 2:
        return (0,)
    ((columns, count),) = width
    rows = [row for row in sample if len(row.cells) == columns][-max(1, TRIED_CELLS // columns) :]
    rows = rows[len(rows) // 2 :]
    cells = [cell.strip() for row in rows for cell in row.cells if not is_missing(cell)]
    numbers = [cell for cell in cells if is_number(cell)]
    headers = (row for row in sample[:20] if abs(len(row.cells) - columns) <= 1 < len(row.cells))
    return (
        bool(numbers),
        count > 0.8 * (len(sample) - len(sample) // 2) or count > 1 >= len(sample) // 4,
        len(numbers) == len(cells) and name != ",",
        any(not any(map(is_number, row.cells)) for row in headers),
        name != "space",
        len("".join(numbers)) / (len("".join(cells)) + len(cells) + 1),
    )


def _settled(path: Path, name: str, samples: dict[str, list[Row]], settings: IngestSettings) -> str:
    """One column of numbers with a comma in each looks like two columns."""
    rows = samples[name]
    if name != "," or not rows:
        return name
    whole = samples.get(";", [])
    if all(is_number(row.cells[0]) and len(row.cells) == 1 for row in whole[len(whole) // 2 :]):
        if settings.decimal == ",":
            return ";"
        is_quoted = all(len(row.cells) == 1 for row in rows)
        if (
            len(rows[0].cells) == 1
            and not is_quoted
            and not any(len(row.cells) == 2 and not is_number(row.cells[1]) for row in rows)
        ):
            raise InputError(
                f"{path} could hold two columns, or one with decimal commas. "
                "Pass --separator , or --decimal ,"
            )
    return name


def _batches(text: Text, grid: Grid, sample: list[Row]) -> Iterator[Batch]:
    done = 0
    with suppress(pa.ArrowException, UnicodeError, _NotPlainError):
        for batch in _quick_batches(text, grid, sample):
            yield batch
            done += len(batch["X"])
        return
    yield from grid.convert(text.rows(), done)


class _NotPlainError(Exception):
    pass


def _quick_batches(text: Text, grid: Grid, sample: list[Row]) -> Iterator[Batch]:
    names = [str(place) for place in range(grid.width)]
    numeric = [names[grid.places[at]] for at in grid.numeric]
    wordy = {
        at: names[grid.places[at]] for at in grid.roles.others.values() if at not in grid.numeric
    }
    data = [
        row.cells for row in sample if row.line >= grid.first_line and len(row.cells) == grid.width
    ]
    plain = re.compile(rf"\s*[-+]?[0-9]*[{grid.decimal}]?[0-9]*([eE][-+]?[0-9]+)?\s*")
    dressed = {
        name
        for name in numeric
        if not all(plain.fullmatch(own[int(name)]) or own[int(name)] in MISSING for own in data)
    }
    unused = set(names) - {*numeric, *wordy.values()}
    types = dict.fromkeys(names, pa.string()) | dict.fromkeys(set(numeric) - dressed, pa.float64())
    longest = max(sum(map(len, row.cells)) + len(row.cells) for row in sample)
    with reading(text.path) as file:
        encoding = "utf8" if text.encoding == "utf-8-sig" else text.encoding
        for batch in arrow_csv.open_csv(
            file,
            arrow_csv.ReadOptions(
                column_names=names,
                skip_rows=grid.first_line - 1,
                block_size=max(BLOCK_BYTES, min(1000 * longest, 8 * BLOCK_BYTES), 4 * longest),
                encoding=encoding,
            ),
            arrow_csv.ParseOptions(delimiter=text.separator, newlines_in_values=bool(wordy)),
            arrow_csv.ConvertOptions(
                column_types=types, null_values=MISSING, decimal_point=grid.decimal
            ),
        ):
            if not len(batch):
                continue
            own = dict(zip(names, batch.columns, strict=True))
            columns = [
                _undressed(own[name], grid) if name in dressed else own[name] for name in numeric
            ]
            numbers = arrow.matrix(columns, np.dtype("f8"))
            texts = {at: np.strings.strip(arrow.text(own[name])) for at, name in wordy.items()}
            # Arrow cannot tell a row of separators from one of NaN.
            is_blank = np.isnan(numbers[np.isnan(numbers[:, 0])]).all(axis=1).any()
            if is_blank or any(arrow.text(own[name]).any() for name in unused):
                raise _NotPlainError
            if any(np.strings.startswith(values, '"').any() for values in texts.values()):
                raise _NotPlainError  # a space came before the quote
            yield grid.batch(numbers, texts)


def _undressed(column: Any, grid: Grid) -> Any:
    """Thousands, currencies, TRUE and the like."""
    coded = column.dictionary_encode()
    values = [number(cell, grid.decimal) for cell in coded.dictionary.to_pylist()]
    if None in values:
        raise _NotPlainError
    return pa.array(values, pa.float64()).take(coded.indices)
