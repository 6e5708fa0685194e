"""The k nearest neighbours of rows, among themselves or among other rows."""
