import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from dimred_dask.cluster.runner import thread_runner
from dimred_dask.errors import InputError
from dimred_dask.methods import pca
from dimred_dask.methods.base import Problem
from dimred_dask.methods.rows import Rows
from dimred_dask.runs.progress import Progress
from dimred_dask.settings import PCASettings
from tests.support import apply, assert_same_axes, correlated, counts, fit, read, write_store

ROUTES = ["covariance", "row gram", "krylov"]


def reference(values, count=None, standardize=False, whiten=False):
    values = np.asarray(values.toarray() if sparse.issparse(values) else values, np.float64)
    values = values.reshape(len(values), -1)
    if standardize:
        values = StandardScaler().fit_transform(values)
    model = PCA(count, svd_solver="full", whiten=whiten).fit(values)
    return model, model.transform(values)


def assert_matches(out, values, count, tolerance, **settings):
    model, embedding = reference(values, count, **settings)
    for name in ("explained_variance", "explained_variance_ratio"):
        np.testing.assert_allclose(
            read(out, f"model/{name}"), getattr(model, f"{name}_"), tolerance
        )
    assert_same_axes(read(out, "model/components").T, model.components_.T, 100 * tolerance)
    assert_same_axes(read(out, "embedding"), embedding, 100 * tolerance)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["float64", "float32", "uint8", "sparse"])
@pytest.mark.parametrize("scaled", [False, True])
def test_every_route_equals_an_svd(source, out, route, kind, scaled, block_bytes, float32_products):
    block_bytes(100_000)
    values = correlated(300, 400)
    if kind == "sparse":
        values = counts(300, 400, 0.05)
    elif kind == "uint8":
        values = np.clip(values * 4 + 128, 0, 255).astype(kind)
    else:
        values = values.astype(kind)
    write_store(source, values, chunks=(500,) if kind == "sparse" else (25, 400))
    plan = fit("pca", source, out, route, components=6, standardize=scaled, whiten=scaled)["plan"]
    assert plan["route"] == route
    tolerance = 1e-7 if kind in ("float64", "sparse") else 2e-6
    assert_matches(out, values, 6, tolerance, standardize=scaled, whiten=scaled)
    apply("transform", out, source, out.with_name("again"))
    np.testing.assert_allclose(
        read(out.with_name("again"), "embedding"),
        read(out, "embedding"),
        atol=2e-3 * tolerance / 1e-6,
    )


@pytest.mark.parametrize("route", ROUTES)
def test_signs_equal_scikit_learns(source, out, route):
    values = correlated(300, 400, seed=3)
    fit("pca", write_store(source, values), out, route, components=5)
    model, embedding = reference(values, 5)
    np.testing.assert_allclose(read(out, "model/components"), model.components_, atol=1e-5)
    np.testing.assert_allclose(read(out, "embedding"), embedding, atol=1e-3)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("share", [0.5, 0.995])
def test_share_of_variance(source, out, route, share):
    values = correlated(320, 400, decay=0.93)
    fit("pca", write_store(source, values), out, route, variance=share)
    assert_matches(out, values, reference(values, share)[0].n_components_, 1e-7)


def test_share_beyond_what_the_iterative_route_can_hold(source, out):
    write_store(source, np.random.default_rng(0).standard_normal((320, 400)))
    with pytest.raises(InputError, match=r"needs more than the 64 components"):
        fit("pca", source, out, "krylov", variance=0.9)


def test_all_of_the_variance_leaves_out_null_axes(source, out):
    values = correlated(50, 3)
    fit("pca", write_store(source, np.hstack([values, values])), out, variance=1)
    assert read(out, "embedding").shape == (50, 3)


@pytest.mark.parametrize("fast", [False, True])
def test_large_offset_in_float32(source, out, block_bytes, request, fast):
    if fast:
        request.getfixturevalue("float32_products")
    block_bytes(64)
    steps = np.arange(-2, 3)[:, None]
    write_store(source, (1e6 + steps * [3, 4]).astype("f4"), chunks=(2, 2))
    assert fit("pca", source, out)["plan"]["blocks"] == 3
    np.testing.assert_allclose(read(out, "model/components")[0], [0.6, 0.8], atol=1e-12)
    np.testing.assert_allclose(read(out, "model/explained_variance"), [62.5, 0], atol=1e-10)
    assert read(out, "model/explained_variance").min() >= 0
    np.testing.assert_allclose(read(out, "embedding")[:, 0], 5 * steps[:, 0], atol=1e-5)


def test_uint8_does_not_wrap(source, out, float32_products):
    fit("pca", write_store(source, np.tile([[0], [250]], (50_000, 1)).astype("u1")), out)
    assert read(out, "model/mean") == [125]
    population = read(out, "model/explained_variance") * 99_999 / 100_000
    np.testing.assert_allclose(population, 15_625, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_default_options_are_exact_on_a_flat_spectrum(source, out, dtype):
    values = np.random.default_rng(0).standard_normal((2000, 60)).astype(dtype)
    fit("pca", write_store(source, values), out)
    expected = np.linalg.svd(values - values.mean(0, dtype="f8"), compute_uv=False) ** 2 / 1999
    np.testing.assert_allclose(read(out, "model/explained_variance"), expected, rtol=1e-10)


def test_iteration_converges_on_a_flat_spectrum(source, out):
    values = np.random.default_rng(0).standard_normal((900, 600))
    fit("pca", write_store(source, values), out, "krylov", components=4)
    assert_matches(out, values, 4, 1e-6)


def fit_dask(values, settings):
    problem = Problem(*values.shape, values.size)
    with thread_runner(Progress(), 2) as runner:
        route = pca.METHOD.routes(problem, settings)[0]
        model = pca.METHOD.fit(Rows(runner, values), problem, settings, route, 0).model
        return runner.fetch(lambda fitted: fitted, model)


@pytest.mark.parametrize("mirrored", [False, True])
def test_chunking_changes_nothing(tmp_path, block_bytes, mirrored):
    block_bytes(8000)
    values = correlated(90, 40)
    if mirrored:
        values = values[:, :1] * [1, -1]
    count = 1 if mirrored else 10
    model = fit_dask(da.from_array(values, ((1, 0, 60, 29), -1)), PCASettings(count))
    embedding = model.transform(values)["embedding"]
    for number, chunks in enumerate([(30, 40), (90, 7), (13, 11)]):
        out = tmp_path / f"out{number}"
        fit(
            "pca",
            write_store(tmp_path / f"in{number}", values, chunks=chunks),
            out,
            components=count,
        )
        np.testing.assert_allclose(read(out, "model/components"), model.components, atol=1e-10)
        np.testing.assert_allclose(read(out, "embedding"), embedding, atol=1e-10)
    assert not mirrored or model.components[0, 0] > 0


@given(
    rows=st.integers(2, 40),
    columns=st.integers(1, 12),
    block=st.integers(1, 15),
    offset=st.sampled_from([0, 1e3, 1e7]),
    seed=st.integers(0, 100),
)
def test_variances_of_any_small_table(rows, columns, block, offset, seed):
    values = np.random.default_rng(seed).integers(-9, 9, (rows, columns)).astype(float)
    values[0] += 20
    model = fit_dask(da.from_array(values + offset, (block, -1)), PCASettings())
    expected = np.linalg.svd(values - values.mean(axis=0), compute_uv=False) ** 2 / (rows - 1)
    np.testing.assert_allclose(model.explained_variance, expected, atol=1e-7 * expected[0])
    np.testing.assert_allclose(
        model.components @ model.components.T, np.eye(model.width), atol=1e-9
    )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("dtype", "least"), [("f4", 1e-4), ("f8", 1e-6)])
def test_small_variances_get_more_precision(source, out, route, dtype, least, float32_products):
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.standard_normal((400, 5)))[0].T
    values = (rng.standard_normal((300, 5)) * np.geomspace(1, least, 5) @ axes).astype(dtype)
    timings = fit("pca", write_store(source, values), out, route, components=5)["timings"]
    assert_matches(out, values, 5, 1e-6)
    assert ("refine" in timings) == (dtype == "f8")


def test_columns_of_very_different_sizes(source, out):
    rng = np.random.default_rng(0)
    values = correlated(500, 6) * np.geomspace(1e-3, 1e6, 6)[rng.permutation(6)]
    fit("pca", write_store(source, values), out)
    assert_matches(out, values, 6, 1e-6)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_float32_neither_overflows_nor_underflows(source, out, route, size, float32_products):
    values = (correlated(300, 400) * size).astype("f4")
    fit("pca", write_store(source, values), out, route, components=3)
    assert_matches(out, values, 3, 1e-6)


@pytest.mark.parametrize("route", ["covariance", "row gram"])
def test_null_axes_are_orthonormal_and_whiten_to_zero(source, out, route):
    values = correlated(20, 300)
    values[10:] = values[:10]
    values[:, 7] = 0.1
    fit("pca", write_store(source, values), out, route, whiten=True, standardize=True)
    components, embedding = read(out, "model/components"), read(out, "embedding")
    np.testing.assert_allclose(components @ components.T, np.eye(20), atol=1e-9)
    np.testing.assert_allclose(embedding[:, :9].std(axis=0, ddof=1), 1)
    assert not embedding[:, 9:].any() and not components[:9, 7].any()


def test_iteration_on_data_of_lower_rank_than_asked(source, out):
    values = correlated(300, 4) @ np.random.default_rng(1).standard_normal((4, 400))
    fit("pca", write_store(source, values), out, "krylov", components=10)
    variances, components = read(out, "model/explained_variance"), read(out, "model/components")
    np.testing.assert_allclose(variances[:4], reference(values, 4)[0].explained_variance_, 1e-9)
    assert not variances[4:].any()
    np.testing.assert_allclose(components @ components.T, np.eye(10), atol=1e-9)


@pytest.mark.parametrize("route", ["covariance", "krylov"])
def test_repeated_variances_are_all_found(source, out, route):
    values = sparse.csr_array(np.eye(1400)[np.arange(2800) % 1400])
    fit("pca", write_store(source, values), out, route, components=12)
    np.testing.assert_allclose(read(out, "model/explained_variance"), 2 / 2799, rtol=1e-9)


@pytest.mark.parametrize("route", ROUTES)
def test_sparse_column_with_a_large_offset(source, out, route, block_bytes):
    block_bytes(20_000)
    values = counts(300, 400, 0.03).tolil()
    values[:, 5] = 1e9 + 3 * np.random.default_rng(0).standard_normal((300, 1))
    values[:, 6] = 0.1
    fit("pca", write_store(source, values), out, route, components=4, standardize=True)
    assert_matches(out, values, 4, 1e-6, standardize=True)


def test_well_filled_sparse_input(source, out):
    values = counts(200, 30, 0.8, dtype="i4")
    fit("pca", write_store(source, values), out, components=5)
    assert_matches(out, values, 5, 1e-9)


def test_constant_columns_carry_no_weight(source, out):
    values = correlated(50, 4)
    values[:, [0, 2]] = [0.1, 1e9]
    fit("pca", write_store(source, values), out, standardize=True)
    np.testing.assert_array_equal(read(out, "model/components")[2:], np.eye(4)[[0, 2]])
    assert not read(out, "embedding")[:, 2:].any()


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.ones((5, 3)), {}, "Every column is constant"),
        (np.ones((1, 3)), {}, "at least 2 rows"),
        (np.eye(5, 3), {"components": 4}, "-k must be from 1 to 3"),
        (np.eye(3, 5), {"components": 4}, "-k must be from 1 to 3"),
        (np.eye(3) * 1e200, {}, "too large"),
    ],
)
def test_refusals(source, out, values, options, message):
    with pytest.raises(InputError, match=message):
        fit("pca", write_store(source, values), out, **options)
    assert not out.exists()


@pytest.mark.parametrize("scaled", [False, True])
def test_reconstruct_returns_the_inputs_units_and_shape(tmp_path, source, out, scaled):
    values = correlated(60, 24).reshape(60, 2, 3, 4)
    names = [f"pixel {number}" for number in range(24)]
    write_store(source, values, feature_names=names)
    fit("pca", source, out, standardize=scaled, whiten=scaled)
    apply("reconstruct", out, out, tmp_path / "back")
    np.testing.assert_allclose(read(tmp_path / "back", "X"), values, atol=1e-9)
    assert read(tmp_path / "back", "feature_names").tolist() == names


def test_reconstruct_denoises(tmp_path, source, out):
    rng = np.random.default_rng(0)
    clean = rng.standard_normal((500, 3)) @ rng.standard_normal((3, 60))
    noisy = clean + 0.3 * rng.standard_normal(clean.shape)
    fit("pca", write_store(source, noisy), out, components=3)
    apply("reconstruct", out, out, tmp_path / "back")
    model, embedding = reference(noisy, 3)
    np.testing.assert_allclose(read(tmp_path / "back", "X"), model.inverse_transform(embedding))
    assert np.std(read(tmp_path / "back", "X") - clean) < 0.1


@pytest.mark.parametrize("values", [correlated(200, 50), counts(200, 50, 0.1)])
@pytest.mark.parametrize("standardize", [False, True])
def test_score_is_the_reconstruction_error(tmp_path, source, out, values, standardize):
    fit("pca", write_store(source, values), out, components=4, standardize=standardize, whiten=True)
    apply("score", out, source, tmp_path / "scores")
    model, embedding = reference(values, 4, standardize)
    values = values.toarray() if sparse.issparse(values) else values
    values = StandardScaler().fit_transform(values) if standardize else values
    expected = ((values - model.inverse_transform(embedding)) ** 2).mean(axis=1)
    np.testing.assert_allclose(read(tmp_path / "scores", "score"), expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("route", "shape"),
    [("covariance", (1300, 1250)), ("row gram", (1250, 1300)), ("krylov", (500, 400))],
)
def test_a_dominant_column_does_not_drown_the_others(source, out, route, shape):
    values = correlated(*shape)
    values[:, 0] = 1.7e9 + np.linspace(0, 3e9, len(values))
    values[:, 5] *= 1e4
    fit("pca", write_store(source, values), out, route, components=4)
    assert_matches(out, values, 4, 1e-6)


def test_a_dominant_column_in_sparse_input(source, out):
    values = counts(500, 600, 0.02).tolil()
    values[:, 0] = 1e7 * np.random.default_rng(0).standard_normal((500, 1))
    fit("pca", write_store(source, values), out, "krylov", components=4)
    assert_matches(out, values, 4, 1e-6)
