"""A program whose floats come from an index, and are scaled by a length that is known only when it runs."""

import torch

from tests.support.converted import unchecked
from tests.support.programs import Program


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
