"""A step whose result follows a growing input: old rows keep what they have, new ones are added."""

from dataclasses import replace
from typing import Any

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner, map_numbers
from dimred_dask.errors import BusyError, InputError
from dimred_dask.numerics.columns import ColumnMoments
from dimred_dask.numerics.drift import drift
from dimred_dask.runs import pace
from dimred_dask.runs.blockwise import BlockwiseJob
from dimred_dask.runs.catalogue import model_job
from dimred_dask.runs.feed import readable
from dimred_dask.runs.job import Job, digest
from dimred_dask.runs.marking import Marking
from dimred_dask.runs.plan import row_layout
from dimred_dask.runs.site import NO_STAFF
from dimred_dask.settings import InputSettings
from dimred_dask.storage import marks, results
from dimred_dask.storage.arrays import StoredArray, open_node
from dimred_dask.storage.inventory import FILL_HINT
from dimred_dask.storage.marks import Marks
from dimred_dask.storage.opening import Opener
from dimred_dask.storage.places import Place
from dimred_dask.storage.publish import Staging
from dimred_dask.storage.sparse_output import matrix_attributes
from dimred_dask.storage.splicing import Splice, stage_unchanged
from dimred_dask.storage.tables import DenseTable, SparseTable, bytes_a_row
from dimred_dask.storage.transposing import ColumnTable

ROWS = "rows"  # the name of the table's marks, beside those of its companions
ROW_OUTPUTS = ("embedding", "piece", "X", "labels", "probabilities", "score", "skipped")
MOMENT_BYTES = 24 * 16  # for each column, of the partial results that wait to be merged
REFIT = "Nothing was changed. To fit on the rows as they are now, add --overwrite to dimred run."


class MarkingJob(Job):
    """Runs a job on all rows, and marks them."""

    def __init__(self, job: BlockwiseJob) -> None:
        if isinstance(job.source.table, ColumnTable):
            raise InputError(
                f"{job.source.path} is stored by columns (CSC), so it cannot gain rows without "
                'being rewritten. Store it as CSR, or set on_new_rows = "refit".'
            )
        self.job, self.is_fit = job, "model" in job.members
        self.method, self.settings, self.input = job.method, job.settings, job.input
        self.fingerprints, self.protected, self.step = job.fingerprints, job.protected, job.step
        self.members = [*job.members, marks.MEMBER]
        self.seconds, self.staffing = job.seconds, job.staffing
        self.tables = {ROWS: job.source.table, **job.companions}

    def reason_to_refit(self, record: dict[str, Any]) -> str:
        """Empty if the old rows would get what they have in that result."""
        if record["method"] != self.method:
            return "its method has changed"
        then, now = record["settings"], self.shown_settings
        harmless = {"graph", "absent_chunks", *{"labels"} - {*self.job.learns_from}}
        if then.get("missing") == "error":  # so no old row has a missing value
            harmless.add("missing")
        keys = sorted((then.keys() | now.keys()) - harmless)
        if changed := [key for key in keys if then.get(key) != now.get(key)]:
            return f"its {' and '.join(changed)} changed"
        if record["input"]["made_by"] != self.input["made_by"]:
            return "the step that it reads was fitted anew"
        return ""

    def is_met_by(self, record: dict[str, Any]) -> bool:
        return record["identity"] == self.identity and marks.MEMBER in record["members"]

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        self._plan_marking(capacity)
        plan, self.refusal = self.job.plan(capacity), self.job.refusal
        return plan | {"marked_block_rows": self.block_rows[ROWS]}

    def execute(self, runner: Runner, staging: Staging) -> dict[str, Any]:
        entries = self.job.execute(runner, staging)
        self._mark(runner, staging, {}, None)
        return entries

    def _plan_marking(self, capacity: Capacity) -> dict[str, Any]:
        moments = MOMENT_BYTES * self.job.source.table.shape[1]
        plan = self.job.feed.needs(drops_rows=True).plan_mapping(0, moments, capacity)
        assert plan.write is not None
        self.block_rows = {name: row_layout(table).block[0] for name, table in self.tables.items()}
        self.block_rows[ROWS] = plan.write.block[0]
        return plan.describe()

    def _mark(
        self,
        runner: Runner,
        staging: Staging,
        markings: dict[str, Marking],
        fitted: ColumnMoments | None,
    ) -> ColumnMoments | None:
        """Returns the moments of the rows that had no marks."""
        tables, moments = {}, {}
        for name, table in self.tables.items():
            marking = markings.get(name) or Marking(table, Marks.none())
            tables[name], moments[name] = marking.extended(
                runner, staging, self.block_rows[name], name == ROWS and self.is_fit
            )
        fitted = fitted or moments[ROWS]
        marks.write_marks(staging.result, tables, fitted._asdict() if fitted else {})
        return moments[ROWS]


class ExtendingJob(MarkingJob):
    """Adds to the result at `output`, of which `earlier` is the record."""

    def __init__(
        self, job: BlockwiseJob, reading: InputSettings, output: Place, earlier: dict[str, Any]
    ) -> None:
        super().__init__(job)
        self.output, self.earlier, self.staffing = output, earlier, NO_STAFF
        self.refusal = job.refusal
        source, self.old_rows = job.source, earlier["metrics"]["rows"]
        self.new_rows = source.table.shape[0] - self.old_rows
        self._require_same_form()
        try:
            results.check_whole(output, earlier)
        except InputError as error:
            raise InputError(f"{error} {REFIT}") from None
        has_marks = marks.MEMBER in earlier["members"]
        if not has_marks and job.identity["input"] != earlier["identity"]["input"]:
            raise InputError(
                f'{output} was not made under on_new_rows = "extend", so nothing tells whether '
                f"the old rows of {source.path} are as they were. {REFIT}"
            )
        marked, columns = marks.read_marks(output) if has_marks else ({}, {})
        self.fitted = ColumnMoments(**columns) if columns else None
        self.markings = {
            name: Marking(table, marked[name])
            for name, table in self.tables.items()
            if name in marked
        }
        if has_marks and reading.absent_chunks != "fill" and self.markings[ROWS].is_half_appended:
            raise InputError(
                f"{source.path} has grown, but the chunk that row {self.old_rows:,} belongs to has "
                f"not been written since. {FILL_HINT}"
            )
        suspects = self.markings[ROWS].suspect_rows if has_marks else self.old_rows
        self.seconds, self.adding = suspects * bytes_a_row(source.table) / pace.READING, None
        if self.new_rows:
            added = replace(
                source, table=source.table.from_row(self.old_rows), labels=None, row_ids=None
            )
            action = "transform" if self.is_fit else job.method
            model = output if self.is_fit else job.model_path
            self.adding = model_job(action, model, added, reading)
            self.seconds += self.adding.seconds

    def succeeds(self, record: dict[str, Any]) -> bool:
        return not self.is_met_by(record)

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        plan = self._plan_marking(capacity)
        return (self.adding.plan(capacity) if self.adding else plan) | {
            "new_rows": self.new_rows,
            "marked_block_rows": self.block_rows[ROWS],
            "extends": digest(self.earlier),
        }

    def execute(self, runner: Runner, staging: Staging) -> dict[str, Any]:
        if staging.destination.record() != self.earlier:
            raise BusyError(f"Another run has just written {self.output}.")
        markings, metrics = self._unedited(runner, staging), dict(self.earlier["metrics"])
        if self.adding:
            added = replace(staging, result=staging.scratch / "added")
            metrics["skipped_rows"] += self.adding.execute(runner, added)["metrics"]["skipped_rows"]
            metrics["rows"] += self.new_rows
            self._splice_outputs(runner, staging, added.result)
        for name, table in self.job.companions.items():
            first = self.old_rows if name in markings else 0
            if first < table.shape[0]:
                new = readable(runner, staging, row_layout(table.from_row(first)))
                self._splice(runner, staging, name, table.shape[0], new)
        moments = self._mark(runner, staging, markings, self.fitted)
        self._keep_the_rest(staging)

        entries = {k: v for k, v in self.earlier.items() if k not in ("settings", "input", "step")}
        entries["metrics"] = metrics
        if self.new_rows or "extension" in entries:
            first = entries.get("extension") or {"first_rows": self.old_rows}
            entries["extension"] = first | {
                "new_rows": self.new_rows,
                "drift": drift(self.fitted, moments) if self.fitted and moments else None,
            }
        return entries

    def _require_same_form(self) -> None:
        then, now = self.earlier["input"], self.input
        if self.new_rows < 0:
            raise InputError(
                f"{now['path']} has {now['rows']:,} rows, and had {self.old_rows:,}. {REFIT}"
            )
        for key in ("row_shape", "dtype", "sparse"):
            if then[key] != now[key]:
                raise InputError(
                    f"The {key} of {now['path']} is {now[key]}, and was {then[key]}. {REFIT}"
                )

    def _unedited(self, runner: Runner, staging: Staging) -> dict[str, Marking]:
        """An edited companion is copied anew, unless the model was learnt from it."""
        unedited = {}
        for name, marking in self.markings.items():
            edit = marking.first_edit(runner, staging, self.block_rows[name])
            if edit is None:
                unedited[name] = marking
            elif name == ROWS or name in self.job.learns_from:
                what = "Old rows" if name == ROWS else f"The {name} of old rows"
                raise InputError(
                    f"{what} of {self.input['path']} were edited, first among rows "
                    f"{edit[0]:,} to {edit[-1]:,}, so {self.output} cannot be extended. {REFIT}"
                )
        return unedited

    def _splice_outputs(self, runner: Runner, staging: Staging, added: Place) -> None:
        rows = self.input["rows"]
        for name in (name for name in ROW_OUTPUTS if (added / name / "zarr.json").is_file()):
            new = _written(added / name)
            if not isinstance(new, SparseTable):
                self._splice(runner, staging, name, rows, new)
                continue
            entries = self.earlier["arrays"][f"{name}/data"]["shape"][0]
            results.create_group(staging.result / name, matrix_attributes((rows, new.shape[1])))
            for part, table in {"data": new.data, "indices": new.indices}.items():
                self._splice(runner, staging, f"{name}/{part}", entries + new.values, table)
            offsets = new.indptr.from_row(1)
            self._splice(runner, staging, f"{name}/indptr", rows + 1, offsets, entries)

    def _splice(
        self, runner: Runner, staging: Staging, name: str, rows: int, new: Any, shift: int = 0
    ) -> None:
        splice = Splice.create(self.output / name, staging.result / name, rows, new, shift)
        staging.kept_rows[name] = splice.kept_rows
        if splice.tasks:
            runner.drain(f"extend {name}", map_numbers(splice.write, splice.tasks))

    def _keep_the_rest(self, staging: Staging) -> None:
        for name, array in self.earlier["arrays"].items():
            member = name.split("/")[0]
            if name not in staging.kept_rows and member in self.job.members:
                stage_unchanged(self.output, staging.result, name)
                staging.kept_rows[name] = array["shape"][0]


def _written(path: Place) -> DenseTable | SparseTable:
    """It may hold text, which no input does."""
    node = open_node(path)
    return (
        DenseTable(StoredArray.of(node, path))
        if hasattr(node, "dtype")
        else Opener(False).table(path)
    )
