"""The benchmark's data sets. Each is built once, with plain Zarr defaults, and kept on disk."""

import gzip
import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from scipy import sparse

import language

DATA = Path(os.environ.get("DIMRED_BENCHMARK_DATA", Path(__file__).parent / "data"))
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
CHUNK_ROWS = 10_000


def fashion_mnist() -> tuple[np.ndarray, np.ndarray]:
    """All 70,000 images and their classes."""
    if not FASHION_MNIST.is_dir():
        sys.exit(
            f"{FASHION_MNIST} is missing. Install Debian's dataset-fashion-mnist, "
            "or set FASHION_MNIST to a folder with the four .gz files."
        )

    def read(name: str, header: int) -> np.ndarray:
        files = [FASHION_MNIST / f"{part}-{name}-ubyte.gz" for part in ("train", "t10k")]
        return np.concatenate(
            [np.frombuffer(gzip.decompress(f.read_bytes()), np.uint8, offset=header) for f in files]
        )

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def write_fashion(group: zarr.Group, copies: int) -> None:
    """Copies shifted by up to two pixels, shuffled together. The first copy is not shifted."""
    images, labels = fashion_mnist()
    rng = np.random.default_rng(0)
    shifts = [(0, 0), *rng.permutation([(y, x) for y in range(5) for x in range(5)]) - 2]
    shifts = np.array(list(dict.fromkeys(map(tuple, shifts))))
    rows = copies * len(images)
    order = rng.permutation(rows) if copies > 1 else np.arange(rows)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(images, ((0, 0), (2, 2), (2, 2))), (28, 28), axis=(1, 2)
    )
    table = group.create_array("X", shape=(rows, 784), chunks=(CHUNK_ROWS, 784), dtype="f4")
    for start in range(0, rows, CHUNK_ROWS):
        copy, image = np.divmod(order[start : start + CHUNK_ROWS], len(images))
        down, right = shifts[copy].T + 2
        pixels = windows[image, down, right].reshape(-1, 784)
        table[start : start + CHUNK_ROWS] = pixels.astype("f4") / 255
    group.create_array("labels", data=labels[order % len(images)], chunks=(10 * CHUNK_ROWS,))


def write_repeated(group: zarr.Group, name: str, times: int) -> None:
    """Another workload over and over, as hard links to its chunks."""
    source = zarr.open_array(workload(name) / "X", mode="r")
    (rows, columns), chunks = source.shape, source.cdata_shape[0]
    group.create_array("X", shape=(times * rows, columns), chunks=source.chunks, dtype=source.dtype)
    for chunk in range(times * chunks):
        link = Path(group.store.root) / f"X/c/{chunk}/0"
        link.parent.mkdir(parents=True)
        link.hardlink_to(workload(name) / f"X/c/{chunk % chunks}/0")


def write_projection(group: zarr.Group, name: str, count: int) -> None:
    """Another workload on its top principal axes."""
    from sklearn.decomposition import PCA

    rows = zarr.open_array(workload(name) / "X", mode="r")[...]
    embedding = PCA(count, svd_solver="covariance_eigh", copy=False).fit_transform(rows)
    group.create_array("X", data=embedding, chunks=(CHUNK_ROWS, count))
    group.create_array("labels", data=zarr.open_array(workload(name) / "labels", mode="r")[...])


def write_points(group: zarr.Group, rows: int, columns: int, clusters: int, hidden: int) -> None:
    """Clusters of unequal width, each in `hidden` directions of its own, plus a little noise."""
    rng = np.random.default_rng(3)
    values = 0.1 * rng.standard_normal((rows, columns), dtype="f4")
    for members in np.array_split(rng.permutation(rows), clusters):
        sheet = rng.standard_normal((hidden, columns)) * rng.uniform(0.3, 1) / hidden**0.5
        values[members] += rng.standard_normal((len(members), hidden)) @ sheet + rng.normal(
            0, 0.5, columns
        )
    group.create_array("X", data=values, chunks=(CHUNK_ROWS, columns))


def write_topics(group: zarr.Group, rows: int, columns: int) -> None:
    """Unit rows from a random network, fed with 1,000 topics of very unequal size."""
    rng = np.random.default_rng(5)
    shares = 1 / np.arange(5, 1005)
    topics = rng.choice(1000, rows, p=shares / shares.sum())
    values = rng.standard_normal((1000, 24))[topics] + 0.6 * rng.standard_normal((rows, 24))
    for width in (256, columns):
        values = np.tanh(values @ rng.standard_normal((values.shape[1], width)) / 4)
    write_unit_rows(group, values)


def write_unit_rows(group: zarr.Group, values: np.ndarray) -> None:
    values = values / np.linalg.norm(values, axis=1, keepdims=True)
    group.create_array("X", data=values.astype("f4"), chunks=(CHUNK_ROWS, values.shape[1]))


def write_cell_types(group: zarr.Group, rows: int, columns: int) -> None:
    """Like the principal components of single cells: 30 types on curved paths, in noise."""
    rng = np.random.default_rng(6)
    types = rng.choice(30, rows, p=rng.dirichlet(np.ones(30)))
    falling = 6 / np.arange(1, columns + 1) ** 0.7
    values, age = rng.standard_normal((rows, columns)) * (0.4 + falling / 6), rng.random((rows, 1))
    for power in range(3):
        values += age**power * (rng.standard_normal((30, columns)) * falling)[types]
    group.create_array("X", data=values.astype("f4"), chunks=(CHUNK_ROWS, columns))
    group.create_array("labels", data=types)


def write_rearranged(
    group: zarr.Group, name: str, dtype: str = "f4", rows: str = "", **layout: tuple[int, int]
) -> None:
    """Another workload in another type, order or layout."""
    values, labels = (zarr.open_array(workload(name) / part)[...] for part in ("X", "labels"))
    if dtype == "u1":
        values = np.clip(values * 12 + 128, 0, 255)
    order = {
        "": slice(None),
        "sorted": np.argsort(labels, kind="stable"),
        "repeated": np.random.default_rng(10).zipf(1.1, len(labels)) % (len(labels) // 20),
    }[rows]
    layout.setdefault("chunks", (CHUNK_ROWS, values.shape[1]))
    group.create_array("X", data=values[order].astype(dtype), **layout)
    group.create_array("labels", data=labels[order])


def write_scales(group: zarr.Group, rows: int, columns: int) -> None:
    """Very uneven density: the rows' lengths span nine decades."""
    rng = np.random.default_rng(7)
    values = rng.standard_normal((rows, columns)) * 10 ** rng.uniform(-6, 3, (rows, 1))
    group.create_array("X", data=values.astype("f4"), chunks=(CHUNK_ROWS, columns))


def write_s_curve(group: zarr.Group, rows: int) -> None:
    from sklearn.datasets import make_s_curve

    group.create_array("X", data=make_s_curve(rows, random_state=0)[0], chunks=(100_000, 3))


def write_head(group: zarr.Group, name: str, rows: int) -> None:
    values = zarr.open_array(workload(name) / "X", mode="r")[:rows]
    group.create_array("X", data=values, chunks=(CHUNK_ROWS, values.shape[1]))


def write_regression(group: zarr.Group, rows: int, columns: int, informative: int) -> None:
    rng = np.random.default_rng(8)
    values, weights = rng.standard_normal((rows, columns)), np.zeros(columns)
    weights[rng.choice(columns, informative, replace=False)] = np.linspace(0.2, 2, informative)
    group.create_array("X", data=values, chunks=(CHUNK_ROWS, columns))
    group.create_array("y", data=values @ weights + rng.standard_normal(rows))


def write_plane(group: zarr.Group, rows: int, classes: int) -> None:
    rng = np.random.default_rng(9)
    labels = rng.integers(classes, size=rows, dtype="u1")
    values = rng.normal(0, 10, (classes, 2)).astype("f4")[labels]
    values += rng.standard_normal((rows, 2), dtype="f4")
    group.create_array("X", data=values, chunks=(500_000, 2))
    group.create_array("labels", data=labels, chunks=(500_000,))


def write_uniform(group: zarr.Group, rows: int, columns: int) -> None:
    values = np.random.default_rng(4).random((rows, columns), dtype="f4")
    group.create_array("X", data=values, chunks=(CHUNK_ROWS, columns))


def write_shipped(group: zarr.Group, name: str) -> None:
    """One of the small data sets in scikit-learn."""
    from sklearn import datasets

    rows, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    group.create_array("X", data=rows)
    group.create_array("labels", data=labels)


def write_factors(group: zarr.Group, rows: int, columns: int, chunk_rows: int) -> None:
    """200 hidden factors of falling strength, plus noise."""
    rng = np.random.default_rng(1)
    strength = (1 / np.arange(1, 201) ** 0.5).astype("f4")
    factors = rng.standard_normal((200, columns), dtype="f4") * strength[:, None]
    table = group.create_array("X", shape=(rows, columns), chunks=(chunk_rows, columns), dtype="f4")
    for start in range(0, rows, chunk_rows):
        noise = rng.standard_normal((chunk_rows, columns), dtype="f4")
        table[start : start + chunk_rows] = (
            rng.standard_normal((chunk_rows, 200), dtype="f4") @ factors + noise
        )


def write_counts(group: zarr.Group, rows: int, columns: int, filled: float) -> None:
    """Log counts of 60 cell types with their own gene frequencies, as AnnData stores CSR."""
    rng = np.random.default_rng(2)
    rates = rng.lognormal(0, 0.8, columns) * rng.lognormal(0, 0.7, (60, columns))
    rates = (rates * filled / rates.mean()).astype("f4")
    blocks = []
    for _ in range(rows // 2000):
        chance = rates[rng.integers(60, size=2000)]
        block = sparse.csr_array(rng.random(chance.shape, dtype="f4") < chance, dtype="f4")
        block.data = np.log1p(rng.geometric(0.5, block.nnz)).astype("f4")
        blocks.append(block)
    write_csr(group, sparse.vstack(blocks, format="csr"))


def write_csr(group: zarr.Group, matrix) -> None:
    layout = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": matrix.shape}
    table = group.create_group("X", attributes=layout)
    for name in ("data", "indices", "indptr"):
        table.create_array(name, data=getattr(matrix, name), chunks=(1_000_000,))


LAYOUTS = {
    "float32": {},
    "uint8": {"dtype": "u1"},
    "float64": {"dtype": "f8"},
    "tiny-chunks": {"chunks": (50, 256)},
    "column-chunks": {"chunks": (400_000, 4)},
    "one-chunk": {"chunks": (400_000, 256)},
    "shards": {"chunks": (500, 256), "shards": (100_000, 256)},
}
ORDERS = ("sorted", "repeated")
WORKLOADS: dict[str, Callable[[zarr.Group], None]] = {
    "iris": lambda group: write_shipped(group, "iris"),
    "digits": lambda group: write_shipped(group, "digits"),
    "fashion": lambda group: write_fashion(group, 1),
    "fashion-60k": lambda group: write_head(group, "fashion", 60_000),
    "fashion-1m": lambda group: write_fashion(group, 15),
    "fashion-10m": lambda group: write_repeated(group, "fashion-1m", 10),
    "fashion-50": lambda group: write_projection(group, "fashion", 50),
    "fashion-1m-50": lambda group: write_projection(group, "fashion-1m", 50),
    "fashion-20k-50": lambda group: write_head(group, "fashion-50", 20_000),
    "s-curve": lambda group: write_s_curve(group, 200_000),
    "s-curve-1m": lambda group: write_s_curve(group, 1_000_000),
    "regression": lambda group: write_regression(group, 200_000, 200, 20),
    "regression-half": lambda group: write_regression(group, 100_000, 200, 20),
    "plane-10m": lambda group: write_plane(group, 10_000_000, 30),
    "uniform": lambda group: write_uniform(group, 50_000, 128),
    "clustered": lambda group: write_points(group, 500_000, 32, 200, 12),
    "embeddings": lambda group: write_points(group, 100_000, 768, 100, 40),
    "small-clusters": lambda group: write_points(group, 150_000, 768, 1000, 16),
    "topics": lambda group: write_topics(group, 200_000, 768),
    "glosses": lambda group: write_unit_rows(group, language.gloss_embeddings()),
    "tfidf": lambda group: write_csr(group, language.gloss_weights()),
    "tokens": lambda group: write_unit_rows(group, language.token_embeddings()),
    "cell-types": lambda group: write_cell_types(group, 200_000, 50),
    "cell-types-small": lambda group: write_cell_types(group, 20_000, 50),
    "cell-types-wide": lambda group: write_cell_types(group, 400_000, 256),
    **{
        name: partial(write_rearranged, name="cell-types-wide", **layout)
        for name, layout in LAYOUTS.items()
    },
    **{rows: partial(write_rearranged, name="cell-types", rows=rows) for rows in ORDERS},
    "topics-small": lambda group: write_topics(group, 20_000, 384),
    "scales": lambda group: write_scales(group, 1_000_000, 10),
    "sparse-small": lambda group: write_counts(group, 30_000, 2_000, 0.05),
    "sparse": lambda group: write_counts(group, 1_000_000, 2_000, 0.05),
    "wide": lambda group: write_factors(group, 2_000, 200_000, 50),
    "square": lambda group: write_factors(group, 20_000, 20_000, 500),
}


def workload(name: str) -> Path:
    """The workload's store, built if it is not there yet."""
    path = DATA / f"{name}.zarr"
    if not path.exists():
        print(f"building {name}", file=sys.stderr)
        unfinished = path.with_suffix(".building")
        shutil.rmtree(unfinished, ignore_errors=True)
        WORKLOADS[name](zarr.create_group(unfinished))
        unfinished.rename(path)
    return path
