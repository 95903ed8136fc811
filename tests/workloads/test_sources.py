import pytest

import tunespace as ts
from tests.support import cases
from tunespace.workloads.sources import load_workload, load_workloads

SCRIPT = """
from tvm import IRModule
from tvm.script import tirx as T

@T.prim_func(s_tir=True)
def double(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    for i in range(8):
        with T.sblock("y"):
            v = T.axis.spatial(8, i)
            y[v] = y[v] + x[v] * T.float32(2)

both = IRModule({"p": double, "q": double})
number = 3
def make(): return double
def broken(): return 1 / 0
"""


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "é kernels.py"
    path.write_text(SCRIPT.replace("\n", "\r\n"), "utf-8-sig", newline="")
    return path


@pytest.mark.parametrize(
    ("spec", "dtypes"),
    [
        ("matmul:4x6x8:f16", ["float16", "float16", "float16"]),
        ("matmul:4x6x8:f16:f32:f32", ["float16", "float16", "float32"]),
        ("matmul:4x6x8:i8", ["int8", "int8", "int32"]),
        ("matmul:4x6x8:u8i8", ["uint8", "int8", "int32"]),
    ],
)
def test_dtypes_default_as_documented(spec, dtypes):
    parameters = load_workload(spec).parameters
    assert [x.dtype for x in parameters] == dtypes
    assert [x.shape for x in parameters] == [(4, 8), (8, 6), (4, 6)]


@pytest.mark.parametrize("spec", ["MatMul:4X6X8:F16", " matmul : 4 x 6 x 8 : half", "gemm:4x6x8:fp16"])
def test_specs_take_the_spellings_that_people_type(spec):
    assert load_workload(spec).name == "matmul:4x6x8:f16"


def test_a_file_gives_a_function_a_maker_or_a_module(script):
    direct, made = load_workload(f"{script}:double"), load_workload(f"{script}:make")
    assert direct.fingerprint == made.fingerprint
    assert [(x.is_read, x.is_written) for x in direct.parameters] == [(True, False), (True, True)]
    assert [x.name for x in load_workloads(f"{script}:both")] == ["both.p", "both.q"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("matmull:4x4x4:f32", 'did you mean "matmul"'),
        ("matmul:4x4:f32", "write matmul:MxNxK:DTYPE"),
        ("softmax:0x4:f32", "positive whole numbers"),
        ("matmul:4x4x4", "needs a DTYPE"),
        ("matmul:4x4x4:f17", "unknown dtype"),
        ("matmul:4x4x4:f32+rulu", 'did you mean "relu"'),
        ("conv2d:1x4x4x4x4x3x3:f32:strid=2", 'did you mean "stride"'),
        ("matmul:99999x99999x4:f32", "the range is 1 to 2147483647"),
        ("missing.py:f", "No such file"),
        ("{script}:doubel", 'did you mean "double"'),
        ("{script}:number", "gives a int"),
        ("{script}:broken", "at line 15: ZeroDivisionError"),
        (f"{cases.__file__}:symbolic_rows", r"symbolic dimensions \(rows\)"),
    ],
)
def test_a_bad_workload_names_the_cause(script, given, message):
    with pytest.raises(ts.TunespaceError, match=message):
        load_workload(given.format(script=script))
