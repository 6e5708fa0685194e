"""The pull of each row's neighbours, and their part of the Kullback-Leibler divergence."""

from typing import Any

import numpy as np

from dimred_dask.numerics.compiled import lean_kernel, with_bits
from dimred_dask.numerics.tsne.lanes import pull_in_plane, pull_in_space


@lean_kernel
def attract(
    offsets: Any, columns: Any, weights: Any, first: int, positions: Any, pulls: Any
) -> None:
    """Positions have 2 or 4 columns. The edges are those of the rows from `first` on."""
    for number in range(len(offsets) - 1):
        row, start, stop = np.uint64(first + number), offsets[number], offsets[number + 1]
        if positions.shape[1] == 2:
            pulls[row, 0], pulls[row, 1] = pull_in_plane(
                positions, row, columns, weights, start, stop
            )
        else:
            pulls[row, 0], pulls[row, 1], pulls[row, 2], _ = pull_in_space(
                positions, row, columns, weights, start, stop
            )


@lean_kernel
def edge_costs(
    offsets: Any, columns: Any, weights: Any, first: int, positions: Any, step: int
) -> tuple[float, float]:
    """The sums of w log(w (1 + distance²)) and of w, over the edges of every `step`-th row."""
    cost, mass = 0.0, 0.0
    for number in range(-first % step, len(offsets) - 1, step):
        for entry in range(offsets[number], offsets[number + 1]):
            weight, denominator = with_bits(np.uint32(weights[entry] << 16)), 1.0
            for axis in range(positions.shape[1]):
                gap = positions[first + number, axis] - positions[columns[entry], axis]
                denominator += gap * gap
            if weight > 0:
                cost, mass = cost + weight * np.log(weight * denominator), mass + weight
    return cost, mass
