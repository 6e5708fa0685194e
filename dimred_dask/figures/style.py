"""What the pictures share."""

from pathlib import Path

from matplotlib.figure import Figure

from dimred_dask.storage.arrays import Array, open_node

# Okabe and Ito's colours and three of Paul Tol's, which colour-blind readers can tell apart.
COLOURS = (
    *("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000"),
    *("#882255", "#999933", "#BBBBBB"),
)


def read(path: Path) -> Array:
    return open_node(path)[...]


def save_beside(figure: Figure, result: Path) -> Path:
    path = result.with_suffix(".png")
    figure.savefig(path, dpi=130)
    return path
