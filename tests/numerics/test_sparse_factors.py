import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.linalg import splu, spsolve
from sklearn.neighbors import kneighbors_graph

from dimred_dask.errors import DimredError
from dimred_dask.numerics.crew import Crew
from dimred_dask.numerics.lle.factors import BAND_ROWS, Factors
from dimred_dask.numerics.lle.symbolic import outline


def matrix_on_a_graph(rows, columns, count, seed):
    rng = np.random.default_rng(seed)
    graph = sparse.csr_array(kneighbors_graph(rng.random((rows, columns)), min(count, rows - 1)))
    graph.data = rng.standard_normal(graph.nnz) / count
    return sparse.eye_array(rows, format="csr") - graph


def factored(matrix, threads=2):
    shape = outline(matrix)
    with Crew(threads) as crew:
        return shape, Factors(matrix[shape.order][:, shape.order], shape, crew)


@given(
    rows=st.integers(2, 600),
    columns=st.sampled_from([1, 2, 20]),
    count=st.integers(1, 15),
    seed=st.integers(0, 1000),
    transposed=st.booleans(),
)
def test_solves_equal_scipy(rows, columns, count, seed, transposed):
    _, factors = factored(matrix_on_a_graph(rows, columns, count, seed))
    right = np.random.default_rng(seed).standard_normal(rows)
    expected = spsolve(sparse.csc_array(factors.matrix.T if transposed else factors.matrix), right)
    np.testing.assert_allclose(
        factors.solve(right, transposed), expected, atol=1e-8 * np.abs(expected).max()
    )


def test_dense_factors_are_the_same_on_any_threads_and_as_large_as_foreseen():
    matrix = matrix_on_a_graph(2500, 30, 10, 0)
    (shape, one), (_, three) = factored(matrix, 1), factored(matrix, 3)
    assert shape.heights.max() > 2 * BAND_ROWS and one.values.tobytes() == three.values.tobytes()
    assert one.values.nbytes < shape.nbytes < 1.2 * one.values.nbytes
    filled = splu(sparse.csc_array(abs(one.matrix) + abs(one.matrix.T)), "NATURAL", 0).nnz
    assert 0.9 * filled < one.values.size < 1.5 * filled
    right = np.ones(2500)
    np.testing.assert_allclose(one.matrix @ one.solve(right), right, atol=1e-9)


def test_a_zero_pivot_is_made_up_for():
    matrix = sparse.csr_array([[0.0, 1, 0], [1, 0, 1], [0, 1, 2]]) + sparse.eye_array(3) * 1e-300
    _, factors = factored(sparse.csr_array(matrix))
    np.testing.assert_allclose(
        factors.matrix @ factors.solve(np.arange(3.0)), [0, 1, 2], atol=1e-12
    )


def test_a_solve_that_fails_is_an_error():
    _, factors = factored(sparse.csr_array(np.ones((3, 3))))
    with pytest.raises(DimredError, match="did not converge"):
        factors.solve(np.arange(3.0))
