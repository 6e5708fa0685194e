"""t-distributed stochastic neighbour embedding."""

from dimred_dask.methods.tsne.method import TSNE

METHOD = TSNE
