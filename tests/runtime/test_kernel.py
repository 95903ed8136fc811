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
