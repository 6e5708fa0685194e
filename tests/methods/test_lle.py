import shutil

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.linalg import subspace_angles
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits, make_s_curve
from sklearn.manifold import LocallyLinearEmbedding, trustworthiness

from dimred_dask.errors import DimredError, InputError
from dimred_dask.methods.lle import unrolling
from dimred_dask.methods.lle.method import LLE
from dimred_dask.numerics.lle import bottom, fill
from dimred_dask.runs import maps
from tests.support import apply, blobs, counts, fit, read, write_store


def s_curve(rows, seed=0):
    """The points, and their true coordinates on the sheet."""
    values, along = make_s_curve(rows, random_state=seed)
    return values, np.column_stack([along, values[:, 1]])


def recovered(embedding, truth):
    """The share of each true coordinate's variance that a linear map of the embedding explains."""
    design = np.column_stack([embedding, np.ones(len(embedding))])
    misfit = truth - design @ np.linalg.lstsq(design, truth)[0]
    return 1 - misfit.var(axis=0) / truth.var(axis=0)


def digits():
    """With a little noise, since ties among neighbours leave the answer open."""
    values = load_digits().data[:900]
    return values + 0.01 * np.random.default_rng(0).random(values.shape)


def weighted_counts():
    values = counts(500, 300, 0.1)
    values.data *= np.random.default_rng(0).random(values.nnz) + 0.5
    return values


@pytest.mark.parametrize(
    ("make", "components", "neighbors"),
    [
        (lambda: s_curve(1500)[0], 2, 12),
        (lambda: s_curve(150)[0].astype("f4"), 2, 12),
        (lambda: 1e6 + s_curve(800)[0], 1, 20),
        (digits, 5, 30),
        (weighted_counts, 3, 25),
    ],
)
def test_the_subspace_equals_scikit_learns(source, out, block_bytes, make, components, neighbors):
    block_bytes(10_000)
    values = make()
    outcome = fit(
        "lle", write_store(source, values), out, components=components, neighbors=neighbors
    )
    expected = LocallyLinearEmbedding(
        n_neighbors=neighbors, n_components=components, eigen_solver="dense"
    ).fit(values.toarray() if sparse.issparse(values) else values)
    embedding, metrics = read(out, "embedding"), outcome["metrics"]
    assert subspace_angles(embedding.astype("f8"), expected.embedding_).max() < 1e-4
    np.testing.assert_allclose(
        np.abs(embedding.T @ expected.embedding_), np.eye(components), atol=1e-4
    )
    assert metrics["reconstruction_cost"] == pytest.approx(expected.reconstruction_error_, 1e-4)
    assert metrics["eigen_residual"] < 1e-10 and not read(out, "piece").any()


def test_the_true_coordinates_of_an_s_curve_are_recovered(tmp_path, source, out):
    (values, truth), (new, new_truth) = s_curve(5000), s_curve(500, 1)
    assert recovered(values[:, [0, 2]], truth)[1] < 0.01
    fit("lle", write_store(source, values), out)
    apply("transform", out, write_store(tmp_path / "new", new), tmp_path / "placed")
    both = np.vstack([read(out, "embedding"), read(tmp_path / "placed", "embedding")])
    assert (recovered(both, np.vstack([truth, new_truth])) > [0.999, 0.85]).all()


@pytest.mark.parametrize("jitter", [0, 1e-5])
def test_a_repeated_row_does_not_capture_an_axis(source, out, jitter):
    values, truth = s_curve(300)
    rows = np.r_[np.arange(300), [7] * 15]
    values = values[rows] + jitter * np.random.default_rng(0).standard_normal((315, 3))
    fit("lle", write_store(source, values), out, neighbors=10)
    embedding = read(out, "embedding")
    assert np.abs(embedding[300:] - embedding[7]).max() <= 500 * jitter
    assert recovered(embedding, truth[rows])[0] > 0.95


def test_closed_classes_in_a_connected_graph_are_opened(source, out):
    values, truth = s_curve(600)
    rows = np.r_[np.arange(600), np.repeat([5, 50, 90], 15)]
    values = values[rows] + 1e-4 * np.random.default_rng(0).standard_normal((645, 3))
    metrics = fit("lle", write_store(source, values), out, neighbors=10)["metrics"]
    assert (metrics["pieces"], metrics["repaired_pieces"]) == (1, 1)
    assert recovered(read(out, "embedding"), truth[rows])[0] > 0.97


@pytest.mark.parametrize("components", [1, 2])
def test_two_far_arcs_are_both_unrolled_and_set_apart(tmp_path, source, out, components):
    angle = np.linspace(0, 4, 100) + 0.01 * np.random.default_rng(0).random(100)
    arc = np.column_stack([np.cos(angle), np.sin(angle)])
    values = np.stack([arc, arc + 1000], axis=1).reshape(200, 2)
    outcome = fit("lle", write_store(source, values), out, components=components, neighbors=8)
    embedding = read(out, "embedding")
    assert outcome["metrics"]["pieces"] == 2 and read(out, "piece").tolist() == [0, 1] * 100
    one, other = embedding[::2], embedding[1::2]
    assert one[:, 0].max() < other[:, 0].min()
    for piece in (one, other):
        assert abs(stats.spearmanr(piece[:, 0], angle).statistic) > 0.999
        assert (np.ptp(piece, axis=0) > 0.4 * np.ptp(embedding, axis=0)).all()
    apply("transform", out, write_store(tmp_path / "new", values + 1e-3), tmp_path / "placed")
    np.testing.assert_array_equal(read(tmp_path / "placed", "piece"), read(out, "piece"))
    np.testing.assert_allclose(read(tmp_path / "placed", "embedding"), embedding, atol=0.005)


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("neighbors", [3, 4])
def test_few_neighbours_still_give_a_meaningful_answer(source, out, seed, neighbors):
    values = np.random.default_rng(seed).random((1000, 3))
    fit("lle", write_store(source, values), out, neighbors=neighbors)
    embedding = read(out, "embedding")
    assert trustworthiness(values, embedding) > 0.85
    assert stats.pearsonr(pdist(values), pdist(embedding)).statistic > 0.5


def test_many_small_pieces_do_not_overlap(source, out):
    values = np.random.default_rng(0).random((300, 3))
    pieces = fit("lle", write_store(source, values), out, neighbors=1)["metrics"]["pieces"]
    embedding, piece = read(out, "embedding"), read(out, "piece")
    assert pieces > 50 and (np.diff(np.bincount(piece)) <= 0).all()
    for number in range(pieces):
        low, high = embedding[piece == number].min(axis=0), embedding[piece == number].max(axis=0)
        assert (piece[((low <= embedding) & (embedding <= high)).all(axis=1)] == number).all()


@pytest.mark.parametrize("distinct", [1, 2, 4])
def test_few_distinct_rows(source, out, distinct):
    fit("lle", write_store(source, np.eye(4)[np.arange(50) % distinct]), out, components=3)
    assert len(np.unique(read(out, "embedding"), axis=0)) == distinct
    assert np.isfinite(read(out, "embedding")).all()


@pytest.mark.parametrize("new_kind", ["dense", "sparse"])
@pytest.mark.parametrize("stored_kind", ["dense", "sparse"])
def test_new_rows_are_placed_as_by_scikit_learn(
    tmp_path, source, out, block_bytes, stored_kind, new_kind
):
    values = digits()
    forms = {"dense": np.asarray, "sparse": sparse.csr_array}
    fit("lle", write_store(source, forms[stored_kind](values[50:])), out, neighbors=30)
    apply("transform", out, source, tmp_path / "again")
    np.testing.assert_array_equal(read(tmp_path / "again", "embedding"), read(out, "embedding"))
    shutil.rmtree(source)
    expected = LocallyLinearEmbedding(n_neighbors=30).fit(values[50:])
    expected.embedding_ = read(out, "embedding")
    for name, rows in {"all": range(50), "reversed": range(49, -1, -1), "one": [7]}.items():
        new = write_store(tmp_path / name, forms[new_kind](values[rows]))
        apply("transform", out, new, tmp_path / f"{name}.out")
        found = read(tmp_path / f"{name}.out", "embedding")
        np.testing.assert_allclose(found, expected.transform(values[rows]), atol=1e-10)
        block_bytes(7 * 8 * 64)


@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_extreme_units_change_nothing(tmp_path, unit):
    placed = []
    for name, scale in (("plain", 1), ("scaled", unit)):
        values, new = (
            write_store(tmp_path / f"{name}{n}", scale * s_curve(n, n)[0]) for n in (500, 20)
        )
        fit("lle", values, tmp_path / name)
        apply("transform", tmp_path / name, new, tmp_path / f"{name}.out")
        placed.append(read(tmp_path / f"{name}.out", "embedding"))
    np.testing.assert_allclose(*placed, atol=1e-7)


def test_skipped_rows_keep_their_places(tmp_path, source, out):
    values = s_curve(500)[0]
    fit("lle", write_store(tmp_path / "clean", np.delete(values, 97, 0)), tmp_path / "expected")
    values[97, 2] = np.nan
    fit("lle", write_store(source, values), out, missing="skip")
    embedding = read(out, "embedding")
    assert np.isnan(embedding[97]).all() and read(out, "piece")[97] == -1
    np.testing.assert_array_equal(
        np.delete(embedding, 97, 0), read(tmp_path / "expected", "embedding")
    )


def test_a_stored_graph_is_used_only_if_exact(tmp_path, source, out):
    write_store(source, blobs(12_000, 30, 1)[0])
    fit("lle", source, out)
    for name, options in {"exact": {"exact": True}, "rough": {"recall": 0.8}}.items():
        graph = fit("knn", source, tmp_path / f"{name}.graph", **options)
        outcome = fit("lle", source, tmp_path / name, graph=graph["output"])
        assert outcome["metrics"]["used_graph"] == graph["metrics"]["exact"] == (name == "exact")
        np.testing.assert_array_equal(read(tmp_path / name, "embedding"), read(out, "embedding"))


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_sample_is_solved_when_the_factors_would_not_fit(source, out, monkeypatch, is_foreseen):
    room = 45_000_000
    monkeypatch.setattr(maps, "room_to_solve", lambda _: room)
    monkeypatch.setattr(fill, "PILOT_ROWS", 3000)
    if not is_foreseen:
        monkeypatch.setattr(LLE, "affordable_anchors", lambda self, rows, most, *_: most)
    values, truth = s_curve(20_000)
    outcome = fit("lle", write_store(source, values), out)
    plan, metrics = outcome["plan"], outcome["metrics"]
    assert plan["route"] == "sample" and metrics["factor_bytes"] < room
    assert plan["laid_out_rows"] == metrics["laid_out_rows"] == 20_000 - metrics["placed_rows"]
    embedding, anchors = read(out, "embedding"), read(out, "model/anchor_rows")
    expected = LocallyLinearEmbedding(n_neighbors=12, random_state=0).fit_transform(values[anchors])
    assert subspace_angles(embedding[anchors], expected).max() < 1e-3
    # Placed rows follow the curve as well as scikit-learn's solved ones do.
    assert recovered(embedding, truth)[0] > max(0.99, recovered(expected, truth[anchors])[0] - 5e-4)


def test_a_solve_that_does_not_converge_publishes_nothing(source, out, monkeypatch):
    monkeypatch.setattr(bottom, "MOST_RESTARTS", 1)
    monkeypatch.setattr(bottom, "basis_size", lambda count: count + 1)
    with pytest.raises(DimredError, match="did not converge"):
        fit("lle", write_store(source, digits()), out, components=5, neighbors=30)
    assert not out.exists()


def test_impossible_settings_are_refused_before_any_work(source, out):
    write_store(source, s_curve(10)[0])
    with pytest.raises(InputError, match="--neighbors must be from 1 to 9 for 10 rows, not 12"):
        fit("lle", source, out)
    with pytest.raises(InputError, match="-k must be from 1 to 3 for 10 rows and 3 columns"):
        fit("lle", source, out, neighbors=5, components=4)
    assert not out.exists()


def test_a_sample_that_follows_a_failed_try_is_also_held_to_its_time(source, out, monkeypatch):
    monkeypatch.setattr(maps, "room_to_solve", lambda _: 45_000_000)
    monkeypatch.setattr(LLE, "affordable_anchors", lambda self, rows, most, *_: most)
    write_store(source, s_curve(20_000)[0])
    by_memory = fit("lle", source, out)["metrics"]["laid_out_rows"]
    monkeypatch.setattr(unrolling, "SAMPLE_OPERATIONS", 1e6)
    assert fit("lle", source, out, overwrite=True)["metrics"]["laid_out_rows"] < by_memory / 1.5
