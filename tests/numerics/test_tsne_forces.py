import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from scipy.spatial.distance import cdist, squareform
from sklearn.manifold._t_sne import _joint_probabilities_nn, _kl_divergence
from sklearn.neighbors import NearestNeighbors

from dimred_dask.numerics.crew import Crew
from dimred_dask.numerics.tsne import affinities, mesh
from dimred_dask.numerics.tsne.layout import Layout

# Of the root mean square force, as docs/tsne.md states them.
MESH_TOLERANCE, TREE_TOLERANCE = 0.02, 0.03


def blobs(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    centres = 4 * rng.standard_normal((12, columns))
    return centres[rng.integers(12, size=rows)] + rng.standard_normal((rows, columns))


def bands_of(values, perplexity=20):
    """With scikit-learn's joint probabilities of the same neighbours."""
    search = NearestNeighbors(n_neighbors=3 * perplexity).fit(values)
    distances, indices = search.kneighbors()
    weights, rows = affinities.conditional(distances**2, perplexity), np.arange(len(values))
    degrees, bands = np.bincount(indices.ravel(), minlength=len(rows)) + indices.shape[1], []
    for first in range(0, len(rows), 256):
        builder = affinities.BandBuilder(first, degrees[first : first + 256], len(rows))
        builder.add(rows, rows.astype("u4"), indices.astype("u4"), weights)
        bands.append(builder.finish())
    squares = search.kneighbors_graph(mode="distance").power(2)
    return bands, _joint_probabilities_nn(squares, perplexity, 0)


def as_matrix(bands, kind, rows):
    parts = [
        sparse.csr_array(
            ((weights.astype("u4") << 16).view("f4"), columns, offsets), (len(offsets) - 1, rows)
        )
        for offsets, columns, weights in (getattr(band, kind) for band in bands)
    ]
    return sparse.vstack(parts)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@given(
    seed=st.integers(0, 1000),
    perplexity=st.floats(1.5, 25),
    scale=st.sampled_from([1e-30, 1, 1e30]),
    power=st.sampled_from([0.05, 1, 8]),
)
def test_weights_have_the_perplexity(seed, perplexity, scale, power):
    squares = np.sort(np.random.default_rng(seed).random((50, 40)) ** power * scale, axis=1)
    squares[::2, -8:] = np.inf
    weights = affinities.conditional(squares, perplexity)
    np.testing.assert_allclose(weights.sum(axis=1), 1, 1e-5)
    np.testing.assert_allclose(np.exp(stats.entropy(weights, axis=1)), perplexity, 1e-3)
    assert not weights[::2, -8:].any() and (np.diff(weights) <= 1e-7).all()


def test_ties_beyond_the_perplexity_share_the_weight():
    squares = np.array([[2.0] * 8, [1] * 5 + [3] * 3])
    expected = [[1 / 8] * 8, [1 / 5] * 5 + [0] * 3]
    np.testing.assert_allclose(affinities.conditional(squares, 3), expected, atol=1e-6)


def test_affinities_equal_scikit_learn():
    bands, expected = bands_of(blobs(700, 10))
    strong, weak = (as_matrix(bands, kind, 700).toarray() for kind in ("strong", "weak"))
    np.testing.assert_allclose(strong + weak, 700 * expected.toarray(), 0.006, 1e-6)
    np.testing.assert_array_equal(strong + weak, (strong + weak).T)
    shares = weak.sum(axis=1) / (strong + weak).sum(axis=1)
    assert shares.max() < 1.01 * affinities.WEAK_SHARE < 2 * shares.mean()


@pytest.mark.parametrize(
    ("rows", "dimensions", "tolerance"),
    [
        (4200, 2, MESH_TOLERANCE),
        (1500, 1, TREE_TOLERANCE),
        (1500, 2, TREE_TOLERANCE),
        (1500, 3, TREE_TOLERANCE),
        (300, 2, 1e-4),
    ],
)
def test_forces_agree_with_the_exact_gradient(rows, dimensions, tolerance):
    values = blobs(rows, 10)
    bands, joint = bands_of(values)
    condensed = squareform(joint.toarray(), checks=False)
    for scale in (1e-4, 0.3, 5):
        positions = (scale * values[:, :dimensions]).astype("f4")
        exact = positions.astype("f8")
        near = 1 / (1 + cdist(exact, exact, "sqeuclidean")) - np.eye(rows)
        pushes = (near**2).sum(axis=1)[:, None] * exact - near**2 @ exact
        pulling = rows * joint.multiply(near).tocsr()
        pulls = pulling @ exact - np.asarray(pulling.sum(axis=1)) * exact
        with Crew(2) as crew:
            layout = Layout(bands, positions, crew)
            layout.find_forces()
            divergence = layout.divergence()
        assert error(layout.pushes[:, :dimensions], pushes) < tolerance
        assert error((layout.strong + layout.weak)[:, :dimensions], pulls) < 0.003
        assert layout.normaliser == pytest.approx(near.sum(), rel=tolerance)
        cost, gradient = _kl_divergence(exact.ravel(), condensed, 1, rows, dimensions)
        force = layout.strong + layout.weak + rows / layout.normaliser * layout.pushes
        found = -4 / rows * force[:, :dimensions].ravel()
        assert error(found, gradient) < max(2 * tolerance, 0.005)
        assert divergence == pytest.approx(cost, abs=0.02)


def test_a_far_point_coarsens_the_mesh_but_does_not_grow_it():
    positions = blobs(5000, 2).astype("f4")
    positions[0] = 1e6
    pushes = np.empty_like(positions)
    with Crew(1) as crew:
        field = mesh.Mesh(len(positions), crew)
        assert field.repel(positions, positions.min(axis=0), positions.max(axis=0), pushes) > 0
    assert field.size == mesh.most_nodes(5000) < 400 and np.isfinite(pushes).all()


@pytest.mark.parametrize("dimensions", [2, 3])
def test_steps_do_not_depend_on_the_threads(dimensions):
    values = blobs(4200, 10)
    bands, maps = bands_of(values)[0], []
    for threads in (1, 2, 5):
        with Crew(threads) as crew:
            layout = Layout(bands, values[:, :dimensions], crew)
            for _ in range(12):
                layout.find_forces()
                layout.step(1, 0.8)
        maps.append(layout.positions.tobytes())
    assert len(set(maps)) == 1
