"""Rough speeds of a job without workers. They only decide whether workers are worth starting."""

from dimred_dask.storage.tables import Table

CLUSTER_WORTH_SECONDS = 1  # a shorter job ends before a cluster could start
# In bytes a second.
READING, COMPUTING, SEARCHING = 512e6, 32e6, 4e6
MAPPED_ROWS = 3200  # a second
MOST_LIGHT_PRODUCTS = 1024  # for each value; BLAS does them while a few values are decoded


def of_products(table: Table, products: int) -> float:
    """For a job that multiplies each value so many times."""
    return COMPUTING if table.is_sparse or products > MOST_LIGHT_PRODUCTS else READING
