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
        rows = []
        for plugin in found:
            row = {field: getattr(plugin, field) for field in ("name", "distribution", "version", "error")}
            rows.append({**row, "components": [{"name": part.name, "kind": part.kind} for part in plugin.components]})
        emit({"plugins": rows})
        return
    for plugin in found:
        say(f"{plugin.name} ({plugin.distribution} {plugin.version})")
        if plugin.error:
            say(f"  failed to load: {plugin.error}")
        for kind in dict.fromkeys(component.kind for component in plugin.components):
            names = ", ".join(component.name for component in plugin.components if component.kind == kind)
            kinds = f"{kind}es" if kind.endswith("s") else f"{kind}s"
            say(fill(f"{kinds}: {names}", 100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False))
