"""Repulsion in the plane, from the potential of all points on a mesh.

The push on a point is minus half the slope of the sum of 1 / (1 + distance²), so one convolution
gives both the forces and the normaliser.
"""

import math
from typing import Any

import numpy as np
from scipy import fft

from dimred_dask.numerics.blocks import Array, spans
from dimred_dask.numerics.compiled import LANES, lean_kernel
from dimred_dask.numerics.crew import Crew
from dimred_dask.numerics.tsne.lanes import SPLINE, TAPS, add_charge, field_at

SPACING = 0.5
MARGIN = 14  # spare nodes: for the taps, and for ringing where the periodic kernel folds back
GRAIN = 16  # lines are transformed in multiples of this, so SIMD treats every one alike
LEAST_NODES, MOST_NODES = 48, 4096
COLUMN_VALUES = 1 << 15  # of a tile of columns that is convolved in cache
SPAN_ROWS = 1 << 14
NODE_BYTES = 48


def most_nodes(rows: int) -> int:
    """Along one side. A map that outgrows them gets a coarser mesh."""
    return _good_size(min(256 + 1.25 * math.sqrt(rows), MOST_NODES))


def _good_size(nodes: float) -> int:
    return GRAIN * fft.next_fast_len(math.ceil(nodes / GRAIN), real=True)


class Mesh:
    def __init__(self, rows: int, crew: Crew) -> None:
        self.crew, self.most, self.size, self.spacing = crew, most_nodes(rows), 0, 0.0

    def repel(self, positions: Array, low: Array, high: Array, pushes: Array) -> float:
        """Fills in each point's sum of (own - other) / (1 + distance²)². Returns the normaliser."""
        self._cover(float((high - low).max()))
        size, nodes, waves, crew = self.size, self.nodes, self.waves, self.crew
        frame = (*low, np.float32(1 / self.spacing))

        def spread(stripe: slice) -> None:
            nodes[stripe] = 0
            _spread(positions, *frame, stripe.start, stripe.stop, nodes)
            waves[stripe, : size + 1] = fft.rfft(nodes[stripe], 2 * size)

        def convolve(tile: slice) -> None:
            both = fft.fft(waves[:, tile].T, 2 * size)
            both *= self.spectrum[tile]
            waves[:, tile] = fft.ifft(both, overwrite_x=True)[:, :size].T

        def restore(stripe: slice) -> None:
            nodes[stripe] = fft.irfft(waves[stripe, : size + 1])[:, :size]

        stripes = list(spans(size, GRAIN * -(-size // (GRAIN * crew.threads))))
        crew.each(spread, stripes)
        crew.each(convolve, spans(size + 1, GRAIN * max(1, COLUMN_VALUES // (GRAIN * size))))
        crew.each(restore, stripes)
        rows = len(positions)
        sums = crew.each(
            lambda span: _gather(positions[span], *frame, nodes, pushes[span]),
            spans(rows, SPAN_ROWS),
        )
        return sum(sums) + self.floor * rows**2 - rows

    def _cover(self, width: float) -> None:
        """Sizes and spacings come in steps, so a spectrum serves many iterations."""
        size = min(_good_size(max(width / SPACING + MARGIN, LEAST_NODES)), self.most)
        spacing = SPACING
        if size in (LEAST_NODES, self.most):
            needed = max(width, 1e-12) / (size - MARGIN)
            spacing *= 2 ** (math.ceil(8 * math.log2(needed / SPACING)) / 8)
        if size != self.size:
            self.nodes = np.empty((size, size), np.float32)
            self.waves = np.empty((size, size + LANES), np.complex64)
        if (size, spacing) != (self.size, self.spacing):
            self.size, self.spacing = size, spacing
            # While the map is small the kernel is nearly constant, and float32 would lose the rest.
            self.floor = 1 / (1 + (size * spacing) ** 2)
            self.spectrum = _spectrum(size, spacing, self.floor)


def _spectrum(size: int, spacing: float, floor: float) -> Array:
    """The kernel's, less `floor`, with the blur of spreading and of gathering divided out."""
    steps = np.arange(size + 1)
    squares = (steps * spacing) ** 2
    quarter = fft.dctn(1 / (1 + squares + squares[:, None]) - floor, 1, overwrite_x=True)
    blur = np.cos(np.pi / size * np.outer(steps, np.arange(LANES) - (TAPS // 2 - 1))) @ SPLINE[0]
    quarter /= blur**2
    quarter /= blur[:, None] ** 2
    return np.concatenate([quarter, quarter[:, -2:0:-1]], axis=1, dtype=np.float32)


@lean_kernel
def _spread(
    positions: Any, top: Any, left: Any, scale: Any, start: int, stop: int, nodes: Any
) -> None:
    """Each node adds its charges in the order of the points, however the rows are shared out."""
    for point in range(np.uint64(len(positions))):
        down = (positions[point, 0] - top) * scale
        row = np.int32(down)
        if start - TAPS < row < stop:
            across = (positions[point, 1] - left) * scale
            column = np.int32(across)
            down, across = down - np.float32(row), across - np.float32(column)
            add_charge(nodes, row, column, down, across, start, stop)


@lean_kernel
def _gather(positions: Any, top: Any, left: Any, scale: Any, nodes: Any, pushes: Any) -> float:
    total, factor = 0.0, np.float32(-0.5) * scale
    for point in range(np.uint64(len(positions))):
        down, across = (positions[point, 0] - top) * scale, (positions[point, 1] - left) * scale
        row, column = np.int32(down), np.int32(across)
        potential, first, second = field_at(
            nodes, row, column, down - np.float32(row), across - np.float32(column)
        )
        pushes[point, 0], pushes[point, 1] = factor * first, factor * second
        total += potential
    return total
