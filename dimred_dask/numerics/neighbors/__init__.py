"""Nearest neighbours: rows are grouped into small cells, and each row scans the cells near it."""
