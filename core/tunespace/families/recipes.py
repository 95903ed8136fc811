"""A trace as JSON text, and back."""

import json
from collections.abc import Iterable
from typing import Any

from tvm import tirx
from tvm.s_tir import Schedule, Trace

from tunespace.api import IntrinGroup, ir
from tunespace.api.intrinsics import register_named


def encode(trace: Trace) -> str:
    """The whole trace, postprocessing included, so that replaying it needs no rule."""

    def typed_number(value: Any) -> dict[str, Any]:
        return {"dtype": ir.dtype_of(value), "value": value.value}

    instructions = trace.simplified(remove_postproc=False).as_json()
    return json.dumps({"trace": instructions}, default=typed_number, separators=(",", ":"))


def replay(recipe: str, sch: Schedule, groups: Iterable[IntrinGroup]) -> Schedule:
    def typed_number(value: dict[str, Any]) -> Any:
        return tirx.const(value["value"], value["dtype"]) if value.keys() == {"dtype", "value"} else value

    trace = json.loads(recipe, object_hook=typed_number)["trace"]
    for kind, _, attributes, _ in trace[0]:
        if kind == "Tensorize":
            register_named(attributes[0], groups)
    Trace.apply_json_to_schedule(trace, sch)
    return sch
