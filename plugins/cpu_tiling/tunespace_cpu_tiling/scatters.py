"""Scatters of whole rows. A task owns some rows, and applies the updates that go there in their order."""

from dataclasses import dataclass

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Context, Declined, KernelRule, Knobs, KnobSpace, Lowered, Target
from tunespace.kit import Axis, Config, ScatterProblem, coordinates, find_scatter, ir, largest
from tunespace_cpu_tiling.building import Index, flat, in_steps, lowered, thread_share
from tunespace_cpu_tiling.nests.flattening import check_buffers, flattened
from tunespace_cpu_tiling.nests.nest import ZERO, new_axis
from tunespace_cpu_tiling.registers import lanes_of


@dataclass(frozen=True)
class ScatterConfig(Config[ScatterProblem]):
    parts: int
    """The tasks that share the rows. Each reads all the destinations."""

    def cost(self) -> float:
        """For each update, the destinations and the elements that the busiest core goes through."""
        outer, _, inner = ir.shape_of(self.problem.result)
        return -(-outer * self.parts // self.target.cores) * (1 + inner / self.parts)

    def lowered(self) -> Lowered:
        problem, (outer, length, _) = self.problem, ir.shape_of(self.problem.result)
        rows, matrices, parts = -(-length // self.parts), new_axis(outer), new_axis(self.parts)
        with IRBuilder() as builder:
            with T.prim_func(s_tir=True):
                memory = {parameter: flat(parameter) for parameter in filter(ir.is_buffer, problem.parameters)}
                with thread_share(outer * self.parts, self.target.cores) as (begin, count), T.serial(count) as number:
                    at = coordinates((matrices, parts), begin + number, truncate=True)
                    first = T.Bind(at[parts.var] * rows)
                    end = T.Bind(tirx.min(first + rows, length))
                    self._write_task(T.Bind(at[matrices.var]), first, end, memory)
            return lowered(problem.parameters, builder.get().body)

    def _write_task(self, matrix: Var, first: Var, end: Var, memory: dict[Var, Var]) -> None:
        problem, (outer, length, inner) = self.problem, ir.shape_of(self.problem.result)
        step, column = new_axis(max(length, largest(problem.updates))), new_axis(inner)
        at = {problem.outer: matrix, problem.step: step.var, problem.inner: column.var}
        destination, updated, *starts = (
            flattened(ir.substitute_cast([value], at)[0], (Axis(matrix, outer), step, column), memory)
            for value in (problem.destination, problem.updated, problem.start)
            if value is not None
        )

        def write_row(row: Expr, value: Expr, number: Expr) -> None:
            # These vectors do not overlap, as those of a nest may. That would apply an update twice.
            def write_vector(left: Index, lanes: int) -> None:
                with T.vectorized(lanes) as lane:
                    (element,) = ir.substitute([value], {step.var: number, column.var: left + lane})
                    T.buffer_store(memory[problem.result], element, [(matrix * length + row) * inner + left + lane])

            in_steps(inner, lanes_of(ir.dtype_of(problem.result), self.target), write_vector)

        for start in starts:
            with T.serial(end - first) as row:
                write_row(first + row, start, first + row)
        with T.serial(problem.updates) as number:
            row = T.Bind(ir.substitute([destination], {step.var: number, column.var: ZERO})[0].astype("int32"))
            with ir.where([first <= row, row < end]):
                write_row(row, updated, number)


@dataclass(frozen=True)
class RowScatters(KernelRule[ScatterProblem]):
    """Scatter whole rows in vectors and on all cores, with each element's updates in their order."""

    name: str = "cpu-scatter"

    promise = 48
    serves_ranges = True
    family_suffix = "scatter"

    def serves(self, target: Target) -> bool | Declined:
        return target.is_cpu or Declined("needs a CPU")

    def match(self, func: tirx.PrimFunc, context: Context) -> ScatterProblem | Declined:
        if isinstance(refusal := check_buffers(filter(ir.is_buffer, func.params)), Declined):
            return refusal
        if isinstance(problem := find_scatter(func), Declined) or problem.moves_rows:
            return problem
        return Declined("has a destination for each element, so its columns are independent already")

    def knobs(self, match: ScatterProblem, context: Context) -> KnobSpace:
        length, cores = ir.shape_of(match.result)[1], context.target.cores
        return ScatterConfig.space(match, context.target, parts=sorted({min(x, length) for x in (1, cores, 4 * cores)}))

    def lower(self, match: ScatterProblem, knobs: Knobs, context: Context) -> Lowered:
        return ScatterConfig.of(match, context.target, knobs).lowered()
