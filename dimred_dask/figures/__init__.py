"""Pictures, drawn from stored results."""
