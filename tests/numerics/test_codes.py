import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from dimred_dask.numerics.compiled import processor_features
from dimred_dask.numerics.neighbors import codes, space
from dimred_dask.numerics.neighbors.panels import WIDTH, add_squares


@numba.njit
def fill(sums, panels, points, words, doubt):
    width = points.shape[1]
    for row in range(len(points)):
        for at in range(0, width, words):
            add_squares(
                sums, row, at == 0, panels, at, words, points, row * width + at, 1, 0, doubt
            )


def coded_distances(rows, origin, doubt):
    """Between all of one panel's rows."""
    coded, sums = codes.encode(rows, origin), np.zeros((WIDTH, WIDTH), rows.dtype)
    fill(sums, np.ascontiguousarray(coded.T[None]), coded, codes.slab_words(len(origin)), doubt)
    return np.sqrt(sums, dtype="f8")


@given(
    axes=st.sampled_from([65, 200, 257, 769, 1536]),
    dtype=st.sampled_from(["f4", "f8"]),
    kind=st.sampled_from(["normal", "heavy", "levels", "tight", "scales"]),
    seed=st.integers(0, 100),
)
def test_codes_never_overstate_a_distance(axes, dtype, kind, seed):
    rng = np.random.default_rng(seed)
    normal = rng.standard_normal((WIDTH, axes))
    rows = {
        "normal": normal,
        "heavy": rng.standard_cauchy(normal.shape),
        "levels": 63 * np.sign(normal[0]) - (normal > 2.5) * np.sign(normal[0]),  # no rounding
        "tight": 1000 * normal[0] + normal / 1000,
        "scales": normal * 10 ** rng.uniform(-12, 12, (WIDTH, 1)),
    }[kind].astype(dtype)
    rows[1], rows[2] = rows[0], 0
    true, bounds = cdist(rows, rows), coded_distances(rows, np.zeros(axes, dtype), 1.0)
    assert (bounds <= true * (1 + 1e-6)).all()
    assert kind != "normal" or (bounds >= 0.96 * true).all()


def sample():
    rows = np.random.default_rng(0).standard_normal((WIDTH, 300), "f4")
    return rows, coded_distances(rows, rows.mean(axis=0), 0.0)


@pytest.mark.skipif("+avx2" not in processor_features(), reason="needs x86")
@pytest.mark.parametrize("features", ["+avx2", "+sse2"])
def test_every_instruction_set_gives_the_same(tmp_path, features):
    script = f"from {__name__} import np, sample; np.save({str(tmp_path / 'd')!r}, sample()[1])"
    chosen = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", script], env=os.environ | chosen, check=True)
    rows, own = sample()
    np.testing.assert_allclose(own, cdist(rows, rows), 0.005, 0.03)
    np.testing.assert_allclose(np.load(tmp_path / "d.npy") ** 2, own**2, 1e-6, 1e-3)


@pytest.mark.skipif("+avx2" not in processor_features(), reason="needs x86")
@pytest.mark.parametrize(("apart", "is_coded"), [(0, True), (1000, False)])
def test_rows_get_codes_only_where_those_can_tell_them_apart(apart, is_coded):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((5000, 100), "f4")
    rows += apart * rng.standard_normal((200, 100), "f4")[rng.integers(200, size=5000)] * 1000
    assert (space.choose_space(rows, False, rng).origin is not None) == is_coded
