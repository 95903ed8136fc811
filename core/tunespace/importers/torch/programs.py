"""An exported program, or a graph from `torch.compile`, as a graph without effects, with its inputs and weights."""

import logging
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tunespace.kit import TunespaceError, summary


@dataclass(frozen=True)
class FlatProgram:
    module: Any
    """A GraphModule. Each placeholder is a weight, or else an input of the user's."""
    weights: Mapping[str, tuple[str, Any]]
    """By placeholder: the weight's name in the model, and its tensor."""
    examples: Sequence[Any]
    """An example of each input, or nothing."""
    ranges: Mapping[Any, Any]
    """The range of each symbol."""
    changed: Sequence[str] = ()
    """The weights whose new values the module returns, before its own results."""

    @property
    def placeholders(self) -> list[Any]:
        return [node for node in self.module.graph.nodes if node.op == "placeholder"]

    @property
    def inputs(self) -> list[Any]:
        return [node for node in self.placeholders if node.name not in self.weights]


def load(path: Path) -> Any:
    """Read a saved program. PyTorch may unpickle parts of the file, so it has to be trusted like code."""
    advice = "save it with torch.export.save(torch.export.export(module, example_inputs), path)"
    if not zipfile.is_zipfile(path):
        raise TunespaceError(f"cannot read {path}: it is no archive of a program; {advice}")
    logging.disable(logging.ERROR)  # it logs a traceback for each format that it tries
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.export.load(file)
    except Exception as error:
        raise TunespaceError(f"cannot read {path}: {summary(error)}; {advice}") from None
    finally:
        logging.disable(logging.NOTSET)


def flat(program: Any) -> FlatProgram:
    if isinstance(program, torch.fx.GraphModule):
        return FlatProgram(program, program.meta["weights"], program.meta["example_inputs"], {})
    tensors = {**program.state_dict, **program.constants}
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT]
    weights = {spec.arg.name: (spec.target, tensors.get(spec.target)) for spec in specs}
    changed = [spec.target for spec in program.graph_signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]
    return FlatProgram(program.graph_module, weights, _examples(program), program.range_constraints, changed)


def _examples(program: Any) -> list[Any]:
    if program.example_inputs is None:
        return []
    arguments, keywords = program.example_inputs
    return pytree.tree_leaves((arguments, keywords))


def without_effects(program: Any) -> Any:
    """The program without in-place operators, and without regions that change the autocast or the gradient mode."""
    if isinstance(program, torch.fx.GraphModule) or not any(map(_has_effect, program.graph.nodes)):
        return program
    try:
        with warnings.catch_warnings(action="ignore"):
            program = program.run_decompositions({})
    except Exception as error:
        raise TunespaceError(
            f"PyTorch cannot remove the program's in-place operators: {summary(error)}; write them out of place"
        ) from None
    return program


def require_unchanged_inputs(program: Any) -> None:
    """Of all that is not a result, only a buffer may change."""
    specs = [] if isinstance(program, torch.fx.GraphModule) else program.graph_signature.output_specs
    allowed = (OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION)
    if changed := next((spec for spec in specs if spec.kind not in allowed), None):
        is_input = changed.kind == OutputKind.USER_INPUT_MUTATION
        advice = "clone it first, and return the clone" if is_input else "keep what changes in a registered buffer"
        raise TunespaceError(f"the program changes {changed.target or 'its state'} in place; {advice}")


def _has_effect(node: Any) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return True
    schema = getattr(node.target, "_schema", None)
    return schema is not None and (schema.is_mutable or updates_statistics(node))


def updates_statistics(node: Any) -> bool:
    """Whether a node is a normalisation that updates its running statistics, which its schema does not say."""
    given = dict(zip((argument.name for argument in node.target._schema.arguments), node.args, strict=False))
    return given.get("running_mean") is not None and bool(given.get("training") or given.get("use_input_stats"))
