"""Zarr in and out, as blocked Dask arrays."""
