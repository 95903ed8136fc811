"""Programs from `torch.export`, through TVM's importer."""

import logging
import warnings
import zipfile
from pathlib import Path
from typing import Any

import tvm

from tunespace.environment import muted, optional
from tunespace.errors import TunespaceError, summary
from tunespace.graph.attention import attention
from tunespace.graph.bindings import dtype_of
from tunespace.graph.rewrites import is_product, summing_in


def load(path: Path) -> Any:
    """Read a saved program. PyTorch may unpickle parts of the file, so it has to be trusted like code."""
    torch = optional("torch", "reading a .pt2 program")
    advice = "save it with torch.export.save(torch.export.export(module, example_inputs), path)"
    if not zipfile.is_zipfile(path):
        raise TunespaceError(f"cannot read {path}: it is no archive of a program; {advice}")
    logging.disable(logging.ERROR)  # it logs a traceback for each format that it tries
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise TunespaceError(f"cannot read {path}: {summary(error)}; {advice}") from None
    finally:
        logging.disable(logging.NOTSET)


def convert(program: Any) -> tvm.IRModule:
    """Convert a program to Relax.

    Its `main` takes the user's inputs, and returns one tensor or a flat tuple of them.
    """
    import torch
    from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

    class Importer(ExportedProgramImporter):
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, _TypeKeepingBuilder(value) if name == "block_builder" else value)

    table = torch.export.default_decompositions()
    table.pop(torch.ops.aten.scaled_dot_product_attention.default)  # it would become float32, in twice the kernels
    try:
        with warnings.catch_warnings(), muted():
            warnings.simplefilter("ignore")
            program = program.run_decompositions(table)
            signature = program.graph_signature
            if changed := [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]:
                raise TunespaceError(
                    f"the program changes {changed[0]} in place; export the module after .eval(), and without a cache"
                )
            return Importer().from_exported_program(
                program,
                keep_params_as_input=False,
                unwrap_unit_return_tuple=True,
                no_bind_return_tuple=False,
                custom_convert_map={"scaled_dot_product_attention.default": _attention, "cumsum.default": _cumsum},
            )
    except TunespaceError:
        raise
    except Exception as error:
        raise TunespaceError(f"TVM cannot import the PyTorch program: {summary(error)}") from None


class _TypeKeepingBuilder:
    """A block builder that keeps a product in its operands' type. TVM's importer would make every product float32."""

    def __init__(self, builder: Any) -> None:
        self.plain = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def emit(self, value: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_product(value):
            value = summing_in(value, dtype_of(self.plain.normalize(value.args[0])))
        return self.plain.emit(value, *arguments, **keywords)


def _attention(node: Any, importer: Any) -> Any:
    from torch.fx.node import map_arg

    arguments, keywords = map_arg((node.args, node.kwargs), importer.env.__getitem__)
    return attention(importer.block_builder.plain, *arguments, **keywords)


def _cumsum(node: Any, importer: Any) -> Any:
    """Convert `cumsum`. PyTorch sums booleans and small integers as int64, where TVM's importer keeps their type."""
    values = tvm.relax.op.astype(importer.env[node.args[0]], str(node.meta["val"].dtype).removeprefix("torch."))
    return importer.block_builder.emit(tvm.relax.op.cumsum(values, node.args[1]))
