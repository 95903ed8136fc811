"""8-bit products on CPUs: by the shared tensorization from an instruction's description, and by the kernel rules."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from tvm import te
from tvm_ffi import libinfo

import tunespace as ts
from tests.support.candidates import assert_drawn_compute, drawn
from tests.support.extremes import with_extremes
from tests.support.specs import reference_for
from tests.support.values import arguments_for, assert_matches
from tunespace.runtime.kernel import Kernel
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload

ARM = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"
VNNI_SPECS = ["dense:32x64x64:u8i8", "matmul:13x37x10:u8i8+bias+relu", "conv2d:1x7x7x6x20x3x3:u8i8"]


@pytest.mark.parametrize("spec", VNNI_SPECS)
def test_vnni_compiles_to_its_instruction(spec):
    space = ts.resolve("llvm -mtriple=x86_64-linux-gnu -mcpu=cascadelake", only="cpu-dot-product")
    ((_, lowered),) = drawn(space, load_workload(spec), 1)
    assert "vpdpbusd" in space.backend.generate(lowered, space.target.tvm).inspect_source("asm")


@pytest.mark.parametrize("spec", VNNI_SPECS)
def test_vnni_is_exact_over_the_full_range(spec):
    if not ts.resolve("host").target.has_feature("avx512vnni"):
        pytest.skip("needs a processor with AVX-512 VNNI")
    space, workload = ts.resolve("host", only="cpu-dot-product"), load_workload(spec)
    assert assert_drawn_compute(space, workload, reference_for(spec), 3)


@pytest.mark.parametrize(
    ("dtype", "instruction", "sizes"), [("i8", "sdot", (32, 48, 64)), ("u8", "udot", (13, 27, 10))]
)
def test_arm_dot_products_are_exact_under_qemu(tool, tmp_path, dtype, instruction, sizes):
    gcc, qemu = tool("aarch64-linux-gnu-gcc"), tool("qemu-aarch64")
    space = ts.resolve(ARM, only="cpu-dot-product")
    workload = load_workload(f"dense:{'x'.join(map(str, sizes))}:{dtype}")
    a, b, c = arguments_for(workload)
    candidates = list(drawn(space, workload, 2))
    assert len(candidates) == 2
    for _, lowered in candidates:
        module = space.backend.generate(lowered, space.target.tvm)
        assert instruction in module.inspect_source("asm")
        module.write_to_file(str(tmp_path / "kernel.o"))
        includes = [f"-I{x}" for x in (libinfo.find_include_path(), libinfo.find_dlpack_include_path())]
        main = Path(__file__).parents[1] / "support" / "arm_main.c"
        subprocess.run([gcc, "-static", *includes, main, "kernel.o", "-o", "program"], cwd=tmp_path, check=True)
        command = [qemu, "-cpu", "max", "program", *map(str, sizes), *[str(int(dtype == "u8"))] * 2]
        done = subprocess.run(command, cwd=tmp_path, input=a.tobytes() + b.tobytes(), capture_output=True, check=True)
        assert_matches(lambda a, b: a @ b.T, [a, b, np.frombuffer(done.stdout, np.int32).reshape(c.shape)])


def test_a_cpu_without_them_is_told_what_it_lacks():
    reason = ts.resolve("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell").left_out["cpu-dot-product"]
    assert "needs a CPU with avx512vnni" in reason


def x86(cpu, **choices):
    return ts.resolve(f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu} -num-cores 2", **choices)


def assert_exact(cpu, rule, given, instruction, reference=None, **wanted):
    """Check the instruction of the most promising setting that has the `wanted` knobs, and its values if it can run."""
    space = x86(cpu, only=rule, options={rule: {"depths": [wanted["depth"]]}} if "depth" in wanted else {})
    bound = bind_family(space.families[0], (workload := load_workload(given)).func)
    knobs = next(knobs for _, knobs in bound.table.ranked if wanted.items() <= knobs.items())
    lowered = bound.lower(bound.candidate_for(knobs).recipe)
    module = space.backend.compile(lowered, bound.family.context)
    assert instruction in module.inspect_source("asm")
    if not space.backend.device_name(space.target):
        pytest.skip(f"checked the instruction; the values need a processor like {cpu}")
    kernel = Kernel(space.backend.package(module, space.target), workload.parameters, space.backend, space.target)
    kernel(*(arguments := with_extremes(arguments_for(workload))))
    assert_matches(reference or reference_for(given), arguments, str(knobs))


# One for each signedness. Between them they pad, transpose, and end K inside a word and N inside a vector.
PRODUCTS = [
    "dense:9x37x95:i8+bias+relu",
    "matmul:7x40x96:u8:ta=1",
    "batch_matmul:2x5x33x96:u8i8:tb=1",
    "conv2d:1x5x6x7x35x3x3:i8u8",
]


@pytest.mark.parametrize("spec", [*PRODUCTS, "conv2d:1x5x5x32x33x3x3:u8:stride=2"])
@pytest.mark.parametrize(
    ("cpu", "rule", "instruction", "knobs"),
    [
        ("haswell", "cpu-gemm", "vpmaddwd", {"rows": 2, "vectors": 2, "depth": 12}),
        ("haswell", "cpu-byte-gemm", "vpmaddubsw", {"vectors": 2, "depth": 16, "splits": 2, "share": False}),
        ("cascadelake", "cpu-gemm", "vpdpbusd", {"rows": 2, "vectors": 2, "depth": 6}),
    ],
)
def test_the_kernel_rules_are_exact_in_every_signedness(cpu, rule, instruction, knobs, spec):
    assert_exact(cpu, rule, spec, instruction, **knobs)


@pytest.mark.parametrize(
    ("spec", "depth"),
    [
        ("conv2d:2x5x6x32x33x3x3:i8+bias+relu", 12),
        ("conv2d:1x9x7x12x16x3x3:u8:stride=2", 9),
        ("conv2d:1x6x6x8x17x5x2:i8u8:pad=0", 2),
        ("conv2d:1x7x8x48x16x3x1:u8i8", 12),
    ],
)
def test_windows_that_share_their_prepared_words_are_exact(spec, depth):
    assert_exact("haswell", "cpu-byte-gemm", spec, "vpmaddubsw", vectors=2, depth=depth, splits=2, share=True)


def test_shared_words_are_exact_for_a_window_that_is_dilated_reversed_and_offset():
    x, w = te.placeholder((20, 16), "uint8"), te.placeholder((3, 16, 16), "int8")
    tap, channel = te.reduce_axis((0, 3)), te.reduce_axis((0, 16))

    def element(i, j):
        return te.sum(x[i + 5 - 2 * tap, channel].astype("int32") * w[tap, channel, j].astype("int32"), [tap, channel])

    def reference(x, w):
        return sum(x[5 - 2 * tap : 19 - 2 * tap] @ w[tap] for tap in range(3))

    func = te.create_prim_func([x, w, te.compute((14, 16), element)])
    assert_exact("haswell", "cpu-byte-gemm", func, "vpmaddubsw", reference, depth=4, share=True)


@pytest.mark.parametrize(("cpu", "instruction"), [("skylake-avx512", "vpmaddwd"), ("alderlake", "vpdpbusd")])
def test_the_other_vector_widths_are_exact(cpu, instruction):
    assert_exact(cpu, "cpu-gemm", PRODUCTS[0], instruction, rows=2, vectors=1)


@pytest.mark.parametrize("spec", ["dense:1x19x77:u8i8", "dense:3x7x64:i8u8+bias"])
def test_a_few_rows_are_exact_without_packing(spec):
    assert_exact("haswell", "cpu-gemv", spec, "vpmaddwd")


@pytest.mark.parametrize(
    ("cpu", "spec", "reason"),
    [
        ("nehalem", "dense:8x32x32:i8", "AVX2"),
        ("haswell", "dense:8x32x32:i16", "multiplies int16 by int16"),
        ("haswell", "dense:8x32x32:i8:i16", "sums in int16"),
    ],
)
def test_other_integer_products_are_declined_with_a_reason(cpu, spec, reason):
    (verdict,) = bind_family(x86(cpu, only="cpu-gemm").families[0], load_workload(spec).func).verdicts
    assert reason in verdict.reason
