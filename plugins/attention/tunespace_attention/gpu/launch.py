"""The TIRx function around the CUDA, and the CUDA's source."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import jinja2
import tvm.tirx.script.builder as T
from tvm.ir import Expr, Var
from tvm.script import tirx as script

from tunespace.api import Context
from tunespace.kit import cuda, ir
from tunespace_attention.gpu.problem import TiledConfig

_SHARED_PARTS = ("tiles.cuh", "softmax.cuh", "output.cuh")
_FIRST_WITH_DEPENDENT_LAUNCH = 90


class Launcher:
    """Adds launches to the function that TVM's IR builder has open."""

    def __init__(self, config: TiledConfig, context: Context, arguments: dict[Var, Expr]) -> None:
        self._config, self._context, self.arguments = config, context, arguments

    def launch(
        self, name: str, parts: Sequence[str], grid: tuple[int, int], addresses: Sequence[Expr], shared_bytes: int = 0
    ) -> None:
        """Launch the `run` of the last of `parts` on (blocks, threads). Shared memory, if any, is its first address."""
        inputs = [self.arguments[each.parameter] for each in self._config.problem.functions.inputs]
        with ExitStack() as scopes:
            scopes.enter_context(T.launch_thread("blockIdx.x", grid[0]))
            scopes.enter_context(T.launch_thread("threadIdx.x", grid[1]))
            scopes.enter_context(T.attr(0, "tirx.launch_bounds_min_blocks_per_sm", 1))
            if shared_bytes:
                addresses = [T.alloc_buffer((shared_bytes,), "uint8", scope="shared.dyn").data, *addresses]
                scopes.enter_context(T.attr(0, "tirx.dyn_smem_bytes", shared_bytes))
            source = self._source(name, [*_SHARED_PARTS, *parts], len(addresses))
            T.evaluate(script.cuda.func_call(name, *addresses, *inputs, source_code=source))

    def _source(self, name: str, parts: Sequence[str], addresses: int) -> str:
        attention, functions = self._config.attention, self._config.problem.functions
        dtypes = {attention.q.dtype, attention.out.dtype, *ir.types_in(functions.expressions)}
        values = {
            "name": name,
            "parts": parts,
            "addresses": [f"address{n}" for n in range(addresses)],
            "headers": sorted({cuda.HEADERS[dtype] for dtype in dtypes if dtype in cuda.HEADERS}),
            "helpers": cuda.HELPERS,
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
    with T.prim_func():
        T.func_name("main")
        if context.target.sm >= _FIRST_WITH_DEPENDENT_LAUNCH:
            T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        arguments = {}
        for number, parameter in enumerate(config.attention.parameters):
            name, dtype = f"p{number}", ir.dtype_of(parameter)
            if ir.is_buffer(parameter):
                arguments[parameter] = T.arg(name, T.buffer(ir.shape_of(parameter), dtype)).data
            else:
                arguments[parameter] = T.arg(name, Var(name, dtype))
        yield Launcher(config, context, arguments)


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("tunespace_attention.gpu", "cuda")
    spacing: dict[str, Any] = dict.fromkeys(("trim_blocks", "lstrip_blocks", "keep_trailing_newline"), True)
    environment = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **spacing)
    environment.globals["verbatim"] = lambda name: loader.get_source(environment, name)[0]
    return environment
