from tunespace.testing import check_plugin


def test_conforms():
    workloads = ["matmul:64x64x96:f32", "dense:21x40x33:f32+bias+relu"]
    assert check_plugin("matrix_npu", workloads, "matrix-npu/npu").checked
