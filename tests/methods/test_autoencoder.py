import shutil

import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit
from sklearn.datasets import load_sample_image
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from dimred_dask.errors import DimredError, InputError
from dimred_dask.methods.autoencoder import deck, sizes
from dimred_dask.methods.autoencoder.shuffling import Tally
from dimred_dask.runs import plan
from dimred_dask.runs.job import run_job
from dimred_dask.runs.sample import SampleJob
from dimred_dask.settings import SampleSettings
from tests.support import (
    apply,
    arrays,
    correlated,
    digits,
    dimred,
    fit,
    read,
    rebuilt,
    record,
    write_store,
)

IMAGES, LABELS = digits()
KNOWN, NEW = IMAGES[:1400], IMAGES[1400:]
QUICK = {"components": 4, "hidden": "16", "epochs": 2}


def train(source, out, values, **options):
    return fit("autoencoder", write_store(source, values), out, **options)["metrics"]


def error(found, expected):
    return np.mean((found - expected.astype("f8")) ** 2)


def pca_error(known, new, count):
    pca, new = PCA(count).fit(known.reshape(len(known), -1)), new.reshape(len(new), -1)
    return error(pca.inverse_transform(pca.transform(new)), new)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its training data is gone."""
    folder = tmp_path_factory.mktemp("digits")
    train(folder / "in", folder / "model", KNOWN, components=8, hidden="128", epochs=15)
    shutil.rmtree(folder / "in")
    return folder / "model"


@pytest.mark.parametrize(
    ("rows", "hidden", "share"),
    [(1400, "512,256", 0.6), (300, "512,256", 0.9), (1400, "none", 0.95)],
)
def test_defaults_beat_pca_on_held_out_images(source, out, rows, hidden, share):
    metrics = train(source, out, KNOWN[:rows], components=8, hidden=hidden)
    assert (metrics["loss"], metrics["scaling"]) == ("bce", "shared")
    again = rebuilt(out, NEW)
    assert again.shape == NEW.shape
    assert error(again, NEW) < share * pca_error(KNOWN[:rows], NEW, 8)
    history = read(out, "model/held_out_loss")
    assert len(history) == metrics["epochs"] and metrics["held_out_loss"] == history.min()


def test_early_stopping_keeps_the_best_weights(source, out):
    values = correlated(120, 40, decay=0.97)
    metrics = train(source, out, values, components=3, held_out=40, scaling="shared")
    assert metrics["kept_epoch"] < metrics["epochs"] / 2
    assert read(out, "model/training_loss")[-1] < metrics["training_loss"] / 2  # it overfitted
    held = values[read(out, "model/held_out_rows")]
    loss = error(rebuilt(out, held), held) / read(out, "model/scale")[0] ** 2 / 2
    assert len(held) == 40 and loss == pytest.approx(metrics["held_out_loss"], 1e-4)


def test_the_classic_network_is_stored_as_plain_arrays(source, out):
    train(source, out, KNOWN, components=12, hidden="none", epochs=3)
    stored = xarray.open_zarr(out, group="model").load()
    assert [stored[f"weights_{n}"].shape for n in (0, 1)] == [(64, 12), (12, 64)]
    assert stored["epoch"].values.tolist() == [1, 2, 3]
    part = {name: array.values for name, array in stored.items()}
    rows = (KNOWN.reshape(-1, 64) - part["mean"]) / np.where(part["scale"], part["scale"], np.inf)
    codes = np.maximum(rows @ part["weights_0"] + part["bias_0"], 0)
    np.testing.assert_allclose(read(out, "embedding"), codes, atol=1e-4)
    again = part["low"] + part["span"] * expit(codes @ part["weights_1"] + part["bias_1"])
    np.testing.assert_allclose(rebuilt(out, KNOWN).reshape(-1, 64), again, atol=1e-3)


@pytest.mark.parametrize("hidden", ["none", "128"])
def test_sparse_codes_are_sparse(source, out, hidden):
    train(source, out, KNOWN, kind="sparse", components=96, active=8, hidden=hidden, epochs=15)
    is_active = read(out, "embedding") != 0
    assert is_active.sum(axis=1).max() == 8 and is_active.any(axis=0).sum() > 48
    assert error(rebuilt(out, NEW), NEW) < pca_error(KNOWN, NEW, 8)


def test_denoising_removes_noise(tmp_path, source):
    write_store(source, KNOWN)
    noisy, errors = NEW + np.random.default_rng(0).normal(0, 4, NEW.shape), {}
    for kind, noise in ("plain", 0.5), ("denoising", 1):
        options = {"components": 32, "hidden": "128", "epochs": 15, "noise": noise}
        fit("autoencoder", source, tmp_path / kind, kind=kind, **options)
        errors[kind] = error(rebuilt(tmp_path / kind, noisy), NEW)
    assert errors["denoising"] < min(0.85 * errors["plain"], 0.35 * error(noisy, NEW))


def sample(model, out, rows, seed=0):
    run_job(SampleJob(model, SampleSettings(rows), seed), out)
    return read(out, "X")


def test_variational_samples_resemble_the_digits(tmp_path, source, out):
    train(source, out, KNOWN, kind="variational", components=8, hidden="128", epochs=30)
    dimred("sample", out, tmp_path / "new", "-n", 400)
    drawn = read(tmp_path / "new", "X")
    assert drawn.shape == (400, 8, 8) and 0 <= drawn.min() < drawn.max() <= 16
    np.testing.assert_array_equal(drawn, sample(out, tmp_path / "same", 400))
    assert not np.array_equal(drawn, sample(out, tmp_path / "other", 400, seed=1))
    known, drawn = KNOWN.reshape(-1, 64).astype("f8"), drawn.reshape(-1, 64)
    search = NearestNeighbors(n_neighbors=1).fit(known)
    gaps = [np.median(search.kneighbors(rows)[0]) for rows in (drawn, NEW.reshape(-1, 64))]
    assert 0.5 * gaps[1] < gaps[0] < 1.25 * gaps[1]  # near real digits, and no copies of them
    guesses = LogisticRegression(max_iter=1000).fit(known / 16, LABELS[:1400]).predict(drawn / 16)
    assert np.bincount(guesses, minlength=10).min() >= 10


def test_variational_samples_of_a_table_keep_its_correlations(tmp_path, source, out):
    values = correlated(2000, 6, decay=0.6) * 10.0 ** np.arange(-2, 4)
    train(source, out, values, kind="variational", components=6, hidden="32", epochs=10)
    drawn = sample(out, tmp_path / "new", 5000)
    np.testing.assert_allclose(drawn.std(axis=0), values.std(axis=0), 0.15)
    np.testing.assert_allclose(np.corrcoef(drawn.T), np.corrcoef(values.T), atol=0.15)


def awkward_inputs():
    rng, flat = np.random.default_rng(0), KNOWN.reshape(-1, 64)
    hot = flat / 16
    hot[5, 20] = 255
    amounts = np.maximum(rng.normal(50_000, 20_000, (500, 14)), 0)
    photo = load_sample_image("china.jpg")[:424].reshape(53, 8, 80, 8, 3).swapaxes(1, 2)
    yield "photo", photo.reshape(-1, 8, 8, 3), "shared", "mse"
    yield "centred", KNOWN - KNOWN.mean(axis=0), "shared", "mse"
    yield "hot pixel", hot.reshape(-1, 8, 8), "shared", "mse"
    yield "flat digits", flat, "shared", "bce"
    yield "categories", np.c_[amounts, np.eye(12)[rng.integers(12, size=500)]], "columns", "mse"
    yield (
        "one amount",
        np.c_[amounts[:, 0], np.eye(90)[rng.integers(90, size=500)]],
        "columns",
        "mse",
    )


@pytest.mark.parametrize("case", list(awkward_inputs()), ids=lambda case: case[0])
def test_automatic_scaling_and_loss(source, out, case):
    metrics = train(source, out, case[1], **QUICK)
    assert (metrics["scaling"], metrics["loss"]) == case[2:]


def test_one_wild_held_out_row_does_not_end_the_training(tmp_path, source, out):
    values, options = wild_table() / np.logspace(-3, 6, 8), {"components": 2, "hidden": "32"}
    values[:, 3] = 0
    clean = train(source, out, values, scaling="shared", **options)
    values[read(out, "model/held_out_rows")[0]] += 30
    wild = train(tmp_path / "wild", tmp_path / "again", values, scaling="shared", **options)
    assert 1 - wild["explained_variance"] < 3 * (1 - clean["explained_variance"]) + 0.02


def wild_table():
    rng = np.random.default_rng(0)
    values = np.tanh(rng.standard_normal((512, 2)) @ rng.standard_normal((2, 8)))
    values = (values + 3) * np.logspace(-3, 6, 8)
    values[:, 3] = 7.25
    return values


@pytest.mark.parametrize("options", [{}, {"components": 3}, {"components": 3, "loss": "bce"}])
def test_columns_of_wildly_different_scale_all_count(source, out, options):
    values = wild_table()
    metrics = train(source, out, values, **options)
    assert metrics["scaling"] == "columns" and np.isfinite(read(out, "model/training_loss")).all()
    errors = np.mean((rebuilt(out, values) - values) ** 2, axis=0)
    assert (errors <= 0.05 * values.var(axis=0)).all()


@pytest.mark.parametrize("epochs", [None, 20])
@pytest.mark.parametrize("rate", [1, 1e3, 1e20])
@pytest.mark.parametrize("loss", ["mse", "bce"])
def test_divergence_fails_and_publishes_nothing(source, out, rate, loss, epochs):
    with pytest.raises(DimredError, match=r"diverged.*--learning-rate") as raised:
        train(source, out, wild_table(), learning_rate=rate, loss=loss, epochs=epochs)
    assert raised.value.exit_status == 1 and not out.exists()


@pytest.mark.parametrize("kind", ["plain", "sparse", "denoising", "variational"])
def test_noise_is_not_taken_for_divergence(source, out, kind):
    values = np.random.default_rng(0).standard_normal((300, 50))
    assert (
        train(source, out, values, kind=kind, components=1, hidden="8")["explained_variance"] < 0.1
    )


def test_sparse_counts_give_their_types_and_equal_dense_ones(tmp_path, source, out):
    rng = np.random.default_rng(0)
    types, rates = rng.integers(8, size=1500), rng.lognormal(-3, 1.5, 300)
    counts = rng.poisson((rates * rng.lognormal(0, 1, (8, 300)))[types]).astype("i4")
    options = {"components": 10, "hidden": "64"}
    train(source, out, sparse.csr_array(counts), **options)
    codes = read(out, "embedding")
    assert (
        KNeighborsClassifier().fit(codes[:1000], types[:1000]).score(codes[1000:], types[1000:])
        > 0.95
    )
    train(tmp_path / "dense", tmp_path / "again", counts, **options)
    np.testing.assert_allclose(read(tmp_path / "again", "embedding"), codes, atol=0.05)


@pytest.mark.parametrize(("offset", "unit"), [(1e9, 1), (0, 1e-100), (0, 1e100)])
def test_offsets_and_units_do_not_matter(tmp_path, source, out, offset, unit):
    values = correlated(200, 6)
    train(source, out, values, **QUICK)
    train(tmp_path / "moved", tmp_path / "again", values * unit + offset, **QUICK)
    np.testing.assert_allclose(
        read(tmp_path / "again", "embedding"), read(out, "embedding"), atol=1e-3
    )


def test_new_rows_get_the_same_codes_however_they_come(tmp_path, model, block_bytes):
    def codes(name, rows, **layout):
        apply(
            "transform",
            model,
            write_store(tmp_path / name, rows, **layout),
            tmp_path / f"{name}-out",
        )
        return read(tmp_path / f"{name}-out", "embedding")

    together = codes("known", KNOWN)
    np.testing.assert_allclose(together, read(model, "embedding"), atol=1e-5)
    np.testing.assert_allclose(codes("one", KNOWN[7:8]), together[7:8], atol=1e-4)
    block_bytes(7 * 256)
    backwards = codes("reversed", KNOWN[49::-1], chunks=(7, 8, 8))
    np.testing.assert_allclose(backwards[::-1], together[:50], atol=1e-4)


def test_the_score_is_the_reconstruction_error(tmp_path, source, out, model):
    rows = NEW.astype("f8")
    rows[0], rows[1], rows[2, 0, 0] = 16 - rows[0], 1e60, 100  # the corner is blank in every digit
    apply("score", model, write_store(source, rows), out)
    scores = read(out, "score")
    np.testing.assert_allclose(
        scores, np.mean((rebuilt(model, rows) - rows) ** 2, axis=(1, 2)), 1e-4
    )
    assert set(np.argsort(scores)[-3:]) == {0, 1, 2}


def test_missing_values(tmp_path, source, out):
    values = correlated(200, 6)
    values[97, 3], values[:, 5] = np.inf, np.nan
    with pytest.raises(InputError, match="NaN at row 0, column 5"):
        train(source, out, values, **QUICK)
    fit("autoencoder", source, out, missing="mean", **QUICK)
    assert read(out, "model/mean")[3] == pytest.approx(np.delete(values[:, 3], 97).mean())
    assert np.isfinite(read(out, "embedding")).all() and read(out, "model/error_weights")[5] == 0
    metrics = train(tmp_path / "few", tmp_path / "skip", values[:, :5], missing="skip", **QUICK)
    assert metrics["fitted_rows"] + metrics["held_out_rows"] == 199
    assert np.flatnonzero(np.isnan(read(tmp_path / "skip", "embedding")).any(axis=1)).tolist() == [
        97
    ]


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_one_result_from_memory_and_from_scratch(tmp_path, source, block_bytes, monkeypatch, form):
    block_bytes(40_000)
    monkeypatch.setattr(sizes, "WINDOW_STEPS", 5)
    values = form(KNOWN.reshape(-1, 64))
    write_store(source, values, chunks=(2000,) if sparse.issparse(values) else (100, 64))
    options = QUICK | {"epochs": 4, "kind": "denoising"}
    held = fit("autoencoder", source, tmp_path / "held", **options)["plan"]
    monkeypatch.setattr(plan, "KEPT_SHARE", 0)
    monkeypatch.setattr("dimred_dask.runs.autoencoder.KEPT_SHARE", 0)
    monkeypatch.setattr(sizes, "MOST_ROUND_STEPS", 15)
    spilled = fit("autoencoder", source, tmp_path / "spilled", **options)["plan"]
    assert held["route"] != spilled["route"] and held["blocks"] > 3
    assert "scratch_bytes" in spilled and "scratch_bytes" not in held
    assert arrays(tmp_path / "held") == arrays(tmp_path / "spilled")


@given(
    st.lists(st.integers(1, 60), min_size=2, max_size=12),
    st.integers(1, 30),
    st.integers(1, 3),
    st.data(),
)
def test_every_row_is_dealt_once(counts, window_rows, trainers, data):
    held = data.draw(st.integers(0, sum(counts) - 1))
    tally = Tally(np.cumsum([0, *counts[:-1]]), np.array(counts), None, None, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deck, "MOST_BLOCKS", 5)
        dealt = deck.Deck.of(tally, held, window_rows, trainers, 0)
    hands = [dealt.window(number) for number in range(len(dealt))]
    assert len(dealt) % trainers == 0 and max(hand.rows for hand in hands) <= window_rows
    cuts = np.concatenate([hand.cuts for hand in (dealt.held_out(), *hands)])
    rows = [name + row for name, start, stop in cuts for row in range(start, stop)]
    assert dealt.held_out().rows == held and sorted(rows) == list(range(sum(counts)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": "12,0"}, "--hidden must be none, or up to 32 sizes"),
        ({"noise": 0.1}, "--noise applies only to --kind denoising"),
        ({"kind": "sparse", "active": 65}, "--active must be from 1 to 64"),
        ({"held_out": 0}, "Give --epochs"),
        ({"held_out": 49}, "Of 50 usable rows, 49 would be held out"),
        ({"hidden": "100000,100000"}, "weights; the limit is"),
        ({"hidden": "9000,9000", "memory_limit": "1GB"}, "Too little memory.*lower --hidden"),
        ({"workers": 1, "train_workers": 2}, "the cluster has only 1 worker"),
    ],
)
def test_refusals(source, out, options, message):
    with pytest.raises(InputError, match=message):
        train(source, out, correlated(50, 4), **options)
    assert not out.exists()


@pytest.mark.parametrize(("value", "message"), [(0, "is constant"), (1e200, "too large")])
def test_values_with_nothing_to_learn(source, out, value, message):
    with pytest.raises(InputError, match=message):
        train(source, out, np.eye(20) * value + 1, **QUICK)


@pytest.mark.parametrize("shape", [(3, 1), (3, 700), (40,)])
def test_the_smallest_inputs(source, out, shape):
    train(source, out, np.random.default_rng(0).random(shape), hidden="1,3", components=2)
    assert np.isfinite(read(out, "embedding")).all()


def test_only_a_variational_model_samples(model, out):
    assert (
        "a plain autoencoder, which cannot sample" in dimred("sample", model, out, status=2).stderr
    )
    assert record(model)["plan"]["trains_on"] in dimred("info", model).stdout
