from dimred_jobs.commands import model_command

command = model_command(
    "predict",
    """Classify rows with a stored LDA model.

    MODEL is the OUT of lda. OUT receives labels, probabilities and classes.
    """,
)
