"""The shared tensorization on CPUs, driven by nothing but each instruction's description."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from tvm_ffi import libinfo

import tunespace as ts
from tests.support.candidates import assert_drawn_compute, drawn
from tests.support.specs import reference_for
from tests.support.values import arguments_for, assert_matches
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
