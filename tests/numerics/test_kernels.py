from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from dimred_dask.numerics import krylov, sparse_kernels
from dimred_dask.numerics.columns import column_moments, merge_column_moments
from dimred_dask.numerics.moments import block_moments, merge_moments
from dimred_dask.numerics.products import Centred

seeds = st.integers(0, 1000)


def pieces(rng, rows):
    return np.split(np.arange(rows), np.unique(rng.integers(1, rows, 3)))


@given(seeds, st.sampled_from([0, 2**20]), st.sampled_from([np.float32, np.float64]), st.booleans())
def test_moments_equal_exact_arithmetic(seed, offset, precision, thin):
    rng = np.random.default_rng(seed)
    values = rng.integers(-50, 50, (40, 12)) * (rng.random((40, 12)) < (0.05 if thin else 1))
    values[:, 0] += offset
    groups = rng.choice([3, 8, 11], 40)
    stored = sparse.csr_array(values.astype("f4")) if thin else values.astype("f4")
    total = merge_moments(
        *(
            block_moments(stored[rows], groups[rows], precision=precision)
            for rows in pieces(rng, 40)
        )
    )
    exact = np.vectorize(Fraction)(values.astype(object))
    means = np.array([exact[groups == group].mean(axis=0) for group in total.groups])
    residuals = exact - means[np.searchsorted(total.groups, groups)]
    scatter = (residuals.T @ residuals).astype(float)
    tolerance = 1e-6 if precision == np.float32 else 1e-10
    np.testing.assert_allclose(total.scatter, scatter, atol=tolerance * max(1, scatter.max()))
    np.testing.assert_allclose(total.means, means.astype(float), atol=50 * tolerance, rtol=0)


@given(seeds, st.booleans())
def test_column_moments_pass_over_missing_values(seed, thin):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((30, 5)) * (rng.random((30, 5)) < 0.6)
    values[:, 0] = 0.1
    values[1:][rng.random((29, 5)) < 0.3] = np.nan
    stored = sparse.csr_array(values) if thin else values
    total = merge_column_moments(*(column_moments(stored[rows]) for rows in pieces(rng, 30)))
    np.testing.assert_allclose(total.means, np.nanmean(values, axis=0), atol=1e-12)
    np.testing.assert_allclose(total.squares / total.counts, np.nanvar(values, axis=0), atol=1e-12)
    assert total.squares[0] == 0


@pytest.mark.parametrize("tile", [1, 50, 10_000])
def test_sparse_gram_with_empty_and_full_rows(monkeypatch, tile):
    monkeypatch.setattr(sparse_kernels, "GRAM_TILE", tile)
    values = sparse.random_array((200, 70), density=0.1, rng=0).toarray()
    values[:3], values[50], values[-2:] = 0, 1, 0
    np.testing.assert_allclose(sparse_kernels.gram(sparse.csr_array(values)), values.T @ values)


@pytest.mark.parametrize("density", [0.02, 0.5])
@pytest.mark.parametrize("thin", [False, True])
def test_centred_products_across_tiles(density, thin):
    rng = np.random.default_rng(0)
    values = sparse.random_array((700, 1500), density=density, rng=0).toarray()
    values[:, 3] += 1e6
    means, right, left = values.mean(axis=0), rng.random((1500, 3)), rng.random((700, 3))
    centred = Centred(sparse.csr_array(values) if thin else values, means, np.float64)
    np.testing.assert_allclose(centred.times(right), (values - means) @ right, atol=1e-9)
    np.testing.assert_allclose(centred.transposed_times(left), (values - means).T @ left, atol=1e-9)


@given(seeds, st.integers(3, 70), st.integers(1, 70), st.sampled_from([3, 6]))
def test_lanczos_on_any_rank_and_multiplicity(seed, size, rank, blocks):
    rng = np.random.default_rng(seed)
    spectrum = np.sort(rng.integers(1, 12, size) * (np.arange(size) < rank))[::-1]
    turn = np.linalg.qr(rng.standard_normal((size, size)))[0]
    matrix, state = turn * spectrum @ turn.T, krylov.start(size, 8, seed)
    for _ in range(200):
        state = krylov.step(state, matrix @ state.block, 8 * blocks)
        if state.converged(3, 1e-8):
            break
    vectors = state.vectors(3)
    np.testing.assert_allclose(state.values[:3], spectrum[:3], atol=1e-9)
    np.testing.assert_allclose(matrix @ vectors, vectors * spectrum[:3], atol=1e-6)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(3), atol=1e-10)
