import numpy as np
import pytest
from scipy import sparse

from dimred_dask.errors import InputError
from tests.support import apply, classes, correlated, counts, fit, read, write_store

ROUTES = ["covariance", "row gram", "krylov"]


def with_hole(kind, value=np.nan):
    values = counts(300, 400, 0.05).toarray() if kind == "sparse" else correlated(300, 400)
    values[97, 3], values[250, 399] = value, value
    return values


def store(path, values, kind, **beside):
    if kind == "sparse":
        return write_store(path, sparse.csr_array(values), **beside)
    return write_store(path, values, chunks=(20, 400), **beside)


@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_refused_with_its_place(source, out, block_bytes, nothing_kept, kind, route, value, word):
    block_bytes(20_000)
    values = with_hole(kind, value)
    values[250, 399] = 0
    with pytest.raises(InputError, match=f"{word} at row 97, column 3 "):
        fit("pca", store(source, values, kind), out, route, components=3)
    assert not out.exists()


@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("missing", ["mean", "skip"])
def test_rows_stay_aligned(tmp_path, source, out, block_bytes, kind, route, missing):
    block_bytes(100_000)
    values = with_hole(kind)
    outcome = fit("pca", store(source, values, kind), out, route, components=3, missing=missing)
    whole = np.isfinite(values).all(axis=1) | (missing == "mean")
    clean = np.where(np.isnan(values), np.nanmean(values, axis=0), values)[whole]
    fit("pca", write_store(tmp_path / "clean", clean), tmp_path / "expected", components=3)
    embedding = read(out, "embedding")
    np.testing.assert_allclose(
        embedding[whole], read(tmp_path / "expected", "embedding"), atol=1e-3
    )
    assert np.isnan(embedding[~whole]).all()
    assert outcome["metrics"]["skipped_rows"] == (~whole).sum()

    apply("transform", out, source, tmp_path / "again")
    np.testing.assert_allclose(read(tmp_path / "again", "embedding"), embedding, atol=1e-8)


@pytest.mark.parametrize("method", ["pca", "lda"])
def test_a_column_with_no_value_carries_no_weight(tmp_path, source, out, method):
    values, labels = classes(100, 5, 3)
    empty = values.copy()
    empty[:, 2] = np.nan
    fit(method, write_store(source, empty, labels=labels), out, components=2, missing="mean")
    apply("transform", out, write_store(tmp_path / "full", values), tmp_path / "again")
    assert np.isfinite(read(out, "embedding")).all()
    np.testing.assert_allclose(read(tmp_path / "again", "embedding"), read(out, "embedding"))


def test_later_jobs_skip_the_same_rows(tmp_path, source, out):
    values, labels = classes(100, 8, 3)
    values[97, 3] = np.nan
    fit("pca", write_store(source, values, labels=labels), out, components=4, missing="skip")
    fit("lda", out, tmp_path / "lda")
    apply("reconstruct", out, out, tmp_path / "back")
    apply("predict", tmp_path / "lda", out, tmp_path / "classes")
    apply("score", tmp_path / "lda", out, tmp_path / "scores")
    members = {"lda": "embedding", "back": "X", "classes": "labels", "scores": "score"}
    for result, name in members.items():
        rows = np.isnan(read(tmp_path / result, name)).reshape(100, -1).any(axis=1)
        assert np.flatnonzero(rows).tolist() == [97]
        np.testing.assert_array_equal(read(tmp_path / result, "skipped"), rows)


def test_a_skipped_row_gets_no_named_class(tmp_path, source, out):
    values, labels = classes(40, 3, 2)
    values[5, 0] = np.inf
    write_store(source, values, labels=np.array(["a", "b"])[labels])
    fit("lda", source, out, missing="skip")
    apply("predict", out, source, tmp_path / "classes")
    assert np.flatnonzero(read(tmp_path / "classes", "labels") == "").tolist() == [5]


def test_a_model_refuses_missing_values_by_default(tmp_path, source, out):
    fit("pca", write_store(source, correlated(300, 400)), out, components=2)
    with pytest.raises(InputError, match="row 97, column 3"):
        holes = with_hole("dense")
        holes[250, 399] = 0
        apply("score", out, write_store(tmp_path / "new", holes), tmp_path / "scores")


@pytest.mark.parametrize(("whole", "message"), [(0, "No row is left"), (2, "Only 2 of the rows")])
def test_too_few_complete_rows(source, out, whole, message):
    values = correlated(10, 4)
    values[whole:, 0] = np.nan
    with pytest.raises(InputError, match=message):
        fit("pca", write_store(source, values), out, components=3, missing="skip")
