import shutil

import numpy as np
import pytest
import xarray
import zarr
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness
from sklearn.neighbors import KNeighborsClassifier

from dimred_dask.cluster.resources import Capacity
from dimred_dask.errors import InputError
from dimred_dask.methods.tsne.method import TSNE
from dimred_dask.runs.maps import MapJob
from dimred_dask.settings import InputSettings, TSNESettings
from tests.support import apply, blobs, fit, kept, read, write_store


def accuracy(embedding, labels, new=None, new_labels=None):
    """Of the label of the nearest other row in the map."""
    nearest = KNeighborsClassifier(1).fit(embedding, labels)
    return np.mean(nearest.predict(new) == (labels if new is None else new_labels))


def test_digits_are_mapped_well(source, out):
    values, labels = load_digits(return_X_y=True)
    write_store(source, values, labels=labels)
    poor = fit("tsne", source, out, iterations=1)["metrics"]["kl_divergence"]
    metrics = fit("tsne", source, out, overwrite=True)["metrics"]
    embedding = read(out, "embedding")
    assert trustworthiness(values, embedding, n_neighbors=10) > 0.991
    assert accuracy(embedding, labels) > 0.98 and metrics["kl_divergence"] < 0.8 < 3 < poor
    assert read(out, "model/kl_divergence")[-1] == metrics["kl_divergence"]
    assert xarray.open_zarr(out)["embedding"].dims == ("row", "component")
    assert xarray.open_zarr(out, group="model").sizes["anchor"] == len(values)


@pytest.mark.parametrize("components", [1, 2, 3])
@pytest.mark.parametrize("start", ["pca", "random"])
def test_three_blobs_stay_apart(source, out, components, start):
    values, labels = blobs(120, 10, 3)
    fit("tsne", write_store(source, values), out, components=components, start=start)
    embedding = read(out, "embedding")
    assert embedding.shape == (120, components) and accuracy(embedding, labels) == 1
    assert embedding.std(axis=0).min() > 0.1


@pytest.mark.parametrize("rows", [2, 3, 10, 50])
@pytest.mark.parametrize("columns", [1, 6])
def test_very_few_rows(source, out, rows, columns):
    values, labels = blobs(rows, columns, 2)
    fit("tsne", write_store(source, values), out)
    embedding = read(out, "embedding")
    assert np.abs(embedding).max() < 1000 and len(np.unique(embedding, axis=0)) == rows
    assert rows < 10 or columns == 1 or accuracy(embedding, labels) == 1


def test_impossible_settings_are_refused_before_any_work(tmp_path, source, out):
    write_store(source, blobs(120, 10, 3)[0])
    for options, message in [
        ({"components": 50}, "-k must be from 1 to 3"),
        ({"perplexity": 500}, "--perplexity must be from 1 to 119 for 120 rows, not 500"),
        ({"perplexity": 0}, "--perplexity must be a number, 1 or more"),
        ({"exaggeration": float("nan")}, "--exaggeration must be from 0.5 to 1000"),
        ({"graph": source, "pca": 5}, "not both"),
    ]:
        with pytest.raises(InputError, match=message):
            fit("tsne", source, out, **options)
    with pytest.raises(InputError, match="at least 2 rows"):
        fit("tsne", write_store(tmp_path / "one", np.ones((1, 3))), out)
    assert not out.exists()


@pytest.mark.parametrize("rows", [4000, 6000])
def test_a_map_without_clusters_does_not_collapse(source, out, rows):
    values = np.random.default_rng(0).standard_normal((rows, 10), "f4")
    fit("tsne", write_store(source, values), out)
    assert kept(values, read(out, "embedding")) > 0.27


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_multiples_are_copies_under_cosine(source, out, form):
    values = np.random.default_rng(0).poisson(3, (300, 12)).astype("f4")
    values[:100], values[100] = values[0] * np.arange(1, 101)[:, None], 0
    outcome = fit("tsne", write_store(source, form(values)), out, metric="cosine")
    assert (
        outcome["metrics"]["copied_rows"] == 99
        and not np.ptp(read(out, "embedding")[:100], 0).any()
    )


@pytest.mark.parametrize("method", ["knn", "tsne", "lle"])
def test_a_batch_with_no_complete_row_is_skipped(tmp_path, source, out, method):
    fit(method, write_store(source, blobs(100, 4, 1)[0]), out)
    new = write_store(tmp_path / "new", np.full((3, 4), np.nan, "f4"))
    outcome = apply("transform", out, new, tmp_path / "placed", missing="skip")
    assert outcome["metrics"]["skipped_rows"] == 3 and read(tmp_path / "placed", "skipped").all()


def test_a_graph_of_few_complete_rows_will_do(tmp_path, source, out):
    values = blobs(500, 4, 2)[0]
    values[50:] = np.nan
    fit("knn", write_store(source, values), tmp_path / "graph", neighbors=49, missing="skip")
    assert fit("tsne", source, out, graph=tmp_path / "graph", missing="skip")["metrics"][
        "used_graph"
    ]


@pytest.mark.parametrize("columns", [20, 150])
def test_cosine_maps_the_unit_rows(tmp_path, columns):
    unit = blobs(700, columns, 3)[0]
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    scaled, costs = unit * np.random.default_rng(0).lognormal(0, 1, (700, 1)).astype("f4"), []
    for metric, values in (("euclidean", unit), ("cosine", scaled)):
        store = write_store(tmp_path / metric, values)
        outcome = fit("tsne", store, tmp_path / f"{metric}.out", metric=metric, iterations=1)
        costs.append(outcome["metrics"]["kl_divergence"])
    assert costs[0] == pytest.approx(costs[1], 1e-4)


def test_exaggeration_tightens_clusters(tmp_path, source):
    values, labels = blobs(600, 10, 4)
    write_store(source, values)
    widths = []
    for factor in (1, 4):
        fit("tsne", source, tmp_path / f"{factor}", exaggeration=factor)
        embedding = read(tmp_path / f"{factor}", "embedding")
        widths.append(embedding[labels == 0].std(axis=0).mean() / embedding.std())
    assert widths[1] < widths[0] / 2


@pytest.mark.parametrize(("columns", "far"), [(20, 1e12), (150, 1e6), (150, 1e11)])
def test_copies_and_far_outliers_do_not_spoil_the_map(tmp_path, columns, far):
    clean, labels = blobs(4500, columns, 8)
    outliers = far * np.random.default_rng(1).standard_normal((5, columns))
    spoilt = np.vstack([clean, np.repeat(clean[:2], 4000, axis=0), outliers]).astype("f4")
    maps = []
    for name, values in (("clean", clean), ("spoilt", spoilt)):
        outcome = fit("tsne", write_store(tmp_path / name, values), tmp_path / f"{name}.out")
        maps.append(read(tmp_path / f"{name}.out", "embedding"))
    assert outcome["metrics"]["copied_rows"] == 8000
    np.testing.assert_array_equal(maps[1][4500:-5], np.repeat(maps[1][:2], 4000, axis=0))
    assert kept(clean, maps[1][:4500]) > 0.9 * kept(clean, maps[0])
    assert accuracy(maps[1][:4500], labels) == 1 and np.ptp(maps[1]) < 1.5 * np.ptp(maps[0])


@pytest.mark.parametrize("distinct", [1, 2, 5])
@pytest.mark.parametrize("columns", [5, 130])
def test_few_distinct_rows(tmp_path, source, out, distinct, columns):
    values = np.random.default_rng(0).random((5, columns))[np.arange(999) % distinct]
    if distinct == 1 and columns > 100:
        with pytest.raises(InputError, match=r"--pca 0 .* nothing varies"):
            fit("tsne", write_store(source, values), out)
        return
    fit("tsne", write_store(source, values), out, perplexity=30)
    embedding = read(out, "embedding")
    assert np.isfinite(embedding).all() and len(np.unique(embedding, axis=0)) == distinct
    apply("transform", out, source, tmp_path / "again")
    np.testing.assert_array_equal(read(tmp_path / "again", "embedding"), embedding)


@pytest.mark.parametrize("kind", ["dense", "wide", "few wide", "sparse", "unreduced sparse"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_new_rows_land_in_their_class_whatever_is_beside_them(
    tmp_path, source, out, block_bytes, kind, metric
):
    values, labels = blobs(750, {"dense": 20, "few wide": 3000}.get(kind, 300), 5)
    if metric == "cosine":
        values *= np.random.default_rng(0).lognormal(0, 2, (750, 1)).astype("f4")
    if "sparse" in kind:
        values = sparse.csr_array(values * (values > 1.5 * values.std(axis=1, keepdims=True)))
    options = {"pca": 0} if kind == "unreduced sparse" else {}
    outcome = fit("tsne", write_store(source, values[50:]), out, metric=metric, **options)
    is_reduced = kind not in ("dense", "unreduced sparse")
    assert outcome["metrics"].get("reduced_columns") == (50 if is_reduced else None)
    embedding = read(out, "embedding")
    apply("transform", out, source, tmp_path / "again")
    np.testing.assert_array_equal(read(tmp_path / "again", "embedding"), embedding)
    shutil.rmtree(source)

    def placed(name, rows):
        apply(
            "transform", out, write_store(tmp_path / name, values[rows]), tmp_path / f"{name}.out"
        )
        return read(tmp_path / f"{name}.out", "embedding")

    together = placed("together", np.arange(50))
    assert accuracy(embedding, labels[50:], together, labels[:50]) == 1
    np.testing.assert_array_equal(placed("reversed", np.arange(49, -1, -1)), together[::-1])
    np.testing.assert_array_equal(placed("single", [7]), together[7:8])
    block_bytes(7 * 4 * values.shape[1])
    np.testing.assert_array_equal(placed("in sevens", np.arange(50)), together)
    np.testing.assert_array_equal(read(out, "embedding"), embedding)


@pytest.mark.parametrize("columns", [8, 120])
@pytest.mark.parametrize("missing", ["skip", "mean"])
def test_missing_values_keep_rows_aligned(tmp_path, source, out, block_bytes, missing, columns):
    block_bytes(400 * columns)
    values, labels = blobs(800, columns, 3)
    values[97, 3] = values[200:320, 0] = np.nan
    write_store(source, values, chunks=(50, columns))
    with pytest.raises(InputError, match="NaN at row"):
        fit("tsne", source, out)
    fit("tsne", source, out, missing=missing)
    embedding, used = read(out, "embedding"), np.isfinite(values).all(axis=1) | (missing == "mean")
    np.testing.assert_array_equal(np.isfinite(embedding).all(axis=1), used)
    assert accuracy(embedding[used], labels[used]) == 1
    apply("transform", out, source, tmp_path / "again")
    np.testing.assert_array_equal(read(tmp_path / "again", "embedding"), embedding)


def test_a_stored_graph_gives_the_same_map(tmp_path, source, out):
    values = blobs(600, 10, 4)[0]
    values[50:55] = values[3]
    write_store(source, values, labels=np.arange(600), other=np.arange(600))
    fit("knn", source, tmp_path / "graph", neighbors=100, labels="other")
    outcome = fit("tsne", source, out, graph=tmp_path / "graph")
    assert outcome["metrics"]["used_graph"] and "build cells" not in outcome["timings"]
    fit("tsne", source, tmp_path / "searched")
    np.testing.assert_array_equal(read(out, "embedding"), read(tmp_path / "searched", "embedding"))


def test_a_graph_that_copies_fill_is_set_aside(tmp_path, source, out):
    values, labels = blobs(600, 10, 4)
    values[100:300], labels[100:300] = values[3], labels[3]
    fit("knn", write_store(source, values), tmp_path / "graph", neighbors=90)
    assert not fit("tsne", source, out, graph=tmp_path / "graph")["metrics"]["used_graph"]
    assert accuracy(read(out, "embedding"), labels) == 1


def test_unsuitable_graphs_are_refused(tmp_path, source, out):
    values, graph = blobs(200, 10, 4)[0], tmp_path / "graph"
    fit("knn", write_store(source, values), graph, neighbors=30)
    for given, options, message in [
        (source, {}, "has 30 neighbours a row, and this job needs 90"),
        (source, {"perplexity": 10, "metric": "cosine"}, "uses the euclidean metric"),
        (write_store(tmp_path / "other", values + 1), {"perplexity": 10}, "another input"),
        (source, {"graph": source}, "must be the OUT of `dimred knn`"),
    ]:
        with pytest.raises(InputError, match=message):
            fit("tsne", given, out, **{"graph": graph} | options)
    zarr.open_array(source / "X")[0] = 0
    with pytest.raises(InputError, match="before it changed"):
        fit("tsne", source, out, graph=graph, perplexity=10)
    assert not out.exists()


def test_a_sample_is_laid_out_when_the_graph_is_too_large(tmp_path, source, out, monkeypatch):
    needs = TSNE.needs
    monkeypatch.setattr(
        TSNE,
        "needs",
        lambda self, rows, size: needs(self, rows, size)._replace(solve=10**13 * (rows > 6000)),
    )
    values, labels = blobs(14_000, 5, 6)
    values[::7], labels[::7], values[5] = values[0], labels[0], np.nan
    outcome = fit("tsne", write_store(source, values), out, missing="skip")
    plan, metrics = outcome["plan"], outcome["metrics"]
    assert plan["route"] == "sample" and 5700 < plan["laid_out_rows"] <= 6000
    assert sum(metrics[f"{kind}_rows"] for kind in ("laid_out", "copied", "placed")) == 13_999
    embedding, used = read(out, "embedding"), np.arange(14_000) % 7 > 0
    assert np.isnan(embedding[5]).all() and (embedding[::7] == embedding[0]).all()
    used[5] = False
    assert accuracy(embedding[used], labels[used]) > 0.99
    assert kept(values[used], embedding[used]) > 0.35


def test_plans_for_ten_million_rows(source):
    zarr.create_array(source, shape=(10**7, 784), chunks=(10_000, 784), dtype="f4")
    job = MapJob("tsne", source, TSNESettings(), InputSettings(absent_chunks="fill"))
    roomy, tight = (job.plan(Capacity(4, 2, size, 4 * size)) for size in (32 * 10**9, 2 * 10**9))
    assert (roomy["route"], roomy["reduced_columns"]) == ("all rows", 50)
    assert tight["route"] == "sample" and 0.75 < tight["projected_memory"] / (2 * 10**9) <= 0.85
    with pytest.raises(InputError, match="Too little memory"):
        job.plan(Capacity(4, 2, 3 * 10**8, 10**9))


def test_a_model_that_cannot_place_rows_says_so(tmp_path, source, out):
    fit("tsne", write_store(source, blobs(600, 120, 3)[0]), out, no_reference=True, iterations=5)
    assert not (out / "model/reference").exists()
    for action, message in (("transform", "--no-reference"), ("reconstruct", "cannot reconstruct")):
        with pytest.raises(InputError, match=message):
            apply(action, out, source, tmp_path / "refused")
