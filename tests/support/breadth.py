"""Sweeps over many like cases, of which CI has time for only some."""

import pytest


def some_in_ci(cases, every, first=0):
    """The cases as parameters. All but one in `every` are marked `exhaustive`, and run with `-m slow`."""
    others = [pytest.mark.slow, pytest.mark.exhaustive]
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[] if index % every == first else others)
        for index, case in enumerate(cases)
    ]
