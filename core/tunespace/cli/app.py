"""The commands, and how they end: 0 done, 1 no valid schedule or a failed check, 2 bad input."""

import os
import sys
import warnings
from importlib import import_module
from typing import Annotated, Any

import typer

from tunespace.cli import db
from tunespace.cli.output import emit, note, protect_stdout
from tunespace.environment import version_of
from tunespace.errors import ModelMismatch, NotFullyTuned, TunespaceError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS = """tune tasks export profile compare conformance report check explain candidate space lock plugins targets
    doctor new_plugin"""
for name in _COMMANDS.split():  # each is a function, in the module of the same name
    app.command()(getattr(import_module(f"tunespace.cli.{name}"), name))
app.add_typer(db.app, name="db")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tunespace {version_of('tunespace')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Tune TVM functions with the rules that installed plugins bring."""


def main() -> None:
    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        note(f"warning: {message}")

    warnings.showwarning = show_warning
    as_json = "--json" in sys.argv and "--help" not in sys.argv
    if as_json:
        protect_stdout()
    try:
        app(prog_name="tunespace")
    except TunespaceError as error:
        if os.environ.get("TUNESPACE_DEBUG"):
            raise
        note(f"error: {error}")
        if as_json:
            emit({"error": str(error)})
        sys.exit(1 if isinstance(error, NotFullyTuned | ModelMismatch) else 2)
