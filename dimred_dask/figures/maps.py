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
