"""A whole model as tasks: read it, fuse it so that rules can win, and list the functions that it calls.

Nothing here knows of stores or devices.
"""

from tunespace.model.shapes import Sizes, parse_sizes
from tunespace.model.sources import Model, ModelLike, is_model, load_model
from tunespace.model.tasks import Function, ModelTask, Variant, functions_of, select_tasks, tasks_of

__all__ = [
    "Function",
    "Model",
    "ModelLike",
    "ModelTask",
    "Sizes",
    "Variant",
    "functions_of",
    "is_model",
    "load_model",
    "parse_sizes",
    "select_tasks",
    "tasks_of",
]
