from dimred_jobs.commands import model_command

command = model_command(
    "transform",
    """Embed new rows with a stored model.

    MODEL is the OUT of a fit. OUT receives the embedding of IN, or with a knn result the
    neighbours of its rows among the stored ones.
    """,
)
