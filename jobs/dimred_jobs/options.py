"""Click options made from the settings classes, so that nothing is declared twice."""

from collections.abc import Callable, Collection
from dataclasses import fields

import click

from dimred_dask.settings import FLAG, Settings, option_name

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
quiet_option = click.option("--quiet", is_flag=True, help="Print no progress and no summary.")


def options_of(*groups: type[Settings], without: Collection[str] = ()) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        declared = [part for group in groups for part in fields(group) if part.name not in without]
        for part in reversed(declared):
            names = filter(None, (part.metadata["short"], option_name(part.name)))
            kind, text = part.metadata["kind"], part.metadata["help"]
            if kind is FLAG:
                command = click.option(*names, is_flag=True, help=text)(command)
            else:
                text += "" if part.default is None else f" Default: {part.default}."
                command = click.option(*names, metavar=kind.metavar, help=text)(command)
        return command

    return decorate
