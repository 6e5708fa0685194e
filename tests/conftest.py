import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from dimred_dask.methods import rows
from dimred_dask.runs import autoencoder, pace, plan
from dimred_dask.storage import arrays, restage

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def one_thread_for_references():
    """Beside another test, the threads of BLAS and OpenMP spend most of their time spinning."""
    with threadpool_limits(1):
        yield


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """Workers would not see the patches below. tests/jobs runs the command on real clusters."""
    monkeypatch.setattr(pace, "CLUSTER_WORTH_SECONDS", 10**6)


@pytest.fixture
def block_bytes(monkeypatch):
    """Scales the planner's sizes down, so that a small input takes the paths of a large one."""

    def shrink(size):
        monkeypatch.setattr(plan, "SMALL_BLOCK_BYTES", size)
        monkeypatch.setattr(plan, "MOST_BLOCK_BYTES", 4 * size)
        monkeypatch.setattr(restage, "COPY_BYTES", size)
        monkeypatch.setattr(restage, "SMALL_BYTES", size // 8)
        monkeypatch.setattr(restage, "LARGE_SPARSE_CHUNK", size)
        monkeypatch.setattr(restage, "SPARSE_PIECE", (max(1, size // 32), 1))
        monkeypatch.setattr(arrays, "LEAST_PLAIN_BYTES", size // 8)

    return shrink


@pytest.fixture
def nothing_kept(monkeypatch):
    for module in (plan, autoencoder):
        monkeypatch.setattr(module, "KEPT_SHARE", 0)


@pytest.fixture
def float32_products(monkeypatch):
    """As for a large input."""
    monkeypatch.setattr(rows, "FLOAT32_WORTH", 0)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.zarr"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"
