"""The passes over an embedding and its input that the measures need."""

from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from dask.delayed import Delayed

from dimred_dask.errors import TooLittleError
from dimred_dask.methods.base import Model
from dimred_dask.methods.rows import Rows, stack
from dimred_dask.numerics.blocks import Array, Block, dense
from dimred_dask.numerics.lengths import on_sphere
from dimred_dask.numerics.products import add
from dimred_dask.quality import distances, measures
from dimred_dask.quality.distances import Nearest, Probes
from dimred_dask.quality.measures import Measure

NEIGHBORS = 10


def gather(rows: Rows, numbers: Array) -> Delayed:
    """Those of the rising `numbers` that take part, and their rows."""
    return rows.numbered().reduce("sample", partial(_pick, numbers), stack)


def judge(
    source: Rows,
    embedding: Rows,
    labels: Rows | None,
    drawn: Array,
    total: int,
    is_cosine: bool,
    model: Delayed | None,
) -> dict[str, Any]:
    """`total` rows take part. With a `model`, it reconstructs."""
    runner, count = source.runner, min(NEIGHBORS, (total - 1) // 2)
    source, embedding = source.with_means_filled().numbered(), embedding.numbered()
    coded = gather(embedding, drawn)
    numbers = runner.fetch(itemgetter(0), coded)
    if count < 1 or len(numbers) < 3:
        raise TooLittleError("Too few rows are complete to judge an embedding by.")
    places = runner.call(_probes, False, coded)
    merge = partial(distances.merge_nearest, count)
    nearest = embedding.reduce("search the embedding", partial(_nearest, count), merge, places)

    sampled = gather(source, numbers)
    probes = runner.call(_probes, is_cosine, sampled)
    squares = source.reduce("measure", partial(_squares, is_cosine), add, probes, nearest)
    nearer = source.reduce("rank in the input", partial(_nearer, is_cosine), add, probes, squares)
    values = runner.fetch(_values, total, nearer, probes, places, sampled, coded, model)
    if labels is not None:
        found = runner.fetch(Nearest._make, nearest).numbers
        known, names = runner.fetch(tuple, gather(labels, np.union1d(numbers, found)))
        own, others = (names[np.searchsorted(known, each), 0] for each in (numbers, found))
        is_measured = names.dtype.kind == "f" and (np.nan_to_num(names) % 1).any()
        is_measured |= len(np.unique(own)) > max(100, len(own) / 2)
        values["label_accuracy"] = None if is_measured else measures.label_hits(own, others)
    judged: dict[str, Any] = {"rows": total, "sampled_rows": len(numbers), "neighbors": count}
    for name, each in values.items():
        if each is not None and len(each):
            judged[name], judged[f"{name}_standard_error"] = Measure.of(each, len(numbers) / total)
    return judged


def _pick(wanted: Array, block: Block, numbers: Array) -> tuple[Array, Block]:
    places = np.flatnonzero(np.isin(numbers, wanted))
    return numbers[places], block[places]


def _compared(is_cosine: bool, block: Block) -> Block:
    return on_sphere(block.astype(np.float64)) if is_cosine else block


def _probes(is_cosine: bool, picked: tuple[Array, Block]) -> Probes:
    return Probes.of(picked[0], _compared(is_cosine, picked[1]))


def _nearest(count: int, block: Block, numbers: Array, probes: Probes) -> Nearest:
    return distances.nearest_in(block, numbers, probes, count)


def _squares(
    is_cosine: bool, block: Block, numbers: Array, probes: Probes, nearest: Nearest
) -> Array:
    return distances.squares_to(_compared(is_cosine, block), numbers, probes, nearest.numbers)


def _nearer(is_cosine: bool, block: Block, numbers: Array, probes: Probes, squares: Array) -> Array:
    return distances.count_nearer(_compared(is_cosine, block), numbers, probes, squares)


def _values(
    total: int,
    nearer: Array,
    probes: Probes,
    places: Probes,
    sampled: tuple[Array, Block],
    coded: tuple[Array, Block],
    model: Model | None,
) -> dict[str, Array | None]:
    """For each sampled row."""
    ranks = measures.ranks_from(nearer)
    values = {
        "neighbors_preserved": measures.preserved(ranks),
        "trustworthiness": measures.trustworthiness(ranks, total),
        "distance_correlation": measures.distance_correlation(probes.rows, places.rows),
    }
    if model is not None:
        rebuilt = model.reconstruct(coded[1])["X"].astype(np.float64)  # type: ignore[attr-defined]
        values["reconstruction_error"] = np.mean((rebuilt - dense(sampled[1])) ** 2, axis=1)
    return values
