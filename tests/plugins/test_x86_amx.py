"""Values are checked everywhere through a model of the tile instructions, and again natively where there is AMX."""

import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm

import tunespace as ts
from tests.support.amx import emulator_for
from tests.support.candidates import drawn, kernel_of
from tests.support.extremes import with_extremes
from tests.support.specs import reference_for
from tests.support.values import arguments_for, assert_matches
from tunespace.api import Target
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload
from tunespace_x86_amx.rule import AmxGemm

XEON = "llvm -mtriple=x86_64-linux-gnu -mcpu=sapphirerapids -num-cores 2"
HAS_AMX = sys.platform == "linux" and "amx_bf16" in Path("/proc/cpuinfo").read_text()

needs_amx = pytest.mark.skipif(not HAS_AMX, reason="needs a processor with AMX")
needs_no_amx = pytest.mark.skipif(
    HAS_AMX or (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux without AMX"
)

# A spec, and the knobs left, held, copy_a, copy_b, m_panels, n_panels and depth.
CASES = [
    ("dense:70x100x128:bf16+bias+gelu", "b b shared none 2 1 2"),
    ("dense:64x96x96:bf16:f32:f32", "a a none private 1 1 3"),
    ("dense:1x50x128:i8", "b a private none 1 1 2"),
    ("dense:19x70x131:u8i8+bias+relu", "b b private private 1 3 2"),
    ("dense:40x9x37:bf16", "a b private shared 1 1 2"),
    ("matmul:65x67x300:i8u8+residual", "a b shared private 3 2 2"),
    ("matmul:33x40x70:u8:ta=1", "a a private shared 1 1 2"),
    ("matmul:20x33x290:bf16", "b a shared shared 1 1 10"),
    ("batch_matmul:3x33x64x64:u8i8:tb=1", "a a none private 1 2 1"),
    ("batch_matmul:3x16x40x64:i8u8", "b b shared private 1 1 1"),
    ("conv2d:2x7x6x32x40x3x3:bf16:stride=2+bias+relu", "a a private shared 1 1 2"),
    ("conv2d:1x7x7x3x20x3x3:u8i8", "b a private private 1 1 1"),
]


def lowered_for(spec, setting):
    space = ts.resolve(XEON, only="amx-gemm", options={"amx-gemm": {"depths": [2]}})
    values = [int(word) if word.isdigit() else word for word in setting.split()]
    bound = bind_family(space.families[0], load_workload(spec).func)
    return bound.lower(bound.candidate_for(dict(zip(bound.space.values, [*values, True], strict=True))).recipe)


@pytest.fixture(params=["emulated", pytest.param("native", marks=needs_amx)])
def run(request, tool):
    emulator = emulator_for(tool("cc"))

    def run(spec, setting, arguments):
        space, lowered = ts.resolve("host"), lowered_for(spec, setting)
        lowered = emulator.rewritten(lowered) if request.param == "emulated" else lowered
        kernel_of(space, load_workload(spec), space.families[0], lowered)(*arguments)
        assert emulator.faults == 0

    return run


@pytest.mark.parametrize(("spec", "setting"), CASES)
def test_it_computes_the_product(run, spec, setting):
    run(spec, setting, arguments := with_extremes(arguments_for(load_workload(spec))))
    assert_matches(reference_for(spec), arguments)


def test_a_nan_reaches_only_its_own_row_and_column(run):
    a, b, c = arguments_for(load_workload(spec := "dense:20x40x37:bf16"))
    a[7, 0] = b[21, 0] = np.nan  # in memory, each follows the ragged end of the line before
    run(spec, "a a private private 1 2 2", [a, b, c])
    rows, columns = np.indices(c.shape)
    np.testing.assert_array_equal(np.isnan(c.astype("f4")), (rows == 7) | (columns == 21))


@pytest.mark.parametrize(("dtype", "instruction"), [("bf16", "tdpbf16ps"), ("i8", "tdpbssd")])
def test_a_kernel_uses_the_tiles_and_asks_for_them(dtype, instruction):
    space = ts.resolve(XEON, only="amx-gemm")
    ((family, lowered),) = drawn(space, load_workload(f"dense:256x512x256:{dtype}"), 1)
    assembly = space.backend.compile(lowered, family.context).inspect_source("asm")
    assert all(word in assembly for word in ("syscall", "ldtilecfg", instruction, "tilerelease"))


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=cascadelake", "amx-bf16 or amx-int8"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1", "x86-64"),
        ("llvm -mtriple=x86_64-pc-windows-msvc -mcpu=sapphirerapids", "needs Linux"),
    ],
)
def test_a_target_without_amx_is_told_what_it_lacks(target, reason):
    assert reason in ts.resolve(target).left_out["amx-gemm"]


@pytest.mark.parametrize(
    ("flags", "spec", "reason"),
    [
        ("", "dense:64x64x64:f16", "multiplies float16 by float16"),
        ("", "dense:64x64x64:bf16:f64", "sums in float64"),
        ("", "dense:64x64x64:i8:f32", "sums in float32"),
        ("", "dense:2x64x3:bf16", "nearly empty"),
        (" -mattr=-amx-bf16", "dense:64x64x64:bf16", "needs a CPU with amx-bf16"),
    ],
)
def test_a_product_that_it_cannot_do_is_declined_with_a_reason(flags, spec, reason):
    (family,) = ts.resolve(XEON + flags, only="amx-gemm").families
    (verdict,) = bind_family(family, load_workload(spec).func).verdicts
    assert reason in verdict.reason


@needs_no_amx
def test_the_host_is_declined_where_linux_has_no_tiles_to_give():
    assert "this machine's Linux" in AmxGemm().serves(Target("host", ts.resolve(XEON).target.attributes)).reason


@needs_no_amx
def test_a_library_on_a_machine_without_amx_raises_an_error():
    space = ts.resolve("llvm -mattr=+amx-tile,+amx-int8", only="amx-gemm")
    ((family, lowered),) = drawn(space, workload := load_workload("dense:16x16x64:i8"), 1)
    library = space.backend.build(lowered, family.context).load()
    with pytest.raises(RuntimeError, match="Linux refused the process its tile registers"):
        library["main"](*map(tvm.runtime.tensor, arguments_for(workload)))


@needs_amx
def test_a_process_that_linux_refuses_the_tiles_gets_an_error():
    script = """if True:
        import ctypes, numpy as np, tunespace as ts
        stack = ctypes.create_string_buffer(4096)  # a signal stack too small for the tiles
        assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
        kernel = ts.tune("dense:16x16x64:i8", only="amx-gemm", trials=0).kernel
        kernel(np.ones((16, 64), "i1"), np.ones((16, 64), "i1"), np.ones((16, 16), "i4"))
        """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, "Linux refused the process its tile registers" in done.stderr) == (1, True), done.stderr
