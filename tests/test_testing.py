"""The conformance kit passes the first-party plugins, and catches a broken rule of each kind."""

import random
from dataclasses import dataclass

import pytest
import tvm
import tvm.tirx.script.builder as T
from tvm import te

import tunespace as ts
from tests.support.breadth import some_in_ci
from tests.support.plugins import add_one
from tunespace import api
from tunespace.testing import check_plugin

H100 = "nvidia/nvidia-h100"
CONVOLUTION = "conv2d:1x6x6x8x16x3x3:f32"
QUANTIZED = "dense:3x40x64:f32:weights=u4:group=32"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "workloads", "target"),
    some_in_ci(
        [
            ("cpu_tiling", ["dense:20x40x24:u8i8", "dense:2x40x24:f32", CONVOLUTION, QUANTIZED], "host"),
            (
                "cpu_tiling",
                ["dense:20x40x24:i8", "dense:2x40x24:f32", CONVOLUTION, QUANTIZED],
                "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1",
            ),
            ("simt_tiling", ["matmul:33x64x20:f32+bias", "transpose:40x64:f32"], H100),
            ("cross_thread_reduce", ["softmax:8x300:f32", "sum:300x8:f32:axis=0"], H100),
            ("tensorcore_wmma", ["dense:40x64x72:f16+relu"], H100),
            ("hopper_wgmma", ["dense:200x136x72:bf16+bias"], H100),
            ("cutlass", ["dense:200x136x72:bf16+bias"], "nvidia/nvidia-a100"),
            ("attention", ["attention:1x2x20x30x8:f32:causal=1"], "host"),
            ("quantized", ["dense:2x40x128:f16:weights=u4:group=32", "dense:20x40x128:bf16:weights=i8"], H100),
        ],
        every=2,
        first=1,
    ),
)
def test_first_party_plugins_conform(nvcc, torch, plugin, workloads, target):
    from tests.support.stateful import Stateful
    from tests.support.streams import workloads_of

    # No spec names these kinds of function.
    depthwise = lambda x, w: torch.conv2d(x, w, padding=1, groups=8), (1, 8, 9, 16), (8, 1, 3, 3)
    scatter = lambda x, at, new: x.index_add(0, at, new), (9, 8), ((600,), torch.int64), (600, 8)
    scan = lambda x: x.cumsum(-1), (16, 20)
    sort = lambda x: x.argsort(-1), (3, 50)
    programs = {"cpu_tiling": [depthwise, scan, scatter], "simt_tiling": [depthwise, scatter, sort]}.get(plugin, [])
    kernels = [kernel for program in programs for kernel in workloads_of(*program, dtype=torch.float32)]
    if plugin == "simt_tiling":
        cache = Stateful(lambda self, x, at: self.rows.index_copy_(0, at, x)[0], rows=torch.zeros(9, 8))
        program = torch.export.export(cache, (torch.ones(2, 8), torch.arange(2)))
        kernels += [task.workload for task in ts.list_tasks(program, target, tasks="*overwrite*").tasks]
    check_plugin(plugin, [*workloads, *kernels], target, samples=2)


def schedule_rule(body, serves=lambda _: True):
    @dataclass(frozen=True)
    class Broken(api.ScheduleRule):
        def serves(self, target):
            return serves(target)

        def apply(self, sch, block, context):
            return body(sch, block)

    return [Broken("broken")]


def unseeded(sch, block):
    sch.split(block.loops[0], [None, random.SystemRandom().randrange(2, 900)])
    return [sch]


def behind_the_trace(sch, block):
    store = block.stmt.body
    changed = api.ir.replace_block(
        block.stmt, body=tvm.tirx.BufferStore(store.buffer, store.value * 1.0 + 1, store.indices)
    )
    sch.state.replace(sch.get_sref(block.rv), changed, {block.stmt: changed})
    return [sch]


def kernel_rule(value):
    @dataclass(frozen=True)
    class Broken(api.KernelRule):
        def match(self, func, context):
            return (len(func.params) == 2 and len(func.params[0].shape) == 1) or api.Declined("is not x + 1")

        def knobs(self, match, context):
            return api.KnobSpace({"only": [1]})

        def lower(self, match, knobs, context):
            x = te.placeholder((1000,), "float32", "x")
            return api.Lowered(
                tvm.IRModule({"main": te.create_prim_func([x, te.compute((1000,), lambda i: value(x, i))])})
            )

    return [Broken("broken")]


@pytest.mark.parametrize(
    ("components", "problem"),
    [
        (schedule_rule(unseeded), "is not deterministic"),
        (schedule_rule(behind_the_trace), "does not replay to its schedule"),
        (schedule_rule(lambda sch, block: api.Declined("")), "declines block y without a reason"),
        (schedule_rule(lambda sch, block: None), "broken of plugin local failed on block y"),
        (schedule_rule(lambda sch, block: [tvm.s_tir.Schedule(sch.mod)]), "does not continue the one"),
        (schedule_rule(lambda sch, block: [sch], lambda target: target.is_cpu), "serves answers False"),
        (kernel_rule(lambda x, i: x[i] + 2), r"fails \(wrong\): y\[0\]"),
        (kernel_rule(lambda x, i: tvm.tirx.call_llvm_pure_intrin("float32", "llvm.none", x[i])), r"fails \(build\)"),
        (kernel_rule(lambda x, i: x[i] + 1 + random.SystemRandom().random() * 1e-7), "lowers to different code"),
    ],
)
def test_a_broken_rule_is_caught(components, problem):
    with pytest.raises(AssertionError, match=problem):
        check_plugin(components, [add_one()], samples=1)


def test_an_intrinsic_that_does_not_do_what_it_describes_is_caught():
    @dataclass(frozen=True)
    class Lazy(api.IntrinGroup):
        def intrinsics(self, read_scope, write_scope):
            def emit(a, b, c):
                for j in range(4):
                    T.buffer_store(c, c[j] + a[0] * b[j, 0], [j])  # forgets the second term

            a, b, c = (api.Fragment("global", "float32", x) for x in ((2,), (4, 2), (4,)))
            return [api.Intrinsics(api.matmul_intrinsic(a, b, c, emit, b_transposed=True))]

    with pytest.raises(AssertionError, match=r"fails \(wrong\)"):
        check_plugin([Lazy("lazy"), api.CoreTensorization("tiling")], ["dense:8x8x8:f32"], samples=1)
