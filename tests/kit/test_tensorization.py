"""The shared tensorization, driven by a group that has nothing of WMMA about it."""

from dataclasses import dataclass, replace
from itertools import product

import pytest
import tvm.tirx.script.builder as T
from tvm import tirx

import tunespace as ts
from tests.support.candidates import assert_drawn_compute, drawn
from tests.support.specs import reference_for
from tests.support.values import arguments_for, assert_matches
from tunespace import kit
from tunespace.api import Context, IntrinGroup, Intrinsics
from tunespace.kit import (
    Fragment,
    WarpTensorization,
    copy_intrinsic,
    fill_intrinsic,
    instructions_of,
    ir,
    matmul_intrinsic,
)
from tunespace.search.kinds import bind_family
from tunespace.space.family import Family
from tunespace.space.neutral.postprocs import ResourceCheck, SplitInit, Tensorize
from tunespace.space.neutral.rules import DefaultSchedule, InlineElementwise
from tunespace.space.outcomes import Failure
from tunespace.workloads.sources import load_workload
from tunespace_tensorcore_wmma.groups import WmmaGroup

LEFT, RIGHT, TOTAL = (
    Fragment("local", "float32", (4, 2)),
    Fragment("local", "float32", (8, 2)),
    Fragment("local", "float32", (4, 8)),
)


def copy(source, result):
    def emit(a, c):
        with T.grid(*result.shape) as (i, j):
            T.buffer_store(c, a[i, j], [i, j])

    return copy_intrinsic(source, result, emit)


@dataclass(frozen=True)
class Abacus(IntrinGroup):
    """A 4x8x2 "instruction" made of plain loops, with B transposed, for warps of one thread."""

    name: str = "abacus"
    loaded: Fragment = LEFT

    def intrinsics(self, read_scope, write_scope):
        def zero(c):
            with T.grid(4, 8) as (i, j):
                T.buffer_store(c, tirx.const(0, "float32"), [i, j])

        def multiply(a, b, c):
            with T.grid(4, 8, 2) as (i, j, k):
                T.buffer_store(c, c[i, j] + a[i, k] * b[j, k], [i, j])

        return [
            Intrinsics(
                matmul_intrinsic(LEFT, RIGHT, TOTAL, multiply, b_transposed=True),
                fill_intrinsic(TOTAL, zero),
                copy(replace(self.loaded, scope=read_scope), self.loaded),
                copy(replace(RIGHT, scope=read_scope), RIGHT),
                copy(TOTAL, replace(TOTAL, scope=write_scope)),
            )
        ]


def opened(spec, group, target="opencl", postprocs=(), **options):
    rules = (InlineElementwise(), WarpTensorization("tensorization", **options), DefaultSchedule())
    postprocs = (SplitInit(), *postprocs, Tensorize(), ResourceCheck())
    context = Context(ts.resolve(target).target, intrin_groups=(group,))
    family = Family("test", "test", rules, postprocs, (), context, {x.name: "test" for x in rules + postprocs})
    return bind_family(family, load_workload(spec).func)


def test_shape_types_layout_and_scopes_are_inferred():
    (found,) = instructions_of(Abacus(), "shared", "shared")
    assert (found.m, found.n, found.k, found.a_transposed, found.b_transposed) == (4, 8, 2, False, True)
    assert (found.a, found.b, found.c) == (LEFT, RIGHT, TOTAL)


@pytest.mark.parametrize("spec", ["dense:32x32x16:f32", "matmul:13x27x9:f32+bias+relu", "conv2d:1x6x6x4x8x3x3:f32"])
def test_a_foreign_group_is_tensorized_to_the_right_values(pocl, spec):
    family, workload = opened(spec, Abacus()), load_workload(spec)
    for index in range(2):
        schedule = family.schedule(family.draw(0, index).recipe)
        assert str(schedule.trace).count("sch.tensorize(") == 5
        arguments = arguments_for(workload)
        pocl.run(schedule.mod, family.family.context.target, arguments)
        assert_matches(reference_for(spec), arguments)


def test_read_and_write_scopes_are_separate():
    family = opened("dense:64x64x64:f16", WmmaGroup("wmma"), "nvidia/nvidia-a100", read_scope="shared.dyn")
    buffers = family.lower(family.draw(0, 0).recipe).mod["main"].body.block.alloc_buffers
    staged = {(ir.dtype_of(x), x.scope()) for x in buffers if x.scope().startswith("shared")}
    assert staged == {("float16", "shared.dyn"), ("float32", "shared")}


def test_members_that_disagree_are_named():
    with pytest.raises(ts.TunespaceError, match=r"load_a and compute disagree: load_a has 4x4 float32 in local"):
        instructions_of(Abacus(loaded=replace(LEFT, shape=(4, 4))), "shared", "shared")


def test_a_square_load_of_the_wrong_layout_is_caught():
    @dataclass(frozen=True)
    class Mixed(WmmaGroup):
        def intrinsics(self, read_scope, write_scope):
            plain, transposed = super().intrinsics(read_scope, write_scope)[:2]
            return [replace(plain, load_b=transposed.load_b)]

    with pytest.raises(ts.TunespaceError, match="load_b is col_major, compute reads it untransposed"):
        instructions_of(Mixed("mixed"), "shared", "shared")


def test_a_padding_that_cannot_be_applied_warns():
    with pytest.warns(UserWarning, match="cannot pad the rows of a float32 tile by 6 bytes"):
        assert opened("dense:32x32x16:f32", Abacus(), row_padding=6).size


def test_a_candidate_that_loses_its_instruction_is_rejected():
    from tunespace.api import Postproc
    from tunespace.kit.blocks import annotated_blocks
    from tunespace.kit.tensorization import TENSORIZE

    @dataclass(frozen=True)
    class Meddle(Postproc):
        def apply(self, sch, context):
            (inner,) = sch.get_child_blocks(annotated_blocks(sch, TENSORIZE)[0])
            sch.split(sch.get_loops(inner)[-1], [2, None])

    rejected = opened("dense:32x32x16:f32", Abacus(), postprocs=(Meddle("meddle"),)).draw(0, 0)
    assert isinstance(rejected, Failure)
    assert "lost its tensor instruction abacus" in rejected.reason


def test_a_wrong_type_is_declined_with_the_types_that_would_do():
    (verdict,) = [x for x in opened("dense:32x32x32:f16:f32:f32", Abacus()).verdicts if x.rule == "tensorization"]
    assert verdict.reason == "operand A is float16; needs float32"


@dataclass(frozen=True)
class Staged(IntrinGroup):
    """An instruction of ordinary arithmetic on memories of its own, with only those transfers that `members` names."""

    name: str = "staged"
    members: tuple[str, ...] = ()
    rows: tuple[int, ...] = (2,)

    def intrinsics(self, read_scope, write_scope):
        def elements(buffer):
            return product(*map(range, kit.ir.shape_of(buffer)))

        def copy(source, result):
            for at in elements(source):
                T.buffer_store(result, source[at], list(at))

        def multiply(a, b, c):
            for (*i, j), k in product(elements(c), range(3)):
                T.buffer_store(c, c[(*i, j)] + a[(*i, k)] * b[k, j], [*i, j])

        places = ("local.left", (*self.rows, 3)), ("local.right", (3, 4)), ("local.sums", (*self.rows, 4))
        a, b, c = (kit.Fragment(scope, "float32", shape) for scope, shape in places)
        transfers = {
            "load_a": kit.copy_intrinsic(replace(a, scope=read_scope), a, copy),
            "load_b": kit.copy_intrinsic(replace(b, scope=read_scope), b, copy),
            "store": kit.copy_intrinsic(c, replace(c, scope=write_scope), copy),
        }
        return [Intrinsics(kit.matmul_intrinsic(a, b, c, multiply), **{name: transfers[name] for name in self.members})]


@pytest.mark.parametrize("rows", [(2,), ()], ids=["matrix", "vector"])
@pytest.mark.parametrize("members", [(), ("load_b",), ("load_a", "load_b", "store")], ids=len)
def test_a_group_with_memories_of_its_own_may_have_any_of_its_transfers(members, rows):
    parts = [
        Staged(members=members, rows=rows),
        kit.CoreTensorization("tiling", (2,), (2,), (1, 2), kept=("none", "b")),
    ]
    space, spec = ts.resolve(components=parts, only="tiling"), "matmul:8x15x12:f32+bias"
    assert assert_drawn_compute(space, load_workload(spec), reference_for(spec), 2)


def test_an_instruction_on_vectors_takes_a_vector():
    parts = [Staged(members=("load_a", "load_b", "store"), rows=()), kit.CoreTensorization("tiling")]
    space, spec = ts.resolve(components=parts, only="tiling"), "matmul:1x15x12:f32"
    assert assert_drawn_compute(space, load_workload(spec), reference_for(spec), 2)


def test_padded_buffers_of_different_types_do_not_share_the_storage_that_a_transfer_points_into():
    @dataclass(frozen=True)
    class Bytes(IntrinGroup):
        def intrinsics(self, read_scope, write_scope):
            def call(*buffers):
                return tirx.call_extern("void", f"takes{len(buffers)}", *(each.access_ptr("rw") for each in buffers))

            tile, total = Fragment("local.tiles", "int8", (8, 8)), Fragment("local.sums", "int32", (8, 8))
            load = copy_intrinsic(replace(tile, scope=read_scope), tile, call)
            store = copy_intrinsic(total, replace(total, scope=write_scope), call)
            return [Intrinsics(kit.matmul_intrinsic(tile, tile, total, call), None, load, load, store)]

    space = ts.resolve("llvm -num-cores 1", components=[Bytes("bytes"), kit.CoreTensorization("tiling")], only="tiling")
    ((family, lowered),) = drawn(space, load_workload("matmul:60x30x140:i8"), 1)
    assert "takes3" in space.backend.build(lowered, family.context).source
