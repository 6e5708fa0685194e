"""A tree of planes, fitted to a sample, that shares space out into regions of equal population."""

from typing import NamedTuple

import numpy as np

from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.neighbors import partition

PILOT_ROWS = 2000


class RegionTree(NamedTuple):
    middles: Array
    directions: Array
    cuts: Array
    children: Array

    @property
    def regions(self) -> int:
        return len(self.cuts) + 1

    def regions_of(self, coordinates: Array) -> Array:
        return partition.descend(coordinates, *self)


def fit_tree(points: Array, regions: int) -> RegionTree:
    """Copies of one point cannot be parted, so there may be fewer regions than asked for."""
    middles, directions = np.zeros((2, max(0, regions - 1), points.shape[1]), points.dtype)
    cuts, children = np.zeros(len(middles), points.dtype), np.zeros((len(middles), 2), np.int64)
    nodes, leaves = 0, 0

    def grow(rows: Array, wanted: int) -> int:
        nonlocal nodes, leaves
        if wanted > 1 and len(rows) > 1:
            node, along = nodes, np.empty(len(rows), points.dtype)
            partition.find_plane(points, rows, PILOT_ROWS, middles[node], directions[node])
            partition.sides(points, rows, middles[node], directions[node], along)
            # Near the gap between the two means, but with a whole number of regions on each side.
            least = max(1, wanted // 4)
            share = np.clip(round(np.mean(along <= 0) * wanted), least, wanted - least) / wanted
            cut = np.quantile(along, share, method="lower")
            if cut == along.max():
                cut = along.max(initial=-np.inf, where=along < cut)
            if np.isfinite(cut):
                nodes, cuts[node], below = nodes + 1, cut, along <= cut
                lower = int(np.clip(round(below.mean() * wanted), 1, wanted - 1))
                children[node] = grow(rows[below], lower), grow(rows[~below], wanted - lower)
                return node
        leaves += 1
        return -leaves

    grow(np.arange(len(points)), regions)
    return RegionTree(middles[:nodes], directions[:nodes], cuts[:nodes], children[:nodes])
