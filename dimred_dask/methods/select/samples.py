"""Random samples of the rows, each drawn from the whole store in one pass and left on scratch."""

from functools import partial
from typing import NamedTuple

import numpy as np
from dask.delayed import Delayed

from dimred_dask.methods.rows import Rows
from dimred_dask.methods.select.task import Sizing, Task
from dimred_dask.numerics.blocks import Array, Block
from dimred_dask.numerics.chance import chances
from dimred_dask.numerics.selection.profile import Profile, block_profile, merge_profiles
from dimred_dask.storage.places import Place
from dimred_dask.storage.spill import block_parts, open_spill, read_slices, write_spill

Drawn = tuple[dict[int, Array], Profile]


class Samples(NamedTuple):
    """They share no row."""

    folder: Place
    bounds: dict[int, Array]  # for each file, where each sample's rows begin and the last one's end
    profile: Profile  # of all rows, sampled or not

    def read(self, number: int) -> tuple[Block, Array]:
        """The rows and their codes. Numbers past the last sample start again."""
        cuts = [
            [name, *map(int, bounds[number % (len(bounds) - 1) :][:2])]
            for name, bounds in self.bounds.items()
        ]
        cuts = [cut for cut in cuts if cut[2] > cut[1]] or cuts[:1]
        codes = [open_spill(self.folder / str(name))["codes"][a:b].copy() for name, a, b in cuts]
        return read_slices(self.folder, cuts), np.concatenate(codes)


def draw_samples(rows: Rows, task: Task, sizing: Sizing, most: int) -> Delayed:
    """At most that many. If there is only one and it has room, it holds every row."""
    count = max(1, min(most, task.labelled // sizing.sample_rows))
    share = sizing.sample_rows / task.labelled
    drawn = rows.reduce("sample", partial(_draw, task, sizing.scratch, count, share), _merge)
    return rows.runner.call(_samples, sizing.scratch, drawn)


def _samples(folder: Place, drawn: Drawn) -> Samples:
    return Samples(folder, *drawn)


def _draw(task: Task, folder: Place, count: int, share: float, block: Block, codes: Array) -> Drawn:
    places = (chances(codes[:, 0], task.seed) / share).astype(np.int64)
    order = np.argsort(places, kind="stable")
    bounds, name = np.searchsorted(places[order], np.arange(count + 1)), int(codes[0, 0])
    order = order[: bounds[-1]]
    write_spill(folder / str(name), {"codes": codes[order], **block_parts(block[order])})
    return {name: bounds}, block_profile(block, codes[:, 1], task.outcome)


def _merge(*parts: Drawn) -> Drawn:
    bounds = {name: own for part, _ in parts for name, own in part.items()}
    return bounds, merge_profiles(*(profile for _, profile in parts))
