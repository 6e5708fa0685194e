"""Principal component analysis."""

from dimred_dask.methods.base import Method
from dimred_dask.methods.pca.fit import fit
from dimred_dask.methods.pca.model import PCAModel
from dimred_dask.methods.pca.routes import routes

METHOD = Method(PCAModel, routes, fit)
