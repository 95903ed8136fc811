import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm

import tunespace as ts


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    return ts.tune("matmul:64x64x64:f32", trials=1, db=tmp_path_factory.mktemp("store") / "store.db").kernel


def matrix(seed, offset=0):
    """`offset` elements past a 64-byte boundary."""
    raw = np.empty(64 * 64 + 32, np.float32)
    start = -raw.ctypes.data % 64 // 4 + offset
    view = raw[start : start + 64 * 64].reshape(64, 64)
    view[...] = np.random.default_rng(seed).standard_normal((64, 64))
    return view


@pytest.mark.parametrize("lay_out", [matrix, lambda x: matrix(x, 1), lambda x: matrix(x).T, lambda x: matrix(x)[::-1]])
def test_any_alignment_and_strides_give_the_same_values(kernel, lay_out):
    a, b, out = map(lay_out, range(3))
    kernel(a, b, out)
    np.testing.assert_allclose(out, a @ b, atol=1e-4)


def test_an_output_may_be_one_of_the_inputs(kernel):
    a, b = matrix(0), matrix(1)
    want = a @ b
    kernel(a, b, b)
    np.testing.assert_allclose(b, want, atol=1e-4)


def test_dlpack_tensors_and_read_only_inputs_work(kernel):
    a, b, out = matrix(0), matrix(1), tvm.runtime.empty((64, 64), "float32")
    a.flags.writeable = False
    kernel(a, tvm.runtime.tensor(b), out)
    np.testing.assert_allclose(out.numpy(), a @ b, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((matrix(0), matrix(1)), r"takes 3 arguments \(A, B, C\), not 2"),
        ((matrix(0).astype("d"), matrix(1), matrix(2)), "A must be float32 of shape .*, not float64"),
        ((matrix(0), matrix(1)[:8], matrix(2)), r"B must be .*\(64, 64\), not .*\(8, 64\)"),
        ((matrix(0), [[1.0]], matrix(2)), "B must be an array"),
        ((matrix(0), matrix(1), np.broadcast_to(np.float32(0), (64, 64))), "read-only"),
    ],
)
def test_a_wrong_argument_is_named(kernel, arguments, message):
    with pytest.raises(ts.TunespaceError, match=message):
        kernel(*arguments)


def test_torch_tensors_are_used_in_place_only_where_that_is_right(torch, kernel):
    a, b, out = (torch.from_numpy(matrix(seed)) for seed in range(3))
    want = a @ b
    for arguments in [(a, b, out), (torch.from_numpy(matrix(0, 1)), b, out.zero_().T), (a.requires_grad_(), b, b)]:
        kernel(*arguments)
        torch.testing.assert_close(arguments[2], want, atol=1e-4, rtol=0)
    with pytest.raises(ts.TunespaceError, match="B must be float32 of shape"):
        kernel(a, b.double(), out)


@pytest.mark.parametrize("swapped", range(3))
def test_an_argument_of_the_other_byte_order_gives_the_same_values(kernel, swapped):
    arguments = [matrix(seed) for seed in range(3)]
    arguments[swapped] = arguments[swapped].view(np.dtype("f4").newbyteorder())
    arguments[swapped][...] = matrix(swapped)
    kernel(*arguments)
    np.testing.assert_allclose(arguments[2], matrix(0) @ matrix(1), atol=1e-4)


PARALLEL_KERNEL = """
import os, signal, sys
sys.modules["torch"] = None
import numpy as np, tunespace as ts
from tests.support.candidates import drawn, kernel_of
from tunespace.workloads.sources import load_workload

signal.alarm(60)
space, workload = ts.resolve({"tag": "host", "num-cores": 2}, only="cpu-gemm"), load_workload("dense:256x256x256:f32")
kernel = kernel_of(space, workload, *next(drawn(space, workload, 1)))

def run():
    kernel(*(arguments := np.ones((3, 256, 256), "float32")))
    assert (arguments[2] == 256).all()
"""


def run_script(script):
    """In a process of its own, with none of TVM's variables set, because its thread pool reads them only once."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TVM_")}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment, cwd=Path(__file__).parents[2])


def test_a_parallel_kernel_runs_in_a_forked_process_and_in_its_child():
    run_script(
        PARALLEL_KERNEL
        + """
for generation in range(2):
    run()
    if child := os.fork():
        run()
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    signal.alarm(20)
run()
os._exit(0)
"""
    )


def test_every_thread_of_a_parallel_kernel_keeps_to_the_allowed_cpus():
    run_script(
        "import os; os.sched_setaffinity(0, allowed := {max(os.sched_getaffinity(0))})"
        + PARALLEL_KERNEL
        + """
run()
assert all(os.sched_getaffinity(int(thread)) == allowed for thread in os.listdir("/proc/self/task"))
"""
    )
