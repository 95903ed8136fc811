"""Installable, explainable and lockable tuning spaces for Apache TVM.

Importing this package is cheap: TVM is loaded when one of these names is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tunespace.errors import NotFullyTuned, NoValidSchedule, TunespaceError

if TYPE_CHECKING:
    from tunespace.operations.exporting import apply_store, export
    from tunespace.operations.lookup import best
    from tunespace.operations.tasks import list_tasks
    from tunespace.operations.tuning import tune, tune_model
    from tunespace.results import Result
    from tunespace.space import Space, resolve

__all__ = [
    "NoValidSchedule",
    "NotFullyTuned",
    "Result",
    "Space",
    "TunespaceError",
    "apply_store",
    "best",
    "export",
    "list_tasks",
    "resolve",
    "tune",
    "tune_model",
]

_HOMES = {
    "Result": "tunespace.results",
    "Space": "tunespace.space",
    "apply_store": "tunespace.operations.exporting",
    "best": "tunespace.operations.lookup",
    "export": "tunespace.operations.exporting",
    "list_tasks": "tunespace.operations.tasks",
    "resolve": "tunespace.space",
    "tune": "tunespace.operations.tuning",
    "tune_model": "tunespace.operations.tuning",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("tunespace.environment").version_of("tunespace")
    if name not in _HOMES:
        raise AttributeError(f"module 'tunespace' has no attribute '{name}'")
    import_module("tunespace.api")  # refuses an unsupported TVM before anything imports it
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
