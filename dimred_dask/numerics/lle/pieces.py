"""A neighbour graph's separate pieces, its closed classes, and how pieces share one map.

A closed class is a set of rows that lists nothing outside itself. Each gives I - W a null vector,
so a piece with several would be embedded by which class a row leans to, not by where it lies.
"""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dimred_dask.numerics.blocks import Array

GAP = 0.1  # between pieces, as a share of their width
RETURNED_A_NEIGHBOUR = 3


def find_pieces(graph: Any) -> Array:
    """Each row's piece, numbered from the largest; among equals, by their first rows."""
    labels = connected_components(graph, connection="weak")[1]
    _, firsts, sizes = np.unique(labels, return_index=True, return_counts=True)
    return np.argsort(np.lexsort((firsts, -sizes))).astype(np.int32)[labels]


def closed_classes(graph: Any) -> tuple[Array, Array]:
    """Each row's strongly connected class, and for each class whether it is closed."""
    count, classes = connected_components(graph, connection="strong")
    is_closed = np.ones(count, bool)
    if count > 1:
        sources = np.repeat(classes, np.diff(graph.indptr))
        is_closed[sources[sources != classes[graph.indices]]] = False
    return classes, is_closed


def opened(distances: Any) -> Any:
    """A piece's graph in which rows also list those that list them, until one class is closed.

    A hub returns only so many edges at a time: first those from other classes, nearest first.
    """
    graph, most = distances, RETURNED_A_NEIGHBOUR * int(np.diff(distances.indptr).max())
    while True:
        classes, is_closed = closed_classes(graph)
        if is_closed.sum() == 1 and graph is not distances:
            return graph
        edges = sparse.coo_array(graph.T - graph.T.multiply(graph.astype(bool)))
        edges.eliminate_zeros()
        order = np.lexsort((edges.data, classes[edges.row] == classes[edges.col], edges.row))
        rows = edges.row[order]
        kept = order[np.arange(len(rows)) - np.searchsorted(rows, rows) < most]
        ends = edges.row[kept], edges.col[kept]
        graph = graph + sparse.csr_array((edges.data[kept], ends), graph.shape)


def arrange(embeddings: list[Array]) -> Array:
    """The pieces side by side in rows, largest first, at a common density. Their unit-length axes
    become axes of the whole. Returns their rows one after another."""
    total, dimensions = sum(map(len, embeddings)), embeddings[0].shape[1]
    if len(embeddings) == 1:
        return embeddings[0]
    plane = min(2, dimensions)
    scaled = [each * len(each) ** (0.5 + 1 / dimensions) for each in embeddings]
    sides = np.array([np.ptp(each[:, :plane], axis=0) for each in scaled])
    gaps = GAP * sides.max(axis=1, keepdims=True)
    sides += 2 * gaps
    line = np.sqrt(2 * sides.prod(axis=1).sum()) if plane == 2 else np.inf
    corner, tallest = np.zeros(2), 0.0
    for each, side, gap in zip(scaled, sides, gaps, strict=True):
        if corner[0] + side[0] / 2 > line:
            corner, tallest = np.array([0, corner[1] + tallest]), 0.0
        each[:, :plane] += corner[:plane] + gap - each[:, :plane].min(axis=0)
        corner[0], tallest = corner[0] + side[0], max(tallest, side[-1])
    whole = np.concatenate(scaled)
    whole -= whole.sum(axis=0) / total
    return whole * (np.sqrt(dimensions) / np.linalg.norm(whole))
