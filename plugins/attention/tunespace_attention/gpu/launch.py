"""The TIRx function around the CUDA, and the CUDA's source."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import jinja2
from tvm.ir import Expr, Var

from tunespace.api import Context
from tunespace.kit import cuda, cuda_launch, cuda_main, ir
from tunespace_attention.gpu.problem import TiledConfig

_SHARED_PARTS = ("tiles.cuh", "softmax.cuh", "output.cuh")


class Launcher:
    """Adds launches to the function that TVM's IR builder has open."""

    def __init__(self, config: TiledConfig, context: Context, arguments: dict[Var, Expr]) -> None:
        self._config, self._context, self.arguments = config, context, arguments

    def launch(
        self, name: str, parts: Sequence[str], grid: tuple[int, int], addresses: Sequence[Expr], shared_bytes: int = 0
    ) -> None:
        """Launch the `run` of the last of `parts` on (blocks, threads). Shared memory, if any, is its first address."""
        inputs = [self.arguments[each.parameter] for each in self._config.problem.functions.inputs]
        source = self._source(name, [*_SHARED_PARTS, *parts], len(addresses) + bool(shared_bytes))
        (blocks, threads), arguments = grid, [*addresses, *inputs]
        cuda_launch(name, source, arguments, blocks=blocks, threads=threads, shared_bytes=shared_bytes, resident=1)

    def _source(self, name: str, parts: Sequence[str], addresses: int) -> str:
        attention, functions = self._config.attention, self._config.problem.functions
        dtypes = {attention.q.dtype, attention.out.dtype, *ir.types_in(functions.expressions)}
        values = {
            "name": name,
            "parts": parts,
            "addresses": [f"address{n}" for n in range(addresses)],
            "headers": sorted({cuda.HEADERS[dtype] for dtype in dtypes if dtype in cuda.HEADERS}),
            "cuda": cuda,
            "problem": attention,
            "functions": functions,
            "constants": self._config.constants,
            "types": {"element": cuda.storage_type(attention.q.dtype), "out": cuda.storage_type(attention.out.dtype)},
            "fast_math": self._context.numerics.fast_math,
        }
        return _templates().get_template("kernel.cu.j2").render(values)


@contextmanager
def main_function(config: TiledConfig, context: Context) -> Iterator[Launcher]:
    """In TVM's IR builder: open a function with the workload's parameters."""
    with cuda_main(config.attention.parameters, context.target) as arguments:
        yield Launcher(config, context, arguments)


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("tunespace_attention.gpu", "cuda")
    spacing: dict[str, Any] = dict.fromkeys(("trim_blocks", "lstrip_blocks", "keep_trailing_newline"), True)
    environment = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **spacing)
    environment.globals["verbatim"] = lambda name: loader.get_source(environment, name)[0]
    return environment
