import pytest

import tunespace as ts
from tests.conftest import lacking
from tests.support.candidates import assert_setting_computes
from tests.support.specs import reference_for
from tunespace.api import Declined
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload
from tunespace_cutlass.headers import find_headers

CASES = [
    ("dense:200x136x512:f16+bias+gelu", "sm80", {}),
    ("matmul:201x137x73:bf16:ta=1+silu", "sm80", {}),
    ("matmul:70x66x1024:f16+bias+residual", "sm80", {"split_k": 4}),
    ("batch_matmul:3x70x72x40:f16+residual+relu", "sm80", {}),
    ("dense:200x136x516:i8+bias", "sm80", {}),
    ("dense:200x136x512:f16+bias", "sm75", {}),
    ("matmul:201x137x73:f32+bias", "simt", {}),
    ("matmul:200x136x512:f32", "3xtf32", {}),
    ("dense:200x136x512:bf16+bias+gelu", "sm90", {}),
    ("batch_matmul:3x72x136x64:f16+residual", "sm90", {}),
    ("dense:72x136x1024:f16", "sm90", {"split_k": 2}),
    ("dense:200x136x512:i8", "sm90", {}),
    ("conv2d:2x15x14x64x40x3x3:f16+bias+relu", "sm80", {}),
    ("conv2d:2x15x14x3x64x7x7:f16:stride=2", "sm80", {"channels": 0}),
    ("conv2d:2x15x14x3x64x7x7:f16:stride=2", "sm80", {"channels": 4, "folded": 0}),
    ("conv2d:2x15x14x3x64x7x7:f16:stride=2", "sm80", {"folded": 1}),
    ("conv2d:2x15x14x16x40x3x3:f16+bias", "sm80", {"folded": 1}),
    ("conv2d:1x7x7x256x64x3x3:f16+residual", "sm80", {"split_k": 2}),
    ("conv2d:2x15x14x32x40x3x3:i8", "sm80", {}),
    ("conv2d_transpose:2x7x6x64x40x3x3:f16:stride=2:extra=1+bias", "sm80", {}),
    ("conv2d_transpose:2x7x6x10x3x4x4:f32:stride=2:pad=1", "3xtf32", {}),
    ("conv2d_wgrad:4x15x14x24x40x3x3:f16:stride=2", "sm80", {"split_k": 2}),
    ("conv2d_wgrad:4x15x14x3x10x3x3:f32", "simt", {}),
]


@pytest.mark.parametrize(("spec", "math", "wanted"), CASES, ids=str)
def test_each_operator_gives_the_right_values(gpu, spec, math, wanted):
    if isinstance(headers := find_headers(), Declined):
        lacking(f"CUTLASS ({headers.reason})")
    if math == "sm90" and gpu.target.sm != 90:
        pytest.skip("needs a Hopper GPU")
    options = {"use_3xtf32": math == "3xtf32", "sm": 75 if math == "sm75" else None}
    space, workload = ts.resolve("cuda", only="cutlass", options={"cutlass": options}), load_workload(spec)
    family, wanted = bind_family(space.families[0], workload.func), {"split_k": 1, **wanted}
    knobs = next(x for _, x in family.table.ranked if x["template"].startswith(math) and wanted.items() <= x.items())
    for _ in range(2):  # a second library with the same kernel has to set it up again
        assert_setting_computes(space, workload, family, knobs, reference_for(spec))
