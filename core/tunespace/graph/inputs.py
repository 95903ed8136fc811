"""The shapes that users give for a model's inputs, beside those that it declares."""

from collections.abc import Mapping, Sequence

from tunespace.errors import TunespaceError, unknown

Declared = Mapping[str, Sequence[int | str | None]]
"""Each input's extents: a number, a symbol's name, or None for a formula."""


def fixed_dimensions(declared: Declared, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The size of each symbol that `shapes` settles. Other inputs with the same symbol follow."""
    sizes: dict[str, int] = {}
    for given, shape in shapes.items():
        if (
            name := given if given in declared else {name.lower(): name for name in declared}.get(given.lower())
        ) is None:
            raise unknown("input", given, declared)
        extents = declared[name]
        if len(extents) != len(shape) or any(
            isinstance(extent, int) and extent != n for extent, n in zip(extents, shape, strict=True)
        ):
            wanted, found = ("x".join(map(str, sizes)) for sizes in (extents, shape))
            raise TunespaceError(f"input {name} has the shape {wanted}, so it cannot be {found}")
        for extent, size in zip(extents, shape, strict=True):
            if isinstance(extent, str) and sizes.setdefault(extent, size) != size:
                raise TunespaceError(f"the shapes given make {extent} both {sizes[extent]} and {size}")
    return sizes
