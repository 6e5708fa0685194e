import numpy as np
import pytest
import zarr

from dimred_dask.cluster.resources import Capacity
from dimred_dask.errors import InputError
from dimred_dask.runs.fit import FitJob
from dimred_dask.settings import InputSettings, PCASettings

GB = 10**9


def plan(path, shape, chunks, capacity, count=50):
    zarr.create_array(path, shape=shape, chunks=chunks, dtype=np.float32, overwrite=True)
    job = FitJob("pca", path, PCASettings(count), InputSettings(absent_chunks="fill"))
    return job.plan(capacity)


def cluster(workers, threads, memory):
    return Capacity(workers, threads, memory, workers * memory)


@pytest.mark.parametrize(
    ("shape", "memory", "route"),
    [
        ((10**6, 784), 16 * GB, "covariance"),
        ((10**6, 5000), 16 * GB, "covariance"),
        ((10**6, 5000), 1 * GB, "krylov"),
        ((2000, 200_000), 16 * GB, "row gram"),
        ((2000, 200_000), 1 * GB, "row gram"),
        ((100_000, 100_000), 16 * GB, "krylov"),
    ],
)
def test_route_follows_shape_and_memory(source, shape, memory, route):
    chosen = plan(source, shape, (100, shape[1]), cluster(1, 2, memory))
    assert chosen["route"] == route and chosen["projected_memory"] < memory


def test_blocks_do_not_follow_the_cluster(source):
    shapes = {
        tuple(plan(source, (10**7, 784), (3000, 784), capacity)["block_shape"])
        for capacity in (cluster(1, 1, 2 * GB), cluster(200, 8, 64 * GB))
    }
    ((rows, _),) = shapes
    assert rows % 3000 == 0


def test_memory_is_flat_in_the_rows(source):
    small, large = (
        plan(source, (rows, 784), (10_000, 784), cluster(1, 2, GB))["projected_memory"]
        for rows in (10**6, 10**9)
    )
    assert large < 1.25 * small


@pytest.mark.parametrize(
    ("shape", "chunks", "count", "advice"),
    [
        ((10**6, 784), (10**6, 784), 50, "smaller chunks"),
        ((50_000, 50_000), (100, 50_000), None, "fewer components"),
    ],
)
def test_too_little_memory_names_the_way_out(source, shape, chunks, count, advice):
    with pytest.raises(InputError, match=f"Too little memory: .* needs about .* {advice}"):
        plan(source, shape, chunks, cluster(1, 2, GB), count)
