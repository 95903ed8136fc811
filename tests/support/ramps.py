"""A program whose floats come from an index, and are scaled by a length that is known only when it runs."""

import torch
from tvm import s_tir, te

import tunespace as ts
from tests.support.converted import unchecked
from tests.support.programs import Program
from tunespace.api import Lowered


def ramps(x):
    """Each ramp is used twice, so that TVM binds it to a variable."""
    length = x.shape[0]
    at = torch.arange(length, device=x.device).to(x.dtype)
    share, angle, turned = at / (length - 1), at * (length + 3), (1 - length) * (at + 0.5)
    return x + share - share.floor(), x + angle.sin() * angle.cos(), x + turned.abs() + turned.floor()


def assert_ramps_agree(folder, dtype, target="host", device="cpu"):
    example, dynamic = torch.zeros(8, dtype=dtype, device=device), {0: torch.export.Dim.DYNAMIC}
    model = unchecked(torch.export.export(Program(ramps), (example,), dynamic_shapes=((dynamic,),)), folder, target)
    for length in (2, 37):
        x = torch.randn(length, dtype=dtype, generator=torch.Generator().manual_seed(length))
        torch.testing.assert_close([result.cpu() for result in model(x.to(device))], list(ramps(x)))


def assert_a_kernel_computes_a_ramp(dtype, target="host", device="cpu"):
    """The ramp is computed in `dtype` itself, which a model's 16-bit arithmetic is not. Every value is exact."""
    scale, space = te.var("scale", "int32"), ts.resolve(target)

    def squared(i):
        share = i.astype(dtype) / scale.astype(dtype)
        return share * share + share

    sch = s_tir.Schedule(te.create_prim_func([scale, te.compute((16,), squared, "y")]))
    if space.target.is_gpu:
        sch.bind(*sch.get_loops(sch.get_sblock("y")), "threadIdx.x")
    result = torch.empty(16, dtype=getattr(torch, dtype), device=device)
    space.backend.generate(Lowered(sch.mod), space.target.tvm)["main"](-4, result)
    assert result.tolist() == [i * i / 16 - i / 4 for i in range(16)]
