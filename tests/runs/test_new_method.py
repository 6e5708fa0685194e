"""A whole method, as it would stand in `methods/projection.py`, and all that it gets for free."""

import sys
from dataclasses import dataclass

import numpy as np

from dimred_dask.methods.base import Fit, Method, Model, Route, stored
from dimred_dask.numerics.products import Centred
from dimred_dask.runs.catalogue import make_job
from dimred_dask.runs.job import run_job
from dimred_dask.runs.showing import report
from dimred_dask.runs.summary import summarise
from dimred_dask.settings import METHOD_SETTINGS, EvaluateSettings, PlotSettings
from dimred_dask.settings.declaring import Settings, setting, whole
from tests.support import apply, read, write_store


@dataclass(frozen=True)
class ProjectionSettings(Settings):
    components: int = setting(2, whole(1), "Axes to draw.", "-k")


@dataclass(frozen=True, kw_only=True)
class Projection(Model):
    components: np.ndarray = stored("component", "feature")

    @property
    def width(self):
        return len(self.components)

    def transform(self, block):
        centred = Centred(block, self.mean, self.precision_for(block))
        return {"embedding": centred.times(self.components.T)}


def offer_routes(problem, settings):
    size = 8 * problem.columns * settings.components
    return [
        Route("random", "2", settings.components, lambda _: 0, 24 * problem.columns, size, size)
    ]


def draw(columns, count, seed):
    axes = np.random.default_rng(seed).standard_normal((count, len(columns.means)))
    rows = int(columns.counts.max())
    return Projection(mean=columns.means, fitted_rows=rows, precision="float32", components=axes)


def fit_model(rows, problem, settings, route, seed):
    return Fit(rows.runner.call(draw, rows.column_moments(), settings.components, seed))


METHOD = Method(Projection, offer_routes, fit_model)


def test_a_method_is_one_module_and_its_settings(tmp_path, source, out, monkeypatch):
    monkeypatch.setitem(METHOD_SETTINGS, "projection", ProjectionSettings)
    monkeypatch.setitem(sys.modules, "dimred_dask.methods.projection", sys.modules[__name__])
    values = np.random.default_rng(1).random((200, 8))
    job = make_job("projection", str(write_store(source, values)), None, {"components": 3})
    assert "3 components" in summarise(run_job(job, out))
    expected = (values - values.mean(axis=0)) @ read(out, "model/components").T
    np.testing.assert_allclose(read(out, "embedding"), expected, atol=1e-12)
    apply("transform", out, source, tmp_path / "again")
    np.testing.assert_allclose(read(tmp_path / "again", "embedding"), expected, atol=1e-12)
    shown = report([out], tmp_path / "report.html", PlotSettings(), EvaluateSettings())
    assert shown["results"][0]["trustworthiness"] > 0.6
