"""The layout of each command's --help."""

import inspect
from collections.abc import Callable
from typing import Any

from typer.core import TyperCommand


class CommandWithPlainHelp(TyperCommand):
    """Lists each argument by its name alone. Typer would add its Python type, as in `SOURCES <list[str]>`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments, options = [], []
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row is None:  # a hidden one
                continue
            if parameter.param_type_name == "argument":
                _, description = row
                arguments.append((parameter.metavar, description))
            else:
                options.append(row)
        for title, rows in (("Arguments", arguments), ("Options", options)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def summary_of(command: Callable[..., None]) -> str:
    """The first paragraph of the docstring, for the list of commands. Left to itself, Typer would cut it short."""
    docstring = inspect.getdoc(command) or ""
    return docstring.partition("\n\n")[0]
