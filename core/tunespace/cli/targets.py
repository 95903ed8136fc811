"""`tunespace targets`"""

from typing import Annotated

import typer

from tunespace.cli import flags
from tunespace.cli.output import emit, table


def targets(
    text: Annotated[str, typer.Argument(metavar="[TEXT]", help="List only the names that contain this.")] = "",
    json: flags.Json = False,
) -> None:
    """List the targets that can be named."""
    flags.load_tvm()
    from tunespace.space.registry import installed
    from tunespace.space.targets import target_names

    names = {name: source for name, source in target_names(installed()).items() if text.lower() in name}
    if json:
        emit({"targets": [{"name": name, "source": source} for name, source in names.items()]})
    else:
        table(("target", "from"), names.items())
