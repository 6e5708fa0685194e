"""Linear discriminant analysis."""

from dimred_dask.methods.base import Method
from dimred_dask.methods.lda.fit import fit
from dimred_dask.methods.lda.model import LDAModel
from dimred_dask.methods.lda.routes import routes

METHOD = Method(LDAModel, routes, fit, needs_labels=True)
