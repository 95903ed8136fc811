"""The function for one config: for each phase, a parallel loop over its tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Lowered, Target
from tunespace.kit import Axis, coordinates, ir, largest, place_values, size_of
from tunespace_cpu_tiling.building import flat, lowered, thread_share
from tunespace_cpu_tiling.conv.blocking import Blocking
from tunespace_cpu_tiling.conv.copies import Place, copy_image, pack_weight, panel_shape, weight_preparation
from tunespace_cpu_tiling.conv.problem import Phases
from tunespace_cpu_tiling.conv.tiles import Panel, Stream
from tunespace_cpu_tiling.nests.nest import ZERO, new_axis, stride_of
from tunespace_cpu_tiling.nests.writing import write_nest


def lower_phases(problem: Phases, blockings: Sequence[Blocking], target: Target) -> Lowered:
    preparations = () if problem.constant is None else (weight_preparation(problem, blockings),)
    parameters = preparations[0].among(problem.parameters) if preparations else problem.parameters
    shape = panel_shape(blockings)
    with IRBuilder() as builder:
        with T.prim_func(s_tir=True):
            memory = {parameter: flat(parameter) for parameter in parameters if ir.is_buffer(parameter)}
            memory |= {stand_in: memory[parameter] for parameter, stand_in in problem.flat.items()}
            if preparations:
                weight = memory[preparations[0].buffer]
            else:
                pack_weight(
                    blockings, weight := T.alloc_buffer((prod(shape),), blockings[0].conv.dtype), memory, target
                )
            for phase, blocking in enumerate(blockings):
                _Tasks(blocking, target, memory, weight, phase, shape).write()
        return lowered(problem.parameters, builder.get().body, preparations)


@dataclass(frozen=True)
class _Tasks:
    blocking: Blocking
    target: Target
    memory: Mapping[Var, Var]
    """The flat buffer of each parameter, and of whatever stands for one."""
    weight: Var
    phase: int
    weight_shape: Sequence[int]

    def write(self) -> None:
        blocking, dtype = self.blocking, self.blocking.conv.dtype
        with thread_share(blocking.tasks, self.target.cores) as (begin, count):
            copy = T.alloc_buffer((prod(blocking.copy_shape),), dtype) if blocking.copies else None
            sums = T.alloc_buffer((prod(blocking.sums_shape),), dtype)
            with T.serial(count) as number:
                task = begin + number
                first, following = self._first_of(task), self._first_of(tirx.min(task + 1, blocking.tasks - 1))
                streams = self._streams(first, following)
                with T.serial(blocking.chunks) as chunk:
                    self._multiply(first, following, chunk, copy, sums, streams)
                if not blocking.finishes_tiles:
                    self._finish_task(first, sums)

    def _first_of(self, task: Expr) -> dict[Var, Expr]:
        """A task's first position along each axis that tasks divide.

        Consecutive tasks share their block of the weight, and otherwise follow the order of the output.
        """
        blocking, conv = self.blocking, self.blocking.conv
        spans, blocks = Axis(blocking.cut.var, blocking.spans), Axis(conv.outputs.var, blocking.blocks)
        axes = sorted(
            (*blocking.outer, spans), key=lambda axis: -largest(abs(stride_of(conv.finish.offset, axis) or 0))
        )
        at = coordinates((blocks, *axes), task, truncate=True)
        # The last span moves back to end at the edge. It writes some results again, with the same values.
        at[spans.var] = tirx.min(at[spans.var] * blocking.length, blocking.cut.extent - blocking.length)
        at[blocks.var] *= blocking.panels * blocking.width
        return {variable: T.Bind(value) for variable, value in at.items()}

    def _in_weight(self, first: Place, chunk: Expr, panel: Expr) -> Expr:
        conv = self.blocking.conv
        steps = place_values([axis.extent for axis in conv.stack])
        stack = sum((first[axis.var] * step for axis, step in zip(conv.stack, steps, strict=True)), ZERO)
        indices = ZERO + self.phase, stack, chunk, tirx.truncdiv(first[conv.outputs.var], self.blocking.width) + panel
        return sum((index * step for index, step in zip(indices, place_values(self.weight_shape), strict=False)), ZERO)

    def _in_image(self, first: Place) -> Expr:
        layout = self.blocking.conv.layout
        return sum((first.get(x.var, ZERO) * step for x, step in layout.factors.items()), ZERO + layout.offset)

    def _streams(self, first: Place, following: Place) -> list[Stream]:
        """Fetch what the task's epilogue touches, and the next task's image, wherever that is one run of memory."""
        blocking, conv, streams = self.blocking, self.blocking.conv, []
        steps = blocking.panels * blocking.tiles * size_of(conv.steps)
        pixels = {axis: largest(length) for axis, length in blocking.pixels.items()}
        lengths = pixels | {conv.outputs: min(blocking.panels * blocking.width, conv.outputs.extent)}
        corner = {axis.var: first.get(axis.var, ZERO) for axis in conv.finish.axes}
        for number, (buffer, offset) in enumerate(conv.finish.accesses):
            strides = [conv.finish.strides[axis][number] or 0 for axis in lengths]
            reach = 1 + sum(stride * (length - 1) for stride, length in zip(strides, lengths.values(), strict=True))
            if reach == prod(lengths.values()) and min(strides) > 0:
                streams.append(Stream(self.memory[buffer], ir.substitute([offset], corner)[0], reach, steps))
        lengths = pixels | {axis: axis.extent for axis in conv.steps}
        reach = 1 + sum(largest(abs(conv.layout[axis])) * (length - 1) for axis, length in lengths.items())
        if blocking.spans * size_of(blocking.outer) != 1 and reach <= 2 * blocking.chunks * prod(blocking.copy_shape):
            streams.append(Stream(self.memory[conv.image], self._in_image(following), reach, steps))
        return streams

    def _multiply(
        self, first: Place, following: Place, chunk: Expr, copy: Var | None, sums: Var, streams: Sequence[Stream]
    ) -> None:
        blocking, conv = self.blocking, self.blocking.conv
        here = {**first, **({conv.channels.var: chunk * blocking.depth} if conv.channels else {})}
        if copy is not None:
            copy_image(blocking, copy, here, self.memory, self.target)
        image = self.memory[conv.image] if copy is None else copy
        in_image = self._in_image(here) if copy is None else ZERO + blocking.layout.offset
        left = blocking.all_panels - tirx.truncdiv(first[conv.outputs.var], blocking.width)
        panels, steps = T.Bind(tirx.min(blocking.panels, left)), prod(blocking.steps.values())
        is_last = tirx.EQ(chunk, ZERO + blocking.chunks - 1)
        after = T.Bind(
            tirx.Select(is_last, self._in_weight(following, ZERO, ZERO), self._in_weight(first, chunk + 1, ZERO))
        )
        with T.serial(panels) as panel:
            # A model's weights come from main memory, so each panel's arithmetic has to hide the fetching of the next.
            upcoming = tirx.Select(panel + 1 < panels, self._in_weight(first, chunk, panel + 1), after)
            ahead = Stream(self.weight, upcoming, steps * blocking.width, steps * blocking.tiles)
            in_weight = T.Bind(self._in_weight(first, chunk, panel))

            def finish(in_sums: Expr, corner: Sequence[Expr], sizes: Sequence[int]) -> None:
                if blocking.finishes_tiles:
                    starts = zip((*blocking.pixels, conv.outputs), (*corner, panel * blocking.width), strict=True)
                    at = {**first, **{axis.var: first.get(axis.var, ZERO) + start for axis, start in starts}}
                    with ir.where([is_last]):
                        self._finish(at, sums, in_sums, sizes, blocking.width)

            work = Panel(blocking, image, self.weight, in_weight, sums, chunk > 0, [ahead, *streams], finish)
            work.write(in_image, panel * blocking.width)

    def _finish_task(self, first: Place, sums: Var) -> None:
        blocking, outputs = self.blocking, self.blocking.conv.outputs
        columns, sizes = blocking.panels * blocking.width, list(blocking.pixels.values())
        last = (blocking.blocks - 1) * columns
        if outputs.extent - last == columns or not last:
            self._finish(first, sums, ZERO, sizes, outputs.extent - last)
            return
        with T.If(first[outputs.var] < last):
            with T.Then():
                self._finish(first, sums, ZERO, sizes, columns)
            with T.Else():
                self._finish(first, sums, ZERO, sizes, outputs.extent - last)

    def _finish(self, first: Place, sums: Var, in_sums: Expr, sizes: Sequence[int], columns: int) -> None:
        """Apply the epilogue to a block of sums, and store the results. `sizes` are those of the block's pixels."""
        blocking, conv = self.blocking, self.blocking.conv
        own = dict(zip((*blocking.pixels, conv.outputs), map(new_axis, (*sizes, columns)), strict=True))
        slot = sum((own[axis].var * step for axis, step in blocking.sums_strides.items()), own[conv.outputs].var)
        at = {**first, **{axis.var: first.get(axis.var, ZERO) + inner.var for axis, inner in own.items()}}
        total = tirx.BufferLoad(sums, [in_sums + slot]).astype(ir.dtype_of(conv.total))
        nest = conv.finish.substituted({**self.memory, **at, conv.total: total})
        write_nest(replace(nest, axes=tuple(own.values())), self.target)
