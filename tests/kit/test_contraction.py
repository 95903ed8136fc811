import pytest
from tvm import te

from tests.support.cases import CASES
from tunespace.api import Declined
from tunespace.kit import find_contraction, ir
from tunespace.workloads.sources import load_workload


def analyse(workload):
    func = load_workload(workload).func
    return find_contraction(next(x for x in ir.blocks_of(func) if x.init is not None))


@pytest.mark.parametrize(
    ("workload", "extents", "transposed"),
    [
        ("matmul:6x10x14:f32", (1, 6, 10, 14), (False, False)),
        ("dense:6x10x14:f32", (1, 6, 10, 14), (False, True)),
        ("batch_matmul:3x6x10x14:f16:ta=1", (3, 6, 10, 14), (True, False)),
        ("conv2d:2x8x8x3x16x3x3:f16:stride=2", (1, 32, 16, 27), (False, False)),
        (CASES["broadcast_batch"].make(), (1, 384, 64, 64), (False, True)),
        (CASES["conv_nchw"].make(), (1, 256, 64, 288), (True, True)),
    ],
)
def test_roles_and_layouts_come_from_the_indices(workload, extents, transposed):
    con = analyse(workload)
    assert con.extents == extents
    assert (con.a_transposed, con.b_transposed) == transposed


@pytest.mark.parametrize(
    ("reduce", "reason"),
    [
        (lambda a, b, i, j, k: te.max(a[i, k] * b[k, j], axis=k), "not a sum"),
        (lambda a, b, i, j, k: te.sum(a[i, k] + b[k, j], axis=k), "does not sum products"),
        (lambda a, b, i, j, k: te.sum(a[i, k] * b[0, j], axis=k), "none of batch, M, N and K"),
    ],
)
def test_other_reductions_are_declined_with_the_reason(reduce, reason):
    a, b, k = te.placeholder((8, 8)), te.placeholder((8, 8)), te.reduce_axis((0, 8))
    declined = analyse(te.create_prim_func([a, b, te.compute((8, 8), lambda i, j: reduce(a, b, i, j, k))]))
    assert isinstance(declined, Declined)
    assert reason in declined.reason
