import click

from dimred_jobs.commands import show
from dimred_jobs.options import json_option


@click.command("info")
@click.argument("path")
@click.option("--array", metavar="NAME", help="Describe this array of the group as an input.")
@json_option
def command(path: str, array: str | None, as_json: bool) -> None:
    """Describe a result or an input."""
    from dimred_dask.runs.info import describe

    show(describe(path, array), as_json=as_json)
