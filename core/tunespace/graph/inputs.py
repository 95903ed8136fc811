"""The shapes that users give for a model's inputs, beside those that it declares."""

from collections.abc import Mapping, Sequence

from tunespace.errors import TunespaceError, unknown

Declared = Mapping[str, Sequence[int | str | None]]
"""Each input's extents: a number, a symbol's name, or None for a formula."""


def fixed_dimensions(declared: Declared, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The size of each symbol that `shapes` settles. Other inputs with the same symbol follow."""
    sizes: dict[str, int] = {}
    for given, shape in shapes.items():
        by_lower_case = {name.lower(): name for name in declared}
        if (name := given if given in declared else by_lower_case.get(given.lower())) is None:
            raise unknown("input", given, declared)
        extents = declared[name]
        differs = any(isinstance(extent, int) and extent != size for extent, size in zip(extents, shape, strict=False))
        if differs or len(extents) != len(shape):
            wanted, found = ("x".join(map(str, sizes)) for sizes in (extents, shape))
            raise TunespaceError(f"input {name} has the shape {wanted}, so it cannot be {found}")
        for extent, size in zip(extents, shape, strict=True):
            if isinstance(extent, str) and sizes.setdefault(extent, size) != size:
                raise TunespaceError(f"the shapes given make {extent} both {sizes[extent]} and {size}")
    return sizes
