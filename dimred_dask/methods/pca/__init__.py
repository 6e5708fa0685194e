"""Principal component analysis."""

from dimred_dask.methods.base import Method
from dimred_dask.methods.pca.fit import fit_model
from dimred_dask.methods.pca.model import PCAModel
from dimred_dask.methods.pca.routes import offer_routes

METHOD = Method(PCAModel, offer_routes, fit_model)
