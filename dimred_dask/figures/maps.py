"""Pictures of small maps. Each is saved as a PNG beside its result."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dimred_dask.figures.style import COLOURS, read, save_beside


def draw_map(result: Path, title: str) -> Path:
    """Each class is named where most of it lies. A map's axes mean nothing, so none are drawn."""
    embedding, labels = read(result / "embedding"), read(result / "labels")
    figure = Figure(figsize=(7, 6.4), layout="constrained")
    plane: Any = figure.add_subplot(title=title, aspect="equal")
    size = np.clip(20_000 / len(labels), 0.5, 20)
    plate = {"boxstyle": "round", "facecolor": "white", "alpha": 0.8, "linewidth": 0}
    for number, name in enumerate(np.unique(labels)):
        points = embedding[labels == name, :2]
        plane.scatter(*points.T, s=size, color=COLOURS[number % len(COLOURS)], linewidths=0)
        middle = np.median(points, axis=0)
        plane.text(*middle, str(name), ha="center", va="center", bbox=plate, parse_math=False)
    plane.set_axis_off()
    return save_beside(figure, result)


def draw_unrolled(source: Path, result: Path, title: str) -> Path:
    """A rolled sheet beside its embedding, both coloured by the input's labels."""
    points, embedding = read(source / "X"), read(result / "embedding")
    style = {"c": read(source / "labels"), "cmap": "viridis", "s": 6, "linewidths": 0}
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    space: Any = figure.add_subplot(1, 2, 1, projection="3d", title=title, elev=12, azim=-78)
    space.scatter(*points.T, depthshade=False, **style)
    space.set(xlabel="x", ylabel="y", zlabel="z")
    plane: Any = figure.add_subplot(
        1, 2, 2, title="Unrolled by LLE", xlabel="axis 1", ylabel="axis 2"
    )
    plane.spines[["top", "right"]].set_visible(False)
    figure.colorbar(plane.scatter(*embedding.T, **style), label="angle along the roll")
    return save_beside(figure, result)
