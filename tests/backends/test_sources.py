"""External sources on a back end that links with a C compiler, and the digest of what is built."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import tvm
from tvm import te, tirx

import tunespace as ts
from tests.support.candidates import drawn
from tests.support.plugins import add_one
from tunespace import api, kit
from tunespace.workloads.sources import load_workload

PLUS_ONE = "float plus_one(float x) { return x + ONE; }"


def calling(*sources):
    @dataclass(frozen=True)
    class Calling(api.KernelRule):
        def match(self, func, context):
            return kit.ir.shape_of(func.params[0])

        def knobs(self, shape, context):
            return api.KnobSpace({"only": (1,)})

        def lower(self, shape, knobs, context):
            x = te.placeholder(shape, "float32")
            y = te.compute(shape, lambda i: tirx.call_extern("float32", "plus_one", x[i]))
            return api.Lowered(tvm.IRModule({"main": te.create_prim_func([x, y])}), sources=sources)

    return ts.resolve(components=[Calling("calling")], only="calling")


def test_a_source_is_linked_into_candidates_and_once_into_an_export(db, tmp_path):
    space = calling(api.ExternalSource(PLUS_ONE, ("-DONE=1",)))
    module = tvm.IRModule(
        {"small": add_one(2000).without_attr("global_symbol"), "large": add_one(4000).without_attr("global_symbol")}
    )
    ts.tune_model(module, space, db=db, jobs=1)
    assert ts.export(module, tmp_path / "both.so", space, db=db, require_tuned=True).undefined == []
    tvm.runtime.load_module(str(tmp_path / "both.so"))["small"](
        tvm.runtime.tensor(np.arange(2000, dtype="f4")), out := tvm.runtime.empty((2000,), "float32")
    )
    assert out.numpy().tolist() == list(range(1, 2001))


def test_an_export_names_its_undefined_symbols(db, tmp_path):
    space = calling()  # a guess for another machine, since nothing here could run it
    other = ts.resolve("llvm -mtriple=aarch64-linux-gnu", components=space.owners["calling"].components, only="calling")
    if not other.backend.linker(other.target):
        pytest.skip("needs aarch64-linux-gnu-gcc")
    with pytest.warns(UserWarning, match="undefined symbols: plus_one;"):
        assert ts.export(add_one(2000), tmp_path / "board.so", other, db=db).undefined == ["plus_one"]


def test_check_names_them_without_running():
    with pytest.warns(UserWarning, match="family local calls what nothing defines: plus_one"):
        ts.check(add_one(), calling(), jobs=1)


def test_an_edited_header_is_compiled_again_and_is_other_code(db, tmp_path):
    (tmp_path / "include").mkdir()
    space = calling(api.ExternalSource('#include "one.h"\n' + PLUS_ONE, includes=(tmp_path / "include",)))
    (tmp_path / "include" / "one.h").write_text("#define ONE 2")
    with pytest.raises(ts.NoValidSchedule, match="wrong"):
        ts.tune(add_one(), space, db=db, jobs=1)
    (tmp_path / "include" / "one.h").write_text("#define ONE 1")
    assert ts.tune(add_one(), space, db=db, jobs=1).seconds > 0


def test_the_compilers_whole_output_is_kept_with_the_failure(db, tmp_path):
    space = calling(api.ExternalSource(PLUS_ONE))
    with pytest.raises(ts.NoValidSchedule, match=r"error: 'ONE' undeclared.*such as candidate (\w+)") as raised:
        ts.tune(add_one(), space, db=db, jobs=1)
    shown = ts.candidate(str(raised.value).split()[-1], target=space, db=db, output=tmp_path / "folder")
    assert "return x + ONE" in shown.stored[0].details == shown.now.details
    assert (shown.trace, PLUS_ONE in shown.source, "plus_one" in shown.script) == ("only = 1", True, True)
    assert "undeclared" in (tmp_path / "folder" / "failure.txt").read_text()


def test_a_candidates_folder_runs_without_tunespace(db, tmp_path):
    result = ts.tune("dense:8x16x8:bf16", trials=1, db=db, jobs=1)
    for _ in range(2):  # the second replaces the first
        shown = ts.candidate(result.candidate[:6], db=db, run=True, output=tmp_path / "folder")
    assert (shown.now.kind, shown.now.code, shown.source) == ("ok", shown.stored[0].code, result.source)
    assert "tunespace" not in (script := tmp_path / "folder" / "run.py").read_text()
    assert f"3 calls of candidate {result.candidate}" in subprocess.check_output(
        [sys.executable, script, "3"], text=True
    )
    with pytest.raises(ts.TunespaceError, match="holds other files"):
        ts.candidate(result.candidate, db=db, output=tmp_path)


def test_equal_code_has_one_digest():
    space = ts.resolve(only="cpu-microkernel")
    first, second = (lowered for _, lowered in drawn(space, load_workload("dense:64x64x64:f32"), 2))
    assert len({space.backend.build(lowered, space.context).digest for lowered in (first, second, first)}) == 2
