"""Locally linear embedding: weights W that rebuild each row from its neighbours, and the bottom
singular vectors of I - W."""
