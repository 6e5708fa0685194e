"""A plan's estimate against what a small run really does."""

import math
from collections import Counter

import numpy as np
import pytest
import zarr
from dask.callbacks import Callback

from dimred_dask.methods.knn import routes
from dimred_dask.runs import maps
from dimred_dask.storage import spill
from dimred_dask.storage.tables import DenseTable
from tests.support import apply, fit, write_store

ROWS, COLUMNS, BLOCK_ROWS = 12_000, 32, 250
# Stages of one task, the journal and checkpoints are not estimated.
SLACK = {"tasks": 20, "scratch_opens": 30}


def spilled_bytes(_, file, parts):
    return 0 if "journal" in file.parts else sum(map(len, parts))


@pytest.fixture
def counts(monkeypatch, source, block_bytes):
    """Filled by the next run on `source`."""
    rng, counted = np.random.default_rng(0), Counter()
    values = rng.normal(size=(ROWS, 2)) @ rng.normal(size=(2, COLUMNS))
    values = (values + 0.01 * rng.normal(size=values.shape)).astype("f4")
    write_store(source, values, chunks=(BLOCK_ROWS, COLUMNS))
    zarr.create_array(source / "labels", data=rng.integers(3, size=ROWS), chunks=(BLOCK_ROWS,))
    block_bytes(4 * BLOCK_ROWS * COLUMNS)

    def count(owner, name, key, amount):
        original = getattr(owner, name)

        def counting(*arguments):
            result = original(*arguments)
            counted[key] += amount(result, *arguments)
            return result

        monkeypatch.setattr(owner, name, counting)

    count(DenseTable, "_decoded", "read_bytes", lambda values, *_: values.nbytes)
    count(spill, "_places", "scratch_opens", lambda *_: 1)
    count(spill, "write_whole", "scratch_bytes", spilled_bytes)
    with Callback(pretask=lambda *_: counted.update(["tasks"])):
        yield counted


def assert_near(outcome, counts):
    counts["written_bytes"] = sum(
        math.prod(array["shape"]) * np.dtype(array["dtype"]).itemsize
        for array in outcome["arrays"].values()
    )
    for name, estimate in outcome["plan"]["estimate"].items():
        # By chance, a sample can make some regions so large that they are split.
        share = 0.35 if name == "scratch_opens" else 0.25
        assert estimate == pytest.approx(counts[name], rel=share, abs=SLACK.get(name, 50_000)), name


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("pca", {"components": 4}),
        ("pca", {"components": 4, "missing": "mean"}),
        ("lda", {}),
        ("select", {"by": "anova", "components": 8}),
        ("select", {"by": "mutual-info", "components": 8}),
        ("autoencoder", {"components": 4, "hidden": "none", "epochs": 2, "device": "cpu"}),
        ("knn", {}),
        ("tsne", {"perplexity": 5, "iterations": 10}),
        ("lle", {}),
    ],
)
def test_a_fit_does_about_what_was_estimated(source, out, counts, nothing_kept, method, options):
    assert_near(fit(method, source, out, **options), counts)


def test_blocks_that_are_kept_are_read_once(source, out, counts):
    outcome = fit("pca", source, out, components=4)
    assert outcome["plan"]["blocks_kept_in_memory"]
    assert_near(outcome, counts)


@pytest.mark.parametrize(
    ("method", "options"), [("tsne", {"perplexity": 5, "iterations": 10}), ("lle", {})]
)
def test_a_sampled_map(source, out, counts, nothing_kept, monkeypatch, method, options):
    monkeypatch.setattr(maps, "MOST_ANCHORS", 5000)
    monkeypatch.setattr(routes, "LEAST_REGION_ROWS", 1000)
    outcome = fit(method, source, out, **options)
    assert outcome["metrics"]["placed_rows"] == ROWS - 5000
    assert_near(outcome, counts)


@pytest.mark.parametrize("method", ["pca", "knn"])
def test_a_transform(source, out, tmp_path, counts, nothing_kept, method):
    fit(method, source, out)
    counts.clear()
    assert_near(apply("transform", out, source, tmp_path / "new.zarr"), counts)
