"""Linear discriminant analysis."""

from dimred_dask.methods.base import Method
from dimred_dask.methods.lda.fit import fit_model
from dimred_dask.methods.lda.model import LDAModel
from dimred_dask.methods.lda.routes import offer_routes

METHOD = Method(LDAModel, offer_routes, fit_model, needs_labels=True)
