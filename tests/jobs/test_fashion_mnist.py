"""Real data from end to end. It is Debian's dataset-fashion-mnist package."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from tests.support import assert_same_axes, dimred, read

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


@pytest.mark.skipif(not FOLDER.is_dir(), reason=f"Fashion-MNIST is not installed in {FOLDER}")
def test_both_jobs_on_two_workers_agree_with_scikit_learn(tmp_path, source):
    images = FOLDER / "train-images-idx3-ubyte.gz"
    dimred("ingest", images, source)
    rows = np.frombuffer(gzip.decompress(images.read_bytes()), "u1", offset=16).reshape(-1, 784)
    np.testing.assert_array_equal(read(source, "X"), rows.reshape(-1, 28, 28))
    rows, labels = rows.astype(np.float64), read(source, "labels")

    dimred("pca", source, tmp_path / "pca", "-k", 50, "--workers", 2)
    pca = PCA(50, svd_solver="covariance_eigh").fit(rows)
    variances = read(tmp_path / "pca", "model/explained_variance")
    np.testing.assert_allclose(variances, pca.explained_variance_, rtol=1e-6)
    assert_same_axes(read(tmp_path / "pca", "embedding"), pca.transform(rows), 1e-4)

    dimred("lda", source, tmp_path / "lda", "--workers", 2)
    lda = LinearDiscriminantAnalysis(solver="eigen").fit(rows, labels)
    expected = lda.transform(rows - rows.mean(axis=0))
    assert_same_axes(read(tmp_path / "lda", "embedding"), expected, 1e-4)
    dimred("predict", tmp_path / "lda", source, tmp_path / "classes", "--workers", 2)
    assert (read(tmp_path / "classes", "labels") != lda.predict(rows)).sum() <= 2
