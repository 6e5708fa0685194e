"""Each result's distance from a float64 answer that shares no arithmetic with the contenders."""

from pathlib import Path

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import scipy.special
import zarr
from scipy import sparse
from sklearn.feature_selection import f_classif
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.neighbors import NearestNeighbors

from peers import load
from workloads import DATA, workload


def doubles(rows) -> np.ndarray:
    return (rows.toarray() if sparse.issparse(rows) else rows).astype("f8")


def pca_variances(name: str, count: int) -> np.ndarray:
    values = load(workload(name))
    (rows, columns), starts = values.shape, range(0, values.shape[0], 2000)
    mean = sum(values[at : at + 2000].astype("f8").sum(axis=0) for at in starts) / rows
    if columns <= 5000:
        scatter = sum((part := doubles(values[at : at + 2000]) - mean).T @ part for at in starts)
        return np.linalg.eigvalsh(scatter)[::-1][:count] / (rows - 1)
    operator = scipy.sparse.linalg.aslinearoperator
    centred = operator(values.astype("f8")) - operator(np.ones((rows, 1))) @ operator(mean[None])
    singular = scipy.sparse.linalg.svds(centred, count, return_singular_vectors=False, rng=0)
    return np.sort(singular)[::-1] ** 2 / (rows - 1)


def lda_ratios(name: str, count: int) -> np.ndarray:
    values, labels = load(workload(name)), zarr.open_array(workload(name) / "labels")[...]
    within, between, mean = 0, 0, values.mean(axis=0, dtype="f8")
    for label in np.unique(labels):
        members = doubles(values[labels == label])
        gap = members.mean(axis=0) - mean
        within += np.cov(members.T, bias=True) * len(members)
        between += np.outer(gap, gap) * len(members)
    spreads = scipy.linalg.eigvalsh(between, within)[::-1]
    return spreads[:count] / spreads.sum()


def recall(name: str, count: int, result: Path) -> float:
    """On 2,000 rows searched against all rows."""
    found = zarr.open_array(result / "indices", mode="r")[...]
    chosen = np.random.default_rng(7).choice(len(found), 2000, replace=False)
    rows, cached = load(workload(name)), DATA / f"{name}-knn-{count}.npy"
    if not cached.exists():
        search = NearestNeighbors(n_neighbors=count + 1, algorithm="brute").fit(doubles(rows))
        np.save(cached, search.kneighbors(doubles(rows[chosen]))[0][:, -1])
    gaps = (doubles(rows[found[row]]) - doubles(rows[[row]]) for row in chosen)
    distances = np.array([np.linalg.norm(gap, axis=1) for gap in gaps])
    return float(np.mean(distances <= np.load(cached)[:, None] * (1 + 1e-6)))


def kept_neighbours(name: str, embedding: np.ndarray) -> float:
    """The share of a row's 10 nearest that are among its 10 nearest in the map, for 5,000 rows."""
    chosen = np.random.default_rng(7).permutation(len(embedding))[:5000]

    def nearest(rows: np.ndarray) -> np.ndarray:
        found = NearestNeighbors(n_neighbors=11).fit(rows).kneighbors(rows[chosen])[1]
        return np.array([near[near != row][:10] for near, row in zip(found, chosen, strict=True)])

    cached = DATA / f"{name}-nearest.npy"
    if not cached.exists():
        np.save(cached, nearest(doubles(load(workload(name)))))
    return float((np.load(cached)[:, :, None] == nearest(embedding)[:, None]).any(axis=2).mean())


def lle_angle(name: str, embedding: np.ndarray) -> float:
    """The widest angle, in radians, to the subspace that scikit-learn finds."""
    cached = DATA / f"{name}-lle.npy"
    if not cached.exists():
        lle = LocallyLinearEmbedding(n_neighbors=12, eigen_solver="arpack", random_state=0)
        np.save(cached, lle.fit_transform(doubles(load(workload(name)))))
    return float(scipy.linalg.subspace_angles(np.load(cached), embedding.astype("f8")).max())


def image_error(result: Path) -> float:
    """An autoencoder's mean squared error on Fashion-MNIST's 10,000 test images."""
    model = {name: array[...] for name, array in zarr.open_group(result / "model").arrays()}
    rows = zarr.open_array(workload("fashion") / "X", mode="r")[60_000:].astype("f8")
    values = (rows - model["mean"]) / np.where(model["scale"] > 0, model["scale"], np.inf)
    count = sum(name.startswith("bias_") for name in model)
    for layer in range(count):
        values = values @ model[f"weights_{layer}"] + model[f"bias_{layer}"]
        if layer < count - 1 and (layer != count // 2 - 1 or count == 2):
            values = np.maximum(values, 0)
    return float(np.mean((model["low"] + model["span"] * scipy.special.expit(values) - rows) ** 2))


def share_of_best(name: str, count: int, result: Path) -> float:
    """Of the kept columns, those among the largest least-squares coefficients or F statistics."""
    group, cached = zarr.open_group(workload(name), mode="r"), DATA / f"{name}-order.npy"
    if not cached.exists():
        rows = doubles(load(workload(name)))
        if "y" in group:
            scores = np.abs(np.linalg.lstsq(rows, group["y"][...])[0])
        else:
            scores = f_classif(rows, group["labels"][...])[0]
        np.save(cached, np.argsort(-scores))
    selected = zarr.open_array(result / "model/selected", mode="r")[...]
    return float(np.isin(selected, np.load(cached)[:count]).mean())


MEASURES = {
    "pca": ("explained_variance", pca_variances),
    "lda": ("explained_variance_ratio", lda_ratios),
}


def quality_of(method: str, name: str, count: int, result: Path) -> float:
    """The method's own measure, or else the worst error of a variance."""
    if method == "autoencoder":
        return image_error(result)
    if method == "select":
        return share_of_best(name, count, result)
    if method == "knn":
        return recall(name, count, result)
    if method in ("tsne", "lle"):
        measure = kept_neighbours if method == "tsne" else lle_angle
        return measure(name, zarr.open_array(result / "embedding", mode="r")[...])
    member, exact = MEASURES[method]
    cached = DATA / f"{name}-{method}-{count}.npy"
    if not cached.exists():
        np.save(cached, exact(name, count))
    found = zarr.open_array(result / "model" / member, mode="r")[...]
    return float(np.abs(found / np.load(cached) - 1).max())
