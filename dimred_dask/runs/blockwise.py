"""What the jobs that read a Zarr input share: getting its blocks, and writing a model's outputs."""

from dataclasses import asdict, replace
from functools import partial
from operator import attrgetter
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import Runner, map_blocks, map_numbers
from dimred_dask.errors import InputError
from dimred_dask.methods.base import Model
from dimred_dask.methods.mapping import Mapping
from dimred_dask.methods.work import Work
from dimred_dask.numerics.blocks import Array, Block
from dimred_dask.numerics.products import add
from dimred_dask.runs import estimates, pace
from dimred_dask.runs.feed import Feed, read_blocks
from dimred_dask.runs.job import Job
from dimred_dask.runs.plan import row_layout
from dimred_dask.settings import InputSettings, option_name
from dimred_dask.storage import results
from dimred_dask.storage.arrays import StoredArray
from dimred_dask.storage.decoding import as_text
from dimred_dask.storage.inputs import Input, open_input
from dimred_dask.storage.places import Place
from dimred_dask.storage.sparse_output import SparseWriter, park_block
from dimred_dask.storage.staging import Workspace
from dimred_dask.storage.tables import Shape, region, table_bytes

Location = str | Place | Input
PREPARATION = ("normalize_total", "log1p")
SECOND_DIMENSIONS = {"embedding": "component", "probabilities": "class"}


class BlockwiseJob(Job):
    ignored_column: int | None = None
    assumed: tuple[str, ...] = ()  # of data that the input does not hold yet
    model_path: Place  # of a job that applies one
    learns_from: tuple[str, ...] = ()  # the companions that shape its model

    def __init__(
        self,
        location: Location,
        settings: InputSettings,
        fitted: dict[str, Any] | None = None,
        is_raw: bool = True,
    ) -> None:
        """`fitted` has the settings of the model to apply. Raw rows get its preparation."""
        if fitted is not None:
            settings = _prepared_as(fitted if is_raw else {}, settings)
        if not isinstance(location, Input):
            location = open_input(location, settings, may_be_empty=True)
        self.source = source = location
        self.refusal = source.refusal
        if source.refusal and source.table.is_sparse:
            self.assumed = ("equally many values in each row",)
        declared = settings.missing or (fitted or {}).get("missing", "error")
        # Rows that an earlier job skipped are NaN on purpose, and have nothing to be filled from.
        self.missing = "skip" if source.marks_skipped_rows else declared
        self.settings = asdict(settings) | {"missing": declared}
        for name in PREPARATION:
            if not self.settings[name]:
                del self.settings[name]
        self.undoes_log1p = not is_raw and bool(fitted and fitted.get("log1p"))
        self.input = source.describe()
        self.fingerprints = source.fingerprints
        self.protected = [source.root, source.path] if source.inventories else []
        self.seconds = table_bytes(source.table) / pace.COMPUTING
        companions = {"labels": source.labels, "row_ids": source.row_ids}
        self.companions = {name: table for name, table in companions.items() if table}

    @property
    def feed(self) -> Feed:
        source, companions = self.source, list(self.companions.values())
        return Feed(source.table, source.path, self.missing, companions, self.ignored_column)

    def estimate(self, work: Work) -> dict[str, Any]:
        """The plan's entries for this work and for copying the companions."""
        return estimates.described(
            Work(assumed=self.assumed) + work + estimates.companions(self.feed)
        )

    def write_outputs(
        self,
        runner: Runner,
        staging: Workspace,
        values: da.Array,
        model: Delayed,
        action: str,
        row_shape: tuple[int, ...] = (),
    ) -> dict[str, Any]:
        """Returns the metrics of the pass. `row_shape` is that of reconstructed rows."""
        mapping, rows = Mapping(action, self.missing, self.undoes_log1p), values.shape[0]
        targets, previews = {}, runner.fetch(Mapping.preview, mapping, model, values.dtype)
        is_sparse = self.source.table.is_sparse and runner.fetch(attrgetter("keeps_sparse"), model)
        sparse_form = previews.pop("embedding") if is_sparse else None
        parking = staging.scratch / "csr"
        for name, empty in previews.items():
            tail = row_shape if name == "X" else empty.shape[1:]
            dimensions = results.row_dimensions(tail)
            if name in SECOND_DIMENSIONS:
                dimensions = ("row", SECOND_DIMENSIONS[name])
            targets[name] = results.create_array(
                staging.result / name, (rows, *tail), empty.dtype, dimensions, _chunk_rows(values)
            )
        parts = map_blocks(partial(_write_block, targets, parking, mapping), values, model)
        written = runner.fetch(np.array, runner.fold("write", parts, add))
        if sparse_form is not None:
            path, shape = staging.result / "embedding", (rows, sparse_form.shape[1])
            write_sparse(runner, "write", written[:, 1:], path, shape, sparse_form.dtype, parking)
        skipped = int(written[:, 0].sum())
        self.copy_companions(runner, staging)
        return {"rows": rows, "skipped_rows": skipped}

    def copy_companions(self, runner: Runner, staging: Workspace) -> None:
        for name, table in self.companions.items():
            values, path = read_blocks(runner, staging, row_layout(table)), staging.result / name
            write_blocks(runner, f"copy {name}", values, path, table.shape[:1], ("row",))


def _prepared_as(fitted: dict[str, Any], settings: InputSettings) -> InputSettings:
    for name in PREPARATION:
        if getattr(settings, name) not in (None, False, fitted.get(name)):
            raise InputError(
                f"Leave out {option_name(name)}: a model prepares rows as it was fitted."
            )
    total, log1p = map(fitted.get, PREPARATION)
    return replace(settings, normalize_total=total, log1p=bool(log1p))


def write_sparse(
    runner: Runner, stage: str, parked: Array, path: Place, shape: Shape, dtype: Any, parking: Place
) -> None:
    writer = SparseWriter.create(path, shape, dtype, parking, parked)
    runner.drain(stage, map_numbers(writer.write, writer.tasks))


def _chunk_rows(values: da.Array) -> int | None:
    """Each task must own whole chunks. A lone task owns them all, whatever their size."""
    return values.chunks[0][0] if values.numblocks[0] > 1 else None


def write_blocks(
    runner: Runner,
    stage: str,
    values: da.Array,
    path: Place,
    shape: tuple[int, ...],
    dimensions: tuple[str, ...],
) -> StoredArray:
    target = results.create_array(path, shape, values.dtype, dimensions, _chunk_rows(values))
    runner.drain(stage, map_blocks(partial(_copy_block, target), values))
    return target


def _copy_block(target: StoredArray, block: Array, block_info: dict[Any, Any]) -> None:
    results.write_rows(target, region(block_info, 0)[0].start, as_text(block))


def _write_block(
    targets: dict[str, StoredArray],
    parking: Place,
    mapping: Mapping,
    block: Block,
    model: Model,
    block_info: dict[Any, Any],
) -> tuple[tuple[int, ...]]:
    """The number of skipped rows, and what `park_block` says of an output that has no target."""
    outputs, start = mapping.apply(block, model), region(block_info, 0)[0].start
    notes = [int(outputs["skipped"].sum()) if "skipped" in outputs else 0]
    for name, values in outputs.items():
        if name in targets:
            results.write_rows(targets[name], start, values)
        else:
            notes += park_block(parking, start, values)
    return (tuple(notes),)
