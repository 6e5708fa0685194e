import numpy as np
import pytest
import zarr
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from dimred_dask.errors import InputError
from dimred_dask.methods.lda import routes
from tests.support import apply, assert_same_axes, classes, counts, fit, read, write_store


def assert_matches(out, values, labels, tolerance):
    values = values.toarray() if sparse.issparse(values) else values.astype(np.float64)
    model = LinearDiscriminantAnalysis(solver="eigen").fit(values, labels)
    embedding = read(out, "embedding")
    count = embedding.shape[1]
    assert_same_axes(embedding, model.transform(values - values.mean(axis=0))[:, :count], tolerance)
    np.testing.assert_allclose(
        read(out, "model/explained_variance_ratio"),
        model.explained_variance_ratio_[:count],
        tolerance,
    )
    return model


@pytest.mark.parametrize("kind", ["f8", "f4", "sparse"])
@pytest.mark.parametrize("count", [None, 2])
def test_equals_scikit_learn(tmp_path, source, out, kind, count, block_bytes, float32_products):
    block_bytes(20_000)
    values, labels = classes(1500, 30, 5, dtype="f4" if kind == "f4" else "f8")
    if kind == "sparse":
        values = counts(1500, 30, 0.1).multiply(1 + (labels[:, None] == np.arange(30) % 5))
    write_store(source, values, chunks=(900,) if kind == "sparse" else (100, 30), labels=labels)
    assert fit("lda", source, out, components=count)["plan"]["blocks"] > 2
    tolerance = 1e-4 if kind == "f4" else 1e-8
    model = assert_matches(out, values, labels, tolerance)

    apply("predict", out, source, tmp_path / "classes")
    values = values.toarray() if kind == "sparse" else values.astype("f8")
    expected = model.predict_proba(values)
    np.testing.assert_allclose(
        read(tmp_path / "classes", "probabilities"), expected, atol=tolerance
    )
    np.testing.assert_array_equal(read(tmp_path / "classes", "labels"), model.predict(values))
    apply("score", out, source, tmp_path / "scores")
    distances = cdist(values, model.means_, "mahalanobis", VI=np.linalg.inv(model.covariance_))
    np.testing.assert_allclose(read(tmp_path / "scores", "score"), distances.min(axis=1), tolerance)


def test_iris_with_named_classes(tmp_path, source, out):
    iris = load_iris()
    names = iris.target_names[iris.target]
    fit("lda", write_store(source, iris.data, labels=names), out)
    model = LinearDiscriminantAnalysis().fit(iris.data, names)
    assert_same_axes(read(out, "embedding"), model.transform(iris.data), 1e-9)
    assert read(out, "labels").tolist() == names.tolist()
    apply("predict", out, source, tmp_path / "classes")
    assert read(tmp_path / "classes", "labels").tolist() == model.predict(iris.data).tolist()
    assert read(tmp_path / "classes", "classes").tolist() == model.classes_.tolist()


def test_a_column_that_is_constant_within_classes_is_the_axis(source, out):
    values = np.array([[0, 0, 0, 5, 5, 5], [1, 2, 3, 1, 2, 3]]).T
    fit("lda", write_store(source, values, labels=list("aaabbb")), out)
    ((along_a, along_b),) = read(out, "model/components")
    assert np.isfinite(along_a) and abs(along_b) < 1e-9 * along_a
    embedding = read(out, "embedding")[:, 0]
    assert embedding[:3].max() < embedding[3:].min()


@pytest.mark.parametrize("columns", [100, 3000])
def test_more_columns_than_rows(tmp_path, source, out, columns):
    values = np.random.default_rng(0).standard_normal((20, columns))
    labels = np.arange(20) // 10
    values[:, 0] = 5 * labels
    fit("lda", write_store(source, values, labels=labels), out)
    embedding, axis = read(out, "embedding")[:, 0], read(out, "model/components")[0]
    assert np.isfinite(embedding).all() and embedding[:10].max() < embedding[10:].min()
    assert np.abs(axis).argmax() == 0
    apply("predict", out, source, tmp_path / "classes")
    np.testing.assert_array_equal(read(tmp_path / "classes", "labels"), labels)


@pytest.mark.parametrize("shrinkage", [None, 0.3, "auto"])
@pytest.mark.parametrize("missing", ["skip", "mean"])
def test_the_two_routes_agree(tmp_path, source, monkeypatch, block_bytes, shrinkage, missing):
    block_bytes(10_000)
    values, labels = classes(50, 200, 4)
    labels = np.where(np.arange(50) % 7 == 3, np.nan, labels)
    values[:, 9], values[[3, 20], [4, 150]] = 0.1, np.nan
    write_store(source, values, chunks=(10, 200), labels=labels)
    new = write_store(tmp_path / "new", classes(30, 200, 4, seed=1)[0])
    for route, columns in (("scatter", 1000), ("row gram", 10)):
        monkeypatch.setattr(routes, "ALWAYS_SCATTER", columns)
        fit("lda", source, tmp_path / route, route, shrinkage=shrinkage, missing=missing)
        apply("score", tmp_path / route, new, tmp_path / f"{route} scores")
    for suffix, name in (("", "embedding"), ("", "model/components"), (" scores", "score")):
        tall, wide = (
            read(tmp_path / f"{route}{suffix}", name) for route in ("scatter", "row gram")
        )
        np.testing.assert_allclose(wide, tall, atol=1e-4 * np.nanmax(np.abs(tall)))


def test_sorted_labels_in_other_chunks_equal_a_shuffled_fit(tmp_path, source, out, block_bytes):
    block_bytes(12_800)
    values, labels = classes(600, 6, 3)
    labels = np.array([7, 20, 99])[labels]
    order = np.argsort(labels, kind="stable")
    write_store(source, values[order], chunks=(100, 6))
    zarr.create_array(source / "labels", data=labels[order], chunks=(64,))
    assert fit("lda", source, out)["plan"]["blocks"] == 6
    fit("lda", write_store(tmp_path / "mixed", values, labels=labels), tmp_path / "reference")
    expected = read(tmp_path / "reference", "embedding")[order]
    np.testing.assert_allclose(read(out, "embedding"), expected, atol=1e-10)
    with pytest.raises(InputError, match="-k must be from 1 to 2 for 3 classes"):
        fit("lda", source, tmp_path / "refused", components=3)


@pytest.mark.parametrize(
    ("names", "none"), [([-1.0, 0.0, 4.0], np.nan), (["b", "猫", "a longer name " * 3], "")]
)
def test_unlabelled_rows_are_embedded_but_not_fitted(
    tmp_path, source, out, block_bytes, names, none
):
    block_bytes(5000)
    values, codes = classes(300, 5, 3)
    known = (np.arange(300) >= 100) & (np.arange(300) % 4 > 0)
    labels = np.where(known, np.array(names)[codes], none)
    write_store(source, values, chunks=(20, 5), labels=labels)
    assert fit("lda", source, out)["metrics"]["fitted_rows"] == known.sum()
    model = LinearDiscriminantAnalysis().fit(values[known], codes[known])
    assert_same_axes(read(out, "embedding"), model.transform(values), 1e-9)
    assert read(out, "model/classes").tolist() == sorted(names)


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("dtype", ["i1", "u8", "f4", "?", "S3", "U3", ">i4"])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_every_kind_of_label(source, out, dtype, zarr_format):
    values, labels = classes(80, 3, 2)
    write_store(source, values, zarr_format=zarr_format)
    stored = (labels - (dtype == "i1")).astype(dtype)[:, None]
    zarr.create_array(source / "kind", data=stored, zarr_format=zarr_format)
    fit("lda", source, out, labels="kind")
    assert_matches(out, values, labels, 1e-9)
    assert read(out, "labels").shape == (80,)


@pytest.mark.parametrize("kind", ["f4", "sparse"])
def test_classes_far_apart(source, out, kind, block_bytes, float32_products):
    block_bytes(30_000)
    values, labels = classes(900, 20, 3)
    if kind == "sparse":
        values = counts(900, 20, 0.08).toarray()
        values[:, 0] = (labels == 1) * (1 + np.random.default_rng(0).random(900))
    values[:, 0] += (1e5 if kind == "f4" else 1e8) * (labels == 1)
    stored = sparse.csr_array(values) if kind == "sparse" else values.astype("f4")
    values = values if kind == "sparse" else stored.astype("f8")
    fit("lda", write_store(source, stored, labels=labels), out)
    residuals = values - np.array([values[labels == c].mean(axis=0) for c in range(3)])[labels]
    along = residuals @ read(out, "model/components").T
    np.testing.assert_allclose(along.T @ along / 900, np.eye(2), atol=1e-5)


def test_nearly_collinear_float32_is_redone_in_float64(source, out, float32_products):
    values, labels = classes(2000, 6, 3, dtype="f4")
    values[:, 5] = values[:, 4] + 1e-3 * (np.random.default_rng(1).standard_normal(2000) + labels)
    assert (
        "class scatter in float64"
        in fit("lda", write_store(source, values, labels=labels), out)["timings"]
    )
    assert_matches(out, values, labels, 1e-5)


def test_units_duplicates_and_constants_change_nothing(tmp_path, source, out):
    values, labels = classes(400, 6, 4)
    awkward = np.hstack(
        [values * np.geomspace(1e-6, 1e9, 6), values[:, :2], np.full((400, 1), 0.1)]
    )
    fit("lda", write_store(source, awkward, labels=labels), out)
    assert_matches(out, values, labels, 1e-6)


def test_fewer_varying_columns_than_axes(source, out):
    values, labels = classes(100, 3, 4)
    values[:, 1:] = 2
    fit("lda", write_store(source, values, labels=labels), out)
    assert read(out, "embedding")[:, 0].std() > 0 and not read(out, "embedding")[:, 1:].any()


@pytest.mark.parametrize("shrinkage", [0.2, 1])
def test_given_shrinkage_predicts_like_scikit_learn(tmp_path, source, out, shrinkage):
    values, labels = classes(120, 40, 3)
    values[:, 3] = 1
    fit("lda", write_store(source, values, labels=labels), out, shrinkage=shrinkage)
    apply("predict", out, source, tmp_path / "classes")
    model = LinearDiscriminantAnalysis("lsqr", shrinkage).fit(values, labels)
    expected = model.predict_proba(values)
    np.testing.assert_allclose(read(tmp_path / "classes", "probabilities"), expected, atol=1e-9)


def test_automatic_shrinkage_generalises(tmp_path, source):
    values, labels = classes(3000, 100, 3)
    values = values + 4 * np.random.default_rng(1).standard_normal(values.shape)
    write_store(source, values[-110:], labels=labels[-110:])
    new, accuracy = write_store(tmp_path / "new", values[300:-110]), {}
    for shrinkage in (None, "auto"):
        fit("lda", source, tmp_path / "model", shrinkage=shrinkage, overwrite=True)
        apply("predict", tmp_path / "model", new, tmp_path / "classes", overwrite=True)
        accuracy[shrinkage] = np.mean(read(tmp_path / "classes", "labels") == labels[300:-110])
    peer = LinearDiscriminantAnalysis("lsqr", "auto").fit(values[-110:], labels[-110:])
    assert accuracy["auto"] > peer.score(values[300:-110], labels[300:-110]) - 0.02
    assert accuracy["auto"] > accuracy[None] + 0.1


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "needs labels"),
        ([1] * 6, "at least 2 classes"),
        ([np.nan] * 6, "at least 2 classes"),
        (range(6), "a class of its own"),
        ([0.5, 1, 1, 2, 2, 2], "measurements, not classes"),
        ([0, 1] * 2, "has 4 entries, but .* has 6 rows"),
        (np.eye(6, 2), "one plain number or string for each row"),
    ],
)
def test_refusals(source, out, labels, message):
    write_store(source, np.eye(6, 2), **({} if labels is None else {"labels": labels}))
    with pytest.raises(InputError, match=message):
        fit("lda", source, out)
    assert not out.exists()


def test_a_perfect_column_does_not_blur_the_other_classes(tmp_path, source, out):
    values, labels = classes(600, 5, 3)
    marked = np.column_stack([values, labels == 0])
    fit("lda", write_store(source, marked, labels=labels), out)
    apply("predict", out, source, tmp_path / "classes")
    others = LinearDiscriminantAnalysis().fit(values, labels).predict_proba(values)[labels > 0, 1:]
    found = read(tmp_path / "classes", "probabilities")[labels > 0, 1:]
    np.testing.assert_allclose(found, others / others.sum(axis=1, keepdims=True), atol=1e-4)
