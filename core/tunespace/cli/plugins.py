"""`tunespace plugins`"""

from textwrap import fill

from tunespace.cli import flags
from tunespace.cli.output import emit, say


def plugins(json: flags.Json = False) -> None:
    """List the installed plugins and their components."""
    flags.load_tvm()
    from tunespace.space.registry import installed

    found = installed().plugins
    if json:
        rows = [
            {
                "name": x.name,
                "distribution": x.distribution,
                "version": x.version,
                "error": x.error,
                "components": [{"name": c.name, "kind": c.kind} for c in x.components],
            }
            for x in found
        ]
        emit({"plugins": rows})
        return
    for plugin in found:
        say(f"{plugin.name} ({plugin.distribution} {plugin.version})")
        if plugin.error:
            say(f"  failed to load: {plugin.error}")
        for kind in dict.fromkeys(x.kind for x in plugin.components):
            names = ", ".join(x.name for x in plugin.components if x.kind == kind)
            say(fill(f"{kind}s: {names}", 100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False))
