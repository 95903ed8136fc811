import pytest

import tunespace as ts
from tests.support.candidates import drawn
from tests.support.specs import reference_for
from tests.support.values import arguments_for, assert_matches
from tunespace.workloads.sources import load_workload

TARGET, SPEC = "riscv/qemu-rv64gcv", "dense:13x40x18:f32+bias+gelu"


@pytest.fixture(autouse=True)
def toolchain(example, tool):
    tool("qemu-riscv64"), tool("riscv64-linux-gnu-gcc"), example("riscv_vector")


def test_it_compiles_to_vector_instructions():
    space = ts.resolve(TARGET, only="riscv_vector")
    ((family, lowered),) = drawn(space, load_workload(SPEC), 1)
    assert "vfmacc.vf" in space.backend.compile(lowered, family.context).inspect_source("asm")


def test_it_tunes_under_qemu_and_exports_a_library_for_the_board(db, tmp_path):
    result = ts.tune(SPEC, TARGET, only="riscv_vector", trials=2, db=db)
    result.kernel(*(arguments := arguments_for(load_workload(SPEC))))
    assert_matches(reference_for(SPEC), arguments)
    exported = ts.export(SPEC, tmp_path / "board.so", TARGET, db=db, require_tuned=True)
    assert exported.path.read_bytes()[18] == 243  # ELF's number for RISC-V
    assert (exported.seconds, exported.undefined) == (None, [])
