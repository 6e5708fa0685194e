"""Repulsion by a Barnes-Hut tree, for small maps and for one or three dimensions.

The tree is balanced and implicit: node 1 is the root, and node i has the children 2i and 2i + 1.
Nearby points walk it as a group, and then sum over one shared list with SIMD.
"""

import math
from typing import Any

import numpy as np

from dimred_dask.numerics.blocks import Array, spans
from dimred_dask.numerics.compiled import lean_kernel, summing_kernel
from dimred_dask.numerics.crew import Crew
from dimred_dask.numerics.neighbors.partition import select

LEAF_ROWS, GROUP_LEVELS = 8, 2  # a group is a node so many levels above the leaves
# By dimensions: a node acts as one point if its radius is less than this share of its distance.
# On a line the pushes from both sides nearly cancel, so each must be more precise.
OPENINGS = {1: 0.15, 2: 0.4, 3: 0.5}
FLAT = 0.4  # the kernel is smooth, so no distance counts as less than this
EXACT_ROWS = 600
SORTED_EVERY = 10  # iterations; between them the nodes only follow their points
TASK_GROUPS = 32
LIST_LENGTH = 1024


class Tree:
    def __init__(self, rows: int, dimensions: int, crew: Crew) -> None:
        self.crew, self.calls, self.order = crew, 0, np.arange(rows)
        self.opening = np.float32(OPENINGS[dimensions] * (rows > EXACT_ROWS))
        self.leaves = 1 << max(GROUP_LEVELS, math.ceil(math.log2(rows / LEAF_ROWS)))
        levels = [1 << level for level in range(self.leaves.bit_length())]
        starts = np.concatenate([[0], *(np.arange(size) * rows // size for size in levels)])
        stops = np.concatenate([[0], *(np.arange(1, size + 1) * rows // size for size in levels)])
        self.bounds = np.column_stack([starts, stops])
        self.points = np.zeros((rows, 3), np.float32)
        self.balls = np.zeros((len(starts), 4), np.float32)  # centre and radius

    def repel(self, positions: Array, low: Array, high: Array, pushes: Array) -> float:
        """As `Mesh.repel`."""
        width = min(3, positions.shape[1])
        if self.calls % SORTED_EVERY == 0:
            along = np.empty(len(positions), np.float32)
            _sort(positions, self.bounds[1 : self.leaves], self.order, along)
        self.calls += 1
        self.points[:, :width] = np.take(positions, self.order, axis=0)[:, :width]
        _fit_balls(self.points, self.bounds, self.balls)
        sums, first = np.zeros((len(positions), 4), np.float32), self.leaves >> GROUP_LEVELS

        def push(groups: slice) -> None:
            sources = np.empty((4, LIST_LENGTH + LEAF_ROWS), np.float32)
            tree = (self.points, self.bounds, self.balls, self.opening)
            _push_groups(*tree, first + groups.start, first + groups.stop, sources, sums)

        self.crew.each(push, spans(first, TASK_GROUPS))
        pushes[self.order, :width] = sums[:, :width]
        return float(sums[:, 3].sum(dtype=np.float64)) - len(positions)


@lean_kernel
def _sort(positions: Any, bounds: Any, order: Any, along: Any) -> None:
    """Halve each inner node's points along their longest side."""
    for node in range(len(bounds)):
        rows, longest, length = order[bounds[node, 0] : bounds[node, 1]], 0, -1.0
        for axis in range(positions.shape[1]):
            low, high = np.inf, -np.inf
            for row in rows:
                low, high = min(low, positions[row, axis]), max(high, positions[row, axis])
            if high - low > length:
                longest, length = axis, high - low
        for place, row in enumerate(rows):
            along[place] = positions[row, longest]
        select(along, rows, len(rows) // 2)


@summing_kernel
def _fit_balls(points: Any, bounds: Any, balls: Any) -> None:
    for node in range(1, len(bounds)):
        start, stop = np.uint64(bounds[node, 0]), np.uint64(bounds[node, 1])
        x = y = z = 0.0
        for row in range(start, stop):
            x, y, z = x + points[row, 0], y + points[row, 1], z + points[row, 2]
        count = max(1, bounds[node, 1] - bounds[node, 0])
        x, y, z, square = x / count, y / count, z / count, 0.0
        for row in range(start, stop):
            gap = (points[row, 0] - x) ** 2 + (points[row, 1] - y) ** 2 + (points[row, 2] - z) ** 2
            square = max(square, gap)
        balls[node, 0], balls[node, 1], balls[node, 2], balls[node, 3] = x, y, z, np.sqrt(square)


@lean_kernel
def _push_groups(
    points: Any,
    bounds: Any,
    balls: Any,
    opening: Any,
    first: int,
    stop: int,
    sources: Any,
    sums: Any,
) -> None:
    for group in range(first, stop):
        node, count = 1, 0
        while node:
            square = np.float32(0)
            for axis in range(3):
                square += (balls[node, axis] - balls[group, axis]) ** 2
            gap = max(np.sqrt(square) - balls[group, 3], np.float32(0))
            if balls[node, 3] ** 2 < opening**2 * (gap * gap + np.float32(FLAT**2)):
                for axis in range(3):
                    sources[axis, count] = balls[node, axis]
                sources[3, count], count = bounds[node, 1] - bounds[node, 0], count + 1
            elif 2 * node < len(bounds):
                node *= 2
                continue
            else:
                for row in range(bounds[node, 0], bounds[node, 1]):
                    for axis in range(3):
                        sources[axis, count] = points[row, axis]
                    sources[3, count], count = 1, count + 1
            while node & 1:
                node >>= 1
            node += node > 0
            if count >= LIST_LENGTH or not node:
                _push(points, bounds[group, 0], bounds[group, 1], sources, count, sums)
                count = 0


@summing_kernel
def _push(points: Any, start: int, stop: int, sources: Any, count: int, sums: Any) -> None:
    xs, ys, zs, masses = sources[0], sources[1], sources[2], sources[3]
    for row in range(start, stop):
        own_x, own_y, own_z = points[row, 0], points[row, 1], points[row, 2]
        along_x = along_y = along_z = total = np.float32(0)
        for source in range(np.uint64(count)):
            x, y, z = own_x - xs[source], own_y - ys[source], own_z - zs[source]
            near = np.float32(1) / (np.float32(1) + x * x + y * y + z * z)
            share = masses[source] * near
            force, total = share * near, total + share
            along_x, along_y, along_z = (
                along_x + force * x,
                along_y + force * y,
                along_z + force * z,
            )
        sums[row, 0] += along_x
        sums[row, 1] += along_y
        sums[row, 2] += along_z
        sums[row, 3] += total
