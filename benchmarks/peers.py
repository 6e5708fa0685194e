"""What a user of each peer would write, Zarr to Zarr.

Each peer has the quickest settings we found for it. Dense input is loaded with the zarrs codecs.
"""

import os
import sys
from functools import partial

import numpy as np
import zarr


def load(source):
    table = zarr.open_group(source, mode="r")["X"]
    if isinstance(table, zarr.Array):
        return table[...]
    from scipy import sparse

    parts = tuple(table[name][...] for name in ("data", "indices", "indptr"))
    return sparse.csr_array(parts, shape=table.attrs["shape"])


def save(output, embedding, **model):
    group = zarr.create_group(output)
    chunks = (10_000, embedding.shape[1])
    target = group.create_array("embedding", shape=embedding.shape, chunks=chunks, dtype="f4")
    if isinstance(embedding, np.ndarray):
        target[...] = embedding
    else:
        embedding.astype("f4").rechunk(chunks).store(target, lock=False)
    for name, values in model.items():
        group.create_array(f"model/{name}", data=np.asarray(values))


def sklearn_pca(source, output, count, solver):
    from sklearn.decomposition import PCA

    pca = PCA(count, svd_solver=solver, copy=False, random_state=0)
    embedding = pca.fit_transform(load(source))
    save(output, embedding, components=pca.components_, explained_variance=pca.explained_variance_)


def dask_ml_pca(source, output, count, solver):
    import dask.array as da
    from dask_ml.decomposition import PCA

    rows = da.from_zarr(source, component="X").persist()
    pca = PCA(count, svd_solver=solver, random_state=0)
    embedding = pca.fit(rows).transform(rows)
    save(output, embedding, components=pca.components_, explained_variance=pca.explained_variance_)


def scanpy_pca(source, output, count, solver):
    import anndata
    import dask.array as da
    import scanpy

    table = zarr.open_group(source, mode="r")["X"]
    if isinstance(table, zarr.Array):
        rows = da.from_zarr(table)
    else:
        rows = anndata.experimental.read_elem_lazy(table, chunks=(100_000, -1))
    cells = anndata.AnnData(rows.persist())
    scanpy.pp.pca(cells, n_comps=count, svd_solver=solver)
    model = {"components": cells.varm["PCs"].T, "explained_variance": cells.uns["pca"]["variance"]}
    save(output, cells.obsm["X_pca"], **model)


def sklearn_lda(source, output, count, solver):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    rows, labels = load(source), zarr.open_group(source, mode="r")["labels"][...]
    lda = LinearDiscriminantAnalysis(solver=solver, n_components=count).fit(rows, labels)
    save(output, lda.transform(rows), explained_variance_ratio=lda.explained_variance_ratio_)


def save_graph(output, indices, distances):
    group = zarr.create_group(output)
    for name, values in (("indices", indices), ("distances", distances)):
        group.create_array(
            name, data=np.ascontiguousarray(values), chunks=(100_000, values.shape[1])
        )


def pynndescent_knn(source, output, count, listed):
    """Listing more neighbours than are kept raises its recall."""
    from pynndescent import NNDescent

    listed = count if listed == "default" else int(listed)
    indices, distances = NNDescent(load(source), n_neighbors=listed + 1).neighbor_graph
    save_graph(output, indices[:, 1 : count + 1], distances[:, 1 : count + 1])


def faiss_knn(source, output, count, factory):
    from threadpoolctl import threadpool_info

    # Its own OpenBLAS is old, and gives a new processor slow kernels. NumPy's knows better.
    if kernels := threadpool_info()[0].get("architecture"):
        os.environ["OPENBLAS_CORETYPE"] = kernels
    import faiss

    rows = load(source)
    index = faiss.index_factory(rows.shape[1], factory)
    index.add(rows)
    squares, indices = index.search(rows, count + 1)
    save_graph(output, indices[:, 1:], np.sqrt(np.maximum(squares[:, 1:], 0)))


def manifolds_knn(source, output, count, method):
    from manifolds_rs import knn_graph

    save_graph(output, *knn_graph(load(source), count, ann=method))


def sklearn_knn(source, output, count, metric):
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=count, metric=metric, n_jobs=-1).fit(load(source))
    save_graph(output, *search.kneighbors()[::-1])


def manifolds_tsne(source, output, count, approximation):
    from manifolds_rs import TSNE

    save(output, TSNE(count, approx=approximation, ann="ivf").fit_transform(load(source)))


def open_tsne(source, output, count, neighbors):
    from openTSNE import TSNE

    tsne = TSNE(count, neighbors=neighbors, n_jobs=-1, random_state=0)
    save(output, np.asarray(tsne.fit(load(source))))


def sklearn_lle(source, output, count, solver):
    from sklearn.manifold import LocallyLinearEmbedding

    lle = LocallyLinearEmbedding(
        n_neighbors=12, n_components=count, eigen_solver=solver, n_jobs=-1, random_state=0
    )
    save(output, lle.fit_transform(load(source)))


def sklearn_select(source, output, count, by):
    from sklearn import ensemble, linear_model
    from sklearn import feature_selection as selection

    rows, group = load(source), zarr.open_group(source, mode="r")
    y = group["y" if "y" in group else "labels"][...]
    forest = ensemble.RandomForestRegressor(
        max_features=32, max_samples=10_000, min_samples_leaf=3, n_jobs=-1
    )
    best = {"max_features": count, "threshold": -np.inf}
    selector = {
        "rfe": selection.RFE(linear_model.Ridge(), n_features_to_select=count),
        "forward": selection.SequentialFeatureSelector(
            linear_model.Ridge(), n_features_to_select=count, n_jobs=-1
        ),
        "lasso": selection.SelectFromModel(linear_model.LassoCV(n_jobs=-1), **best),
        "trees": selection.SelectFromModel(forest, **best),
        "anova": selection.SelectKBest(selection.f_classif, k=count),
        "mutual-info": selection.SelectKBest(
            partial(selection.mutual_info_regression, n_jobs=-1), k=count
        ),
    }[by]
    save(output, selector.fit_transform(rows, y), selected=selector.get_support(indices=True))


PEERS = {
    "select": {"scikit-learn": sklearn_select},
    "tsne": {"manifolds-rs": manifolds_tsne, "openTSNE": open_tsne},
    "lle": {"scikit-learn": sklearn_lle},
    "knn": {
        "pynndescent": pynndescent_knn,
        "faiss": faiss_knn,
        "manifolds-rs": manifolds_knn,
        "scikit-learn": sklearn_knn,
    },
    "pca": {"scikit-learn": sklearn_pca, "dask-ml": dask_ml_pca, "scanpy": scanpy_pca},
    "lda": {"scikit-learn": sklearn_lda},
}

if __name__ == "__main__":
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    method, peer, solver, source, output, count = sys.argv[1:]
    PEERS[method][peer](source, output, int(count), solver)
