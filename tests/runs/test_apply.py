import shutil

import numpy as np
import pytest

from dimred_dask.errors import InputError
from tests.support import apply, classes, correlated, fit, read, write_store


@pytest.mark.parametrize("method", ["pca", "lda"])
def test_a_rows_place_depends_on_nothing_else(tmp_path, source, out, block_bytes, method):
    block_bytes(1000)
    values, labels = classes(50, 6, 3, dtype="f4")
    fit(method, write_store(source, values, labels=labels), out, components=2)
    model = shutil.move(out, tmp_path / "moved")
    shutil.rmtree(source)
    for name, rows in {
        "all": slice(None),
        "reversed": slice(None, None, -1),
        "one": slice(7, 8),
    }.items():
        apply(
            "transform",
            model,
            write_store(tmp_path / name, values[rows], chunks=(7, 6)),
            out,
            overwrite=True,
        )
        np.testing.assert_allclose(
            read(out, "embedding"), read(model, "embedding")[rows], atol=1e-5
        )


def test_one_jobs_output_is_the_next_ones_input(tmp_path, source, out):
    values, labels = classes(90, 8, 3)
    ids, names = [f"cell {n}" for n in range(90)], list("abcdefgh")
    write_store(source, values, labels=labels, row_ids=ids, feature_names=names)
    fit("pca", source, out)
    fit("lda", out, tmp_path / "chained")
    fit("lda", source, tmp_path / "direct")
    chained, direct = (np.abs(read(tmp_path / name, "embedding")) for name in ("chained", "direct"))
    np.testing.assert_allclose(chained, direct, atol=1e-9)
    assert read(tmp_path / "chained", "row_ids").tolist() == ids
    assert read(out, "model/feature_names").tolist() == names
    assert not (out / "feature_names").exists()


@pytest.mark.parametrize(
    ("action", "values", "beside", "message"),
    [
        ("transform", np.ones((3, 5)), {}, "fitted on 6 columns, but .* has 5"),
        ("transform", np.ones((3, 3, 2)), {}, r"rows of shape \(2, 3\)"),
        ("score", np.ones((3, 6)), {"feature_names": list("abdcef")}, "column 2 is 'c'"),
        ("reconstruct", np.ones((3, 6)), {}, "run transform on them first"),
        ("predict", np.ones((3, 6)), {}, "pca model, which cannot predict"),
    ],
)
def test_a_model_for_other_columns(tmp_path, source, out, action, values, beside, message):
    write_store(source, correlated(20, 6).reshape(20, 2, 3), feature_names=list("abcdef"))
    fit("pca", source, out, components=2)
    with pytest.raises(InputError, match=message):
        apply(action, out, write_store(tmp_path / "new", values, **beside), tmp_path / "result")


def test_another_models_embedding_is_not_reconstructed(tmp_path, source, out):
    fit("pca", write_store(source, correlated(20, 6)), out, components=2)
    fit("pca", source, tmp_path / "other", components=2, standardize=True)
    with pytest.raises(InputError, match="made by another model"):
        apply("reconstruct", out, tmp_path / "other", tmp_path / "back")
    with pytest.raises(InputError, match="holds no model"):
        apply("transform", source, source, tmp_path / "back")


def test_a_model_fitted_on_an_embedding_refuses_another_models(tmp_path, source, out):
    values, labels = classes(90, 8, 3)
    fit("pca", write_store(source, values, labels=labels), out, components=2)
    fit("lda", out, tmp_path / "lda")
    apply("transform", out, source, tmp_path / "same")
    assert apply("predict", tmp_path / "lda", tmp_path / "same", tmp_path / "a")["status"] == "done"
    fit("pca", source, tmp_path / "whitened", components=2, whiten=True)
    with pytest.raises(InputError, match="made by another model"):
        apply("predict", tmp_path / "lda", tmp_path / "whitened", tmp_path / "b")
