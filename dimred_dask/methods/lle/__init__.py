"""Locally linear embedding."""

from dimred_dask.methods.lle.method import LLE

METHOD = LLE
