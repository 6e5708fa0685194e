"""From neighbours' distances to symmetric affinities, packed for the layout.

The affinity of two rows is the mean of p(j|i) and p(i|j), so a row's add up to about 1.
"""

from typing import Any, NamedTuple

import numpy as np

from dimred_dask.numerics.blocks import Array, spans
from dimred_dask.numerics.compiled import LANES, lean_kernel, with_bits

TILE_VALUES = 1 << 16
ENTROPY_TOLERANCE, MOST_STEPS = 1e-4, 60
MOST_LOG_PRECISION = 40
LEAST_WEIGHT = 1e-12
WEAK_SHARE = 0.12  # of a row's mass; at 0.2, a layout that sums it seldom starts to shake
# Weights are graded by their leading bits, in quarters of an octave from 2^-16 to above 1.
GRADES, GRADE_SHIFT, FIRST_GRADE = 66, 21, 4 * (127 - 16)
EDGE_BYTES = 6


class Edges(NamedTuple):
    """Like CSR. Each row is padded to a multiple of LANES, with weights of 0."""

    offsets: Array
    columns: Array
    weights: Array  # the upper halves of float32


class Band(NamedTuple):
    """The affinities of a run of rows."""

    first: int
    masses: Array  # each row's sum
    strong: Edges
    weak: Edges


def conditional(squares: Array, perplexity: float) -> Array:
    """Gaussian weights with this perplexity, from rising squared distances.

    An infinite distance marks an entry that is no neighbour; it gets 0, and may come anywhere.
    """
    weights = np.empty(squares.shape, np.float32)
    for tile in spans(len(squares), max(1, TILE_VALUES // squares.shape[1])):
        weights[tile] = _conditional(squares[tile], perplexity)
    return weights


def _conditional(squares: Array, perplexity: float) -> Array:
    """Newton's steps on the log of each row's precision, inside a shrinking bracket."""
    is_absent = np.isinf(squares)
    gaps = np.where(is_absent, 0, squares - np.nan_to_num(squares.min(axis=1, keepdims=True)))
    unit = gaps[:, min(int(perplexity), gaps.shape[1] - 1)]
    unit = np.where(unit > 0, unit, gaps.max(axis=1))
    gaps = np.minimum(gaps / np.where(unit > 0, unit, 1)[:, None], 1e15).astype(np.float32)
    weights, rows = np.empty_like(gaps), np.arange(len(gaps))
    low, high = np.full((2, len(gaps)), [[-MOST_LOG_PRECISION], [MOST_LOG_PRECISION]], np.float32)
    guess = np.full(len(gaps), 1.4, np.float32)
    for step in range(MOST_STEPS):
        powers = np.minimum(gaps * np.exp(guess)[:, None], 60)
        shares = np.exp(-powers)
        shares[is_absent] = 0
        total = np.maximum(shares.sum(axis=1), 1)
        moments = shares * powers
        mean = moments.sum(axis=1) / total
        variance = np.einsum("ij,ij->i", moments, powers) / total - mean * mean
        excess = np.log(total) + mean - np.float32(np.log(perplexity))
        low, high = np.where(excess > 0, guess, low), np.where(excess > 0, high, guess)
        is_done = (np.abs(excess) < ENTROPY_TOLERANCE) | (high - low < 1e-4)
        is_done |= step == MOST_STEPS - 1
        guess = guess + np.clip(excess / np.maximum(variance, 1e-12), -4, 4)
        guess = np.where((low < guess) & (guess < high), guess, (low + high) / 2)
        if is_done.any():
            weights[rows[is_done]] = shares[is_done] / total[is_done, None]
            rows, gaps, is_absent, low, high, guess = (
                each[~is_done] for each in (rows, gaps, is_absent, low, high, guess)
            )
        if not len(rows):
            break
    return weights


class BandBuilder:
    """Collects the edges that leave or enter a run of rows, and joins the two directions."""

    def __init__(self, first: int, degrees: Array, rows: int) -> None:
        """`degrees` counts both directions. `rows` is the number in all bands."""
        self.first, self.rows = first, rows
        self.starts = np.concatenate([[0], np.cumsum(degrees, dtype=np.int64)])
        self.stops = self.starts[:-1].copy()
        self.pairs = np.empty((self.starts[-1], 2), np.uint32)

    def add(self, chosen: Array, sources: Array, targets: Array, weights: Array) -> None:
        _add(chosen, sources, targets, weights.view(np.uint32), self.first, self.stops, self.pairs)

    def finish(self) -> Band:
        rows = (self.starts, self.stops, self.pairs, self.pairs.view(np.float32))
        _join(*rows, np.zeros(self.rows, np.float32))
        masses, least = np.empty((2, len(self.stops)), np.float32)
        counts = np.zeros((2, len(self.starts)), np.int64)
        _grade(*rows, np.empty((GRADES, 2)), WEAK_SHARE, masses, least, counts)
        strong, weak = (
            Edges(offsets, np.empty(offsets[-1], np.uint32), np.empty(offsets[-1], np.uint16))
            for offsets in np.cumsum(-(-counts // LANES) * LANES, axis=1)
        )
        for edges, is_strong in ((strong, True), (weak, False)):
            _pack(*rows, self.first, least, is_strong, *edges)
        return Band(self.first, masses, strong, weak)


@lean_kernel
def _add(
    chosen: Any, sources: Any, targets: Any, weights: Any, first: int, stops: Any, pairs: Any
) -> None:
    for row in chosen:
        source = np.int64(sources[row]) - first
        for rank, target in enumerate(targets[row]):
            for owner, other in ((source, target), (np.int64(target) - first, sources[row])):
                if 0 <= owner < len(stops):
                    pairs[stops[owner], 0], pairs[stops[owner], 1] = other, weights[row, rank]
                    stops[owner] += 1


@lean_kernel
def _join(starts: Any, stops: Any, pairs: Any, values: Any, sums: Any) -> None:
    """In place. `sums` is all zeros before and after."""
    for row in range(len(stops)):
        end, stop = np.uint64(starts[row]), np.uint64(stops[row])
        for entry in range(end, stop):
            sums[pairs[entry, 0]] += values[entry, 1]
        for entry in range(end, stop):
            other = pairs[entry, 0]
            weight, sums[other] = sums[other] * np.float32(0.5), 0
            pairs[end, 0], values[end, 1] = other, weight
            end += np.uint64(weight > LEAST_WEIGHT)
        stops[row] = end


@lean_kernel
def _grade(
    starts: Any,
    stops: Any,
    pairs: Any,
    values: Any,
    tally: Any,
    share: float,
    masses: Any,
    least: Any,
    counts: Any,
) -> None:
    """Find a row's least strong weight, so that the weaker hold at most `share` of its mass."""
    for row in range(len(stops)):
        for grade in range(GRADES):
            tally[grade, 0] = tally[grade, 1] = 0
        mass = 0.0
        for entry in range(np.uint64(starts[row]), np.uint64(stops[row])):
            grade = max(int(pairs[entry, 1] >> GRADE_SHIFT) - FIRST_GRADE, 0)
            tally[grade, 0] += values[entry, 1]
            tally[grade, 1] += 1
            mass += values[entry, 1]
        grade, weak, room = 0, 0, share * mass
        while grade < GRADES - 1 and tally[grade, 0] <= room:
            grade, weak, room = grade + 1, weak + int(tally[grade, 1]), room - tally[grade, 0]
        masses[row] = mass
        least[row] = with_bits(np.uint32((grade + FIRST_GRADE) << GRADE_SHIFT)) if grade else 0
        counts[0, row + 1], counts[1, row + 1] = stops[row] - starts[row] - weak, weak


@lean_kernel
def _pack(
    starts: Any,
    stops: Any,
    pairs: Any,
    values: Any,
    first: int,
    least: Any,
    is_strong: bool,
    offsets: Any,
    columns: Any,
    weights: Any,
) -> None:
    for row in range(len(stops)):
        place, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        for entry in range(np.uint64(starts[row]), np.uint64(stops[row])):
            if place == end:
                break
            columns[place] = pairs[entry, 0]
            weights[place] = (pairs[entry, 1] + 0x8000) >> 16
            place += np.uint64((values[entry, 1] >= least[row]) == is_strong)
        for padding in range(place, end):
            columns[padding], weights[padding] = first + row, 0
