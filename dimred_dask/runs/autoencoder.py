"""The job that trains an autoencoder on some workers, and then encodes the rows on all."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from dimred_dask.cluster.resources import Capacity
from dimred_dask.cluster.runner import Runner
from dimred_dask.methods.autoencoder import rounds
from dimred_dask.methods.autoencoder.deck import MOST_BLOCKS, Deck, Hand
from dimred_dask.methods.autoencoder.model import AutoencoderModel
from dimred_dask.methods.autoencoder.rounds import Course
from dimred_dask.methods.autoencoder.shuffling import Shuffled, Tally, shuffle
from dimred_dask.methods.autoencoder.sizes import Sizes
from dimred_dask.methods.autoencoder.team import Lodging, Team, describe, first_trainers, is_fed
from dimred_dask.methods.autoencoder.training import Training
from dimred_dask.methods.base import Route
from dimred_dask.methods.rows import Rows
from dimred_dask.methods.work import Work
from dimred_dask.nets.objective import Objective
from dimred_dask.nets.scaling import Scaling, choose_scaling
from dimred_dask.nets.schedule import Schedule
from dimred_dask.numerics.blocks import TILE_BYTES, Array
from dimred_dask.numerics.missing import filled
from dimred_dask.runs import estimates
from dimred_dask.runs.blockwise import Location
from dimred_dask.runs.fitting import Fitted, FittingJob
from dimred_dask.runs.plan import KEPT_SHARE, WORKER_BYTES, room_to_solve
from dimred_dask.runs.site import Staffing
from dimred_dask.settings import AutoencoderSettings, InputSettings
from dimred_dask.storage.staging import Scratch
from dimred_dask.storage.tables import table_bytes

TORCH_BYTES = 1_500_000_000  # torch alone takes 530 MB; the rest is an allowance for CUDA
LEAST_RESIDENT_EPOCHS = 4  # filling fresh memory costs about as much as dealing this often
SEEN_VALUES, LEAST_SEEN_ROWS = 1 << 19, 32  # to choose the scaling by
RESIDENT, STREAMED = "resident windows", "streamed windows"


class AutoencoderJob(FittingJob):
    method = "autoencoder"
    spills = True

    def __init__(
        self,
        location: Location,
        settings: AutoencoderSettings,
        reading: InputSettings,
        seed: int,
    ) -> None:
        super().__init__(location, reading)
        self.chosen, self.seed = settings, seed
        self.settings = asdict(settings) | self.settings | {"seed": seed}
        self.members = ["embedding", "model", "skipped", *self.companions]
        self.sizes = Sizes.of(*self.source.table.shape, settings)
        self.staffing = Staffing(settings.train_workers, with_gpus=settings.device != "cpu")

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        sizes, table, device = self.sizes, self.source.table, self.chosen.device
        trainers = first_trainers(capacity.seats, sizes.trainers, device)
        on_gpu = bool(trainers[0].device)
        working = sizes.working_bytes + TORCH_BYTES * on_gpu
        fitting = (room_to_solve(capacity) - working) // (2 * sizes.window_bytes) - 1
        turns = max(1, min(sizes.round_turns(on_gpu), fitting))
        streamed = sizes.window_bytes
        if is_fed(trainers[0], device):
            streamed = sizes.streaming_bytes(turns)
        routes = self._routes(capacity, working, streamed, on_gpu)
        self.chosen_plan = plan = self.feed.needs(uses_numba=True).plan_fit(routes, capacity)
        assert plan.route is not None
        self.lodging = Lodging(plan.route.name == RESIDENT, turns)
        # Skipping rows copies a block, so it could not be shuffled where it lies.
        self.spills_rows = not plan.keep or capacity.workers > 1 or self.missing == "skip"
        spilled = (table_bytes(table) + 8 * table.shape[0]) * self.spills_rows
        return (
            plan.describe()
            | ({"scratch_bytes": spilled} if spilled else {})
            | self.estimate(self._work(spilled, on_gpu))
            | {
                "trains_on": describe(trainers, device),
                "batch_size": sizes.batch,
                "parameters": sizes.network.parameters,
            }
        )

    def fit(self, runner: Runner, scratch: Scratch) -> Fitted:
        plan, chosen, seed = self.chosen_plan, self.chosen, self.seed
        assert plan.fit is not None and plan.write is not None
        values = self.feed.values(runner, scratch, plan.fit, plan.keep)
        folder = scratch.scratch / "rows" if self.spills_rows else None
        tally, source = shuffle(Rows(runner, values, None, self.missing), folder, seed)
        sizes = Sizes.of(int(tally.counts.sum()), len(tally.lows), chosen)
        deck = Deck.of(tally, sizes.held_out, sizes.window_rows, sizes.trainers, seed)
        few = deck.window(0).thinned(max(LEAST_SEEN_ROWS, SEEN_VALUES // len(tally.lows)))
        scaling = runner.fetch(_scaling, chosen, self.source.table.row_shape, tally, few, source)
        objective = Objective(sizes.network, scaling, chosen.noise, chosen.kl_weight)
        course = Course(
            scratch.scratch / "states", objective, sizes.batch, chosen.learning_rate, seed
        )
        team = Team(runner, deck, source, scaling, sizes, self.lodging, chosen.device)
        course, schedule = Training(team, course, chosen.epochs).run()
        team.windows.clear()

        has_values = tally.moments.counts > 0
        fitted_rows = int(deck.counts.sum())
        model = runner.call(
            _model, course, schedule, deck.held_out(), source, has_values, fitted_rows
        )
        ran = {
            "route": RESIDENT if team.lodging.is_resident else STREAMED,
            "trains_on": describe(team.trainers, chosen.device),
            "batch_size": sizes.batch,
        }
        trained = _training_metrics(course, schedule) | {
            "held_out_rows": sizes.held_out,
            "device": "gpu" if team.trainers[0].device else "cpu",
            "training_workers": [seat.address for seat in team.trainers],
        }
        writing = partial(self.values_to_write, runner, scratch, values)
        return Fitted(model, writing, metrics=trained, plan=ran)

    def _work(self, spilled: int, on_gpu: bool) -> Work:
        plan, sizes, epochs = self.chosen_plan, self.sizes, self.chosen.epochs or 1
        assert plan.fit is not None
        # The shuffle finds the means itself.
        work = estimates.fitting(replace(self.feed, missing="error"), plan, 4 * sizes.network.width)
        turns = self.lodging.round_turns if on_gpu else sizes.round_turns(on_gpu)
        rounds = -(-epochs * sizes.windows // sizes.trainers // turns)
        dealt = sizes.windows * (1 if self.lodging.is_resident else epochs)
        # The scaling and the first weights each take a window; the held-out rows are read twice.
        blocks = plan.fit.count
        opens = (dealt + 2) * min(blocks, MOST_BLOCKS) + 2 * min(blocks, sizes.held_out)
        return work + Work(
            tasks=rounds * (sizes.trainers + (sizes.trainers > 1))
            + dealt * (self.lodging.is_resident or on_gpu),
            scratch_bytes=spilled,
            scratch_opens=opens * bool(spilled),
            assumed=() if self.chosen.epochs else ("one epoch",),
        )

    def _routes(
        self, capacity: Capacity, working: int, streamed: int, on_gpu: bool
    ) -> Iterator[Route]:
        sizes, table = self.sizes, self.source.table
        needs = {RESIDENT: sizes.resident_bytes, STREAMED: streamed}
        fits = WORKER_BYTES + working + needs[RESIDENT] < KEPT_SHARE * capacity.memory
        if on_gpu or not fits or (self.chosen.epochs or np.inf) < LEAST_RESIDENT_EPOCHS:
            del needs[RESIDENT]
        for name, windows in needs.items():
            yield Route(
                name,
                passes="2",
                width=sizes.network.width,
                task_bytes=lambda rows: (
                    table.block_bytes((rows, table.shape[1])) * (1 + table.is_sparse) + TILE_BYTES
                ),
                part_bytes=40 * table.shape[1],
                solve_bytes=working + windows,
                model_bytes=4 * sizes.network.parameters,
                advice="lower --hidden or --batch-size" + ", or pass --device cpu" * on_gpu,
            )


def _scaling(
    chosen: AutoencoderSettings,
    row_shape: tuple[int, ...],
    tally: Tally,
    few: Hand,
    source: Shuffled,
) -> Scaling:
    sample = filled(rounds.read_hand(few, source), tally.moments.means)
    ends = tally.lows, tally.highs
    return choose_scaling(tally.moments, ends, sample, row_shape, chosen.scaling, chosen.loss)


def _model(
    course: Course,
    schedule: Schedule,
    held_out: Hand,
    source: Shuffled,
    has_values: Array,
    fitted_rows: int,
) -> AutoencoderModel:
    network, scaling = course.objective.network, course.objective.scaling
    encoder, decoder = network.stacks(rounds.final_weights(course, schedule))
    turns, training_loss, held_out_loss, _ = np.array(schedule.checks).T.copy()
    units = 1 if scaling.is_shared else np.where(scaling.scale > 0, scaling.scale, 1)
    return AutoencoderModel(
        mean=scaling.mean,
        scale=scaling.scale,
        low=scaling.low,
        span=scaling.span,
        error_weights=has_values / units,
        held_out_rows=held_out.row_numbers(source),
        epoch=turns / schedule.epoch_turns,
        training_loss=training_loss,
        held_out_loss=held_out_loss,
        layers=[*encoder, *decoder],
        kind=network.kind,
        loss=scaling.loss,
        active=network.active,
        fitted_rows=fitted_rows,
        precision="float32",
    )


def _training_metrics(course: Course, schedule: Schedule) -> dict[str, Any]:
    kept, scaling = schedule.kept, course.objective.scaling
    return {
        "kind": course.objective.network.kind,
        "loss": scaling.loss,
        "scaling": "shared" if scaling.is_shared else "columns",
        "epochs": schedule.turns / schedule.epoch_turns,
        "kept_epoch": kept.turns / schedule.epoch_turns,
        "starting_loss": schedule.landmarks.start.held_out_loss,
        "training_loss": kept.training_loss,
        "held_out_loss": kept.held_out_loss,
        "explained_variance": 1 - kept.held_out_error / (schedule.landmarks.variance or 1),
    }
