import shutil
from collections import namedtuple

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

from dimred_dask.cluster.resources import Capacity
from dimred_dask.errors import InputError
from dimred_dask.methods.knn import following, routes, search
from dimred_dask.numerics.compiled import processor_features
from dimred_dask.numerics.neighbors import cells, keys, leads, recall, space
from dimred_dask.runs.knn import KNNJob
from dimred_dask.settings import InputSettings, KNNSettings
from tests.support import apply, counts, fit, read, write_store


@pytest.fixture
def small_regions(monkeypatch):
    monkeypatch.setattr(routes, "LEAST_REGION_ROWS", 100)


def clustered(rows, columns, hidden=8, seed=0, noise=0.02):
    """Clusters on a low-dimensional sheet, where approximation pays."""
    rng = np.random.default_rng(0)
    centres, sheet = 3 * rng.standard_normal((20, hidden)), rng.standard_normal((hidden, columns))
    rng = np.random.default_rng(seed + 1)
    points = centres[rng.integers(20, size=rows)] + rng.standard_normal((rows, hidden))
    return (points @ sheet + noise * rng.standard_normal((rows, columns))).astype("f4")


def sheets(rows, columns, clusters=40, apart=1):
    """Clusters that overlap, each in directions of its own. Cell centres say little about them."""
    rng = np.random.default_rng(0)
    parts = [
        rng.standard_normal((rows // clusters, 10)) @ rng.standard_normal((10, columns)) * width
        + apart * rng.standard_normal(columns)
        for width in rng.uniform(0.3, 1, clusters)
    ]
    return rng.permutation(np.concatenate(parts)).astype("f4")


@pytest.fixture
def always_leads(monkeypatch):
    monkeypatch.setattr(recall, "LEAD_VISITS", -np.inf)


def true_distances(queries, stored, metric):
    queries, stored = (
        np.asarray(x.toarray() if sparse.issparse(x) else x, "f8") for x in (queries, stored)
    )
    if metric == "euclidean":
        return cdist(queries, stored)
    ours, theirs = (~x.any(axis=1) for x in (queries, stored))
    distances = np.where(ours[:, None] | theirs, 1, cdist(queries, stored, "cosine"))
    return np.where(ours[:, None] & theirs, 0, distances)


def recall_of(out, values, metric="euclidean", stored=None, rows=slice(None)):
    """Also checks that neighbours are distinct, sorted, not the row itself, and truly that far."""
    indices, distances = read(out, "indices")[rows], read(out, "distances")[rows]
    true = true_distances(values[rows], values if stored is None else stored, metric)
    if stored is None:
        true[np.arange(len(true)), np.arange(values.shape[0])[rows]] = np.inf
    slack = 1e-6 if metric == "cosine" else 0
    np.testing.assert_allclose(distances, np.take_along_axis(true, indices, 1), 1e-5, slack)
    assert (np.diff(distances) >= 0).all() and (np.diff(np.sort(indices)) > 0).all()
    last = np.partition(true, indices.shape[1] - 1)[:, indices.shape[1] - 1, None]
    return np.mean(distances <= last * (1 + 1e-5) + slack)


@given(
    rows=st.integers(2, 500),
    columns=st.sampled_from([1, 2, 7, 41, 90]),
    kind=st.sampled_from(["f4", "f8", "u1", "sparse"]),
    metric=st.sampled_from(["euclidean", "cosine"]),
    count=st.integers(1, 130),
    seed=st.integers(0, 100),
)
def test_exact_search_equals_brute_force(
    tmp_path_factory, small_regions, block_bytes, rows, columns, kind, metric, count, seed
):
    block_bytes(20_000)
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("knn")
    if kind == "sparse":
        values = counts(rows, columns, 0.15, seed, "f4")
        values = values if values.nnz else sparse.eye_array(rows, columns, format="csr", dtype="f4")
    else:
        values = (rng.random((rows, columns)) * (3 if kind == "u1" else 1)).astype(kind)
    count = min(count, rows - 1)
    fit(
        "knn",
        write_store(folder / "in", values),
        folder / "out",
        neighbors=count,
        metric=metric,
        exact=True,
        absent_chunks="fill",
    )
    assert recall_of(folder / "out", values, metric) == 1
    if kind in ("u1", "sparse") and metric == "euclidean":
        true = true_distances(values, values, metric) + np.diag(np.full(rows, np.inf))
        np.testing.assert_array_equal(
            read(folder / "out", "indices"), np.argsort(true, kind="stable")[:, :count]
        )


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_projected_rows_are_searched_exactly(source, out, metric, dtype):
    values = (clustered(9000, 200, hidden=20, noise=0.3) + 100 * (metric == "euclidean")).astype(
        dtype
    )
    values[100:140] = values[7]
    assert space.choose_space(values, metric == "cosine", np.random.default_rng(0)).axes is not None
    fit("knn", write_store(source, values), out, exact=True, metric=metric)
    assert recall_of(out, values, metric, rows=slice(None, None, 9)) == 1


@pytest.mark.parametrize(("metric", "dtype"), [("euclidean", "f4"), ("cosine", "f8")])
def test_coded_rows_are_searched_exactly(tmp_path, source, out, metric, dtype):
    values = np.random.default_rng(0).standard_t(4, (5200, 270)).astype(dtype)
    values[100:140], values[150], values[160:200] = values[7], 0, values[8] + values[160:200] / 1e4
    values, new = values[:5000], values[5000:] * np.geomspace(1e-3, 1e3, 200, dtype=dtype)[:, None]
    chosen = space.choose_space(values, metric == "cosine", np.random.default_rng(0))
    assert chosen.origin is not None or "+avx2" not in processor_features()
    fit("knn", write_store(source, values), out, exact=True, metric=metric)
    assert recall_of(out, values, metric, rows=slice(1000)) == 1
    apply("transform", out, write_store(tmp_path / "new", new), tmp_path / "found")
    assert recall_of(tmp_path / "found", new, metric, stored=values) == 1


def test_copies_list_copies_whatever_the_chunks(tmp_path, block_bytes):
    block_bytes(100)
    values = np.random.default_rng(0).random((10, 4))
    values[3:8] = values[3]
    for chunks in (5, 3, 10):
        out = tmp_path / f"out{chunks}"
        fit(
            "knn",
            write_store(tmp_path / f"in{chunks}", values, chunks=(chunks, 4)),
            out,
            neighbors=3,
        )
        assert recall_of(out, values) == 1 and not read(out, "distances")[3:8].any()
        assert read(out, "indices")[3:8].tolist() == [
            [4, 5, 6],
            [3, 5, 6],
            [3, 4, 6],
            [3, 4, 5],
            [3, 4, 5],
        ]


@pytest.mark.parametrize(("columns", "metric"), [(30, "euclidean"), (150, "cosine")])
@pytest.mark.parametrize("wanted", [0.9, 0.99])
def test_the_promised_recall_holds_on_other_rows(source, out, monkeypatch, columns, metric, wanted):
    monkeypatch.setattr(search, "TRIAL_WORTH_ROWS", 0 if wanted == 0.9 else 10**6)
    values = clustered(30_000, columns, hidden=14)
    metrics = fit("knn", write_store(source, values), out, recall=wanted, metric=metric)["metrics"]
    assert not metrics["exact"] and wanted <= metrics["recall"] < 1
    found = recall_of(out, values, metric, rows=slice(None, None, 30))
    assert abs(found - metrics["recall"]) < 5 * metrics["recall_error"]


def test_a_search_that_falls_short_is_widened(source, out, monkeypatch):
    choose = recall.choose_reach
    monkeypatch.setattr(
        recall, "choose_reach", lambda *given: choose(*given) - 0.2 * (given[-1] is None)
    )
    outcome = fit("knn", write_store(source, clustered(20_000, 30, hidden=14)), out)
    assert "wider search" in outcome["timings"] and outcome["metrics"]["recall"] >= 0.99


@pytest.mark.parametrize(("count", "columns"), [(1, 24), (15, 24), (40, 24), (15, 300)])
def test_leads_keep_the_promise(source, out, always_leads, count, columns):
    values = sheets(24_000, columns)
    values[500:560] = values[3]
    outcome = fit("knn", write_store(source, values), out, neighbors=count)
    assert "number rows" in outcome["timings"]
    assert "follow leads" in outcome["timings"] or count == 1
    assert recall_of(out, values, rows=slice(None, None, 16)) > 0.985


@pytest.mark.parametrize(
    ("columns", "clusters", "apart"), [(320, 240, 2), (64, 400, 5)], ids=["wide", "narrow"]
)
def test_leads_join_clusters_that_planes_have_scattered(
    source, out, request, columns, clusters, apart
):
    if columns <= 64:  # so few narrow rows are quicker to search plainly
        request.getfixturevalue("always_leads")
    values = sheets(24_000, columns, clusters, apart)
    outcome = fit("knn", write_store(source, values), out, recall=0.995)
    assert "number rows" in outcome["timings"]
    assert recall_of(out, values, rows=slice(None, None, 40)) > 0.99


def test_rows_whose_nearest_cells_hold_too_few_get_all_their_neighbours(
    source, out, always_leads, monkeypatch
):
    monkeypatch.setattr(following, "MOST_CELLS", 1)
    values = sheets(12_000, 100)
    assert "number rows" in fit("knn", write_store(source, values), out, neighbors=60)["timings"]
    assert recall_of(out, values, rows=slice(None, None, 16)) > 0.985


def test_a_lead_is_followed_once():
    # Place 0 links to 1, which links into cell 1 as before, and newly into cell 2.
    before = np.full((3 * 64, leads.LINKS), keys.NO_ROW, np.uint32)
    before[0, 0], before[1, :2] = 1, (64, 65)
    now = before.copy()
    now[1, :3] = 128, 66, 64
    links, wanted = leads.Links.since(now, before), leads.Leads.empty(3, 3)
    for is_wanted in (True, False):
        leads.mark_leads(wanted, links, links, 0, is_wanted)
    assert [values.tolist() for values in wanted.visits()] == [[2], [0], [1]]


@pytest.mark.parametrize(("columns", "further"), [(24, 3), (300, 3), (24, 0)])
def test_where_leads_run_out_a_search_goes_on_or_starts_afresh(
    source, out, always_leads, monkeypatch, columns, further
):
    monkeypatch.setattr(following, "MOST_ROUNDS", 0)
    monkeypatch.setattr(following, "MOST_FURTHER", further)
    monkeypatch.setattr(following, "MOST_CELLS", 4)
    values = sheets(24_000, columns, apart=2)
    stages = fit("knn", write_store(source, values), out)["timings"]
    assert "first search" in stages
    assert ("further search" in stages) == ("number rows" in stages) == bool(further)
    assert recall_of(out, values, rows=slice(None, None, 16)) > 0.985


def test_uniform_high_dimensional_rows_are_searched_exactly(source, out):
    values = np.random.default_rng(0).random((12_000, 128), "f4")
    outcome = fit("knn", write_store(source, values), out)
    assert outcome["plan"]["route"] == "approximate" and outcome["metrics"]["exact"]
    assert "first search" not in outcome["timings"]
    assert recall_of(out, values, rows=slice(None, None, 12)) == 1


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_rows_equal_scikit_learn(source, out, metric):
    values = counts(11_000, 500, 0.04, dtype="f4")
    values.data *= np.random.default_rng(0).random(values.nnz, "f4") + 0.5
    assert fit("knn", write_store(source, values), out, metric=metric)["metrics"]["recall"] >= 0.99
    expected, _ = (
        NearestNeighbors(n_neighbors=16, metric=metric).fit(values).kneighbors(values[:500])
    )
    assert np.isclose(read(out, "distances")[:500], expected[:, 1:], atol=1e-4).mean() > 0.95
    assert recall_of(out, values, metric, rows=slice(500)) > 0.985


def test_the_last_of_50_000_rows(source, out):
    values = np.random.default_rng(0).random((50_000, 3))
    fit("knn", write_store(source, values), out, exact=True, neighbors=5)
    np.testing.assert_array_equal(read(out, "indices"), KDTree(values).query(values, 6)[1][:, 1:])


@pytest.mark.parametrize("rows", [30_000_000, 100_000_000])
def test_a_plan_for_very_many_rows(source, rows):
    zarr.create_array(source, shape=(rows, 50), chunks=(100_000, 50), dtype="f4")
    job = KNNJob(source, KNNSettings(neighbors=90), InputSettings(absent_chunks="fill"))
    plan = job.plan(Capacity(10, 2, 2 * 10**9, 2 * 10**10))
    assert plan["scratch_bytes"] > 8 * rows * 90 and plan["projected_memory"] < 2 * 10**9
    assert plan["blocks"] + rows / plan["region_rows"] < 2000


def test_surplus_copies_are_nobodys_candidates():
    values = np.random.default_rng(0).random((20_000, 8), "f4")
    values[1000:] = values[0]
    made = cells.make_cells(cells.Points(np.arange(20_000), values, None, None), 16)
    assert np.isfinite(made.centre_panels[:, 0]).sum() < 40 and made.sizes.sum() == 20_000


@pytest.mark.parametrize("columns", [5, 100])
@pytest.mark.parametrize("kind", ["copies", "all copies", "uneven"])
def test_heavy_duplication_and_uneven_density(source, out, kind, columns):
    values = clustered(24_000, columns, hidden=4)
    if kind == "uneven":
        values[::2] *= 1e-7
        values[:5] *= 1e6
    else:
        values[:: 1 if kind == "all copies" else 2] = values[0]
    fit("knn", write_store(source, values), out)
    assert recall_of(out, values, rows=slice(None, None, 37)) >= 0.985


def test_ordinary_rows_get_no_cell_of_their_own_in_many_dimensions():
    values = np.random.default_rng(0).standard_normal((3000, 1000), "f4")
    sizes = cells.make_cells(cells.Points(np.arange(3000), values, None, None)).sizes
    assert np.mean(sizes < 8) < 0.1


def test_cells_do_not_mix_scales():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((40_000, 10)) * 10 ** rng.uniform(-6, 3, (40_000, 1))
    made = cells.make_cells(cells.Points(np.arange(40_000), values, None, None))
    lengths = np.linalg.norm(made.panels, axis=1)
    assert np.median(np.nanmax(lengths, axis=1) / np.nanmin(lengths, axis=1)) < 20


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_extreme_units(source, out, size):
    values = (np.random.default_rng(0).random((200, 4)) * size).astype("f4")
    fit("knn", write_store(source, values), out)
    assert recall_of(out, values) == 1


def test_a_distance_that_overflows_is_an_error(source, out):
    values = np.random.default_rng(0).random((200, 4), "f4")
    values[77] = 1e30
    with pytest.raises(InputError, match="Row 77 is too far"):
        fit("knn", write_store(source, values), out)


@pytest.mark.parametrize("missing", ["skip", "mean"])
def test_missing_values_keep_rows_aligned(tmp_path, source, out, block_bytes, missing):
    block_bytes(5000)
    values = np.random.default_rng(0).random((300, 5))
    values[97, 3] = values[150:220, 0] = np.nan
    write_store(source, values, chunks=(30, 5))
    with pytest.raises(InputError, match="NaN at row"):
        fit("knn", source, out)
    fit("knn", source, out, missing=missing, neighbors=4)
    kept = np.flatnonzero(np.isfinite(values).all(axis=1) | (missing == "mean"))
    clean = np.where(np.isnan(values), np.nanmean(values, axis=0), values)[kept]
    expected = kept[KDTree(clean).query(clean, 5)[1]]
    np.testing.assert_array_equal(read(out, "indices")[kept], expected[:, 1:])
    assert (np.delete(read(out, "indices"), kept, axis=0) == -1).all()
    apply("transform", out, source, tmp_path / "again")
    np.testing.assert_array_equal(read(tmp_path / "again", "indices")[kept], expected[:, :4])


@pytest.mark.parametrize("stored_kind", ["dense", "sparse"])
@pytest.mark.parametrize("new_kind", ["dense", "sparse", "float64"])
@pytest.mark.parametrize("columns", [20, 100])
def test_transform_finds_stored_neighbours(
    tmp_path, source, out, small_regions, stored_kind, new_kind, columns
):
    stored, new = (counts(rows, columns, 0.2, seed, "f4") for rows, seed in ((900, 0), (50, 1)))
    stored = stored if stored_kind == "sparse" else stored.toarray()
    new = (
        new
        if new_kind == "sparse"
        else new.toarray().astype("f8" if new_kind == "float64" else "f4")
    )
    fit("knn", write_store(source, stored), out, neighbors=7)
    shutil.rmtree(source)
    for name, rows in {
        "all": slice(None),
        "reversed": slice(None, None, -1),
        "one": slice(7, 8),
    }.items():
        apply("transform", out, write_store(tmp_path / name, new[rows]), tmp_path / f"{name}.out")
        assert recall_of(tmp_path / f"{name}.out", new[rows], stored=stored) == 1
        np.testing.assert_array_equal(
            read(tmp_path / f"{name}.out", "indices"), read(tmp_path / "all.out", "indices")[rows]
        )


def test_transform_of_many_rows_keeps_the_promise(tmp_path, source, out):
    stored, new = clustered(60_000, 30, hidden=8), clustered(5000, 30, hidden=8, seed=1)
    fit("knn", write_store(source, stored), out)
    metrics = apply("transform", out, write_store(tmp_path / "new", new), tmp_path / "found")[
        "metrics"
    ]
    assert not metrics["exact"] and metrics["recall"] >= 0.99
    assert recall_of(tmp_path / "found", new, stored=stored, rows=slice(None, None, 5)) > 0.985


def test_refusals_come_before_any_work(tmp_path, source, out, monkeypatch):
    write_store(source, np.eye(10))
    with pytest.raises(InputError, match="--neighbors must be from 1 to 9 for 10 rows, not 15"):
        fit("knn", source, out)
    with pytest.raises(InputError, match="--neighbors must be from 1 to 1,000"):
        fit("knn", source, out, neighbors=5000)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="of disk"):
        patch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100))
        fit("knn", source, out, neighbors=3)
    assert not out.exists()
    assert "model" not in fit("knn", source, out, neighbors=3, no_reference=True)["members"]
    for action, message in (("transform", "--no-reference"), ("score", "cannot score")):
        with pytest.raises(InputError, match=message):
            apply(action, out, source, tmp_path / "refused")


def test_a_search_widens_further_where_a_few_rows_miss_everything():
    reaches = np.random.default_rng(0).logistic(0, 0.06, (1024, 15))
    needs = recall.Needs(reaches, np.zeros((1024, 15, 1)), np.r_[np.ones(601), 9], np.zeros(1024))
    first = recall.choose_reach(needs, 0.99, -np.inf, None)
    steady, uneven = (
        recall.choose_reach(needs, 0.99, first, recall.Recall(0.9902, error, 1024)) - first
        for error in (0.0008, 0.002)
    )
    assert 0 < 1.5 * steady < uneven
