"""Small programs with a symbolic batch and a symbolic length, which between them has every role that it can have."""

from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import nn

from tunespace.graph.ranges import carriers_of
from tunespace.graph.sources import load_model
from tunespace.kit.ops import NeedsFixedSize
from tunespace.measure.reference import build_reference
from tunespace.measure.runner import Runner
from tunespace.search.kinds import serves_ranges
from tunespace.search.knob_family import KnobFamily
from tunespace.search.range_lowering import lower_range

WIDTH, HEAD = 128, 64


class Program(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.linear, self.wide = body, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4096, bias=False)
        self.narrow, self.filter = nn.Linear(4096, 64, bias=False), nn.Conv1d(WIDTH, 64, 3, padding=1)
        self.angles = nn.Buffer(torch.randn(4096, HEAD))

    def forward(self, x, keep):
        return self.body(self, x, keep)


def heads(x):
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


def rotated(self, x, _):
    first, second = heads(x).chunk(2, -1)
    return heads(x) * self.angles[: x.shape[1]] + torch.cat([-second, first], -1)


def causal(_, x, __):
    shared = heads(x)[:, :1]
    return F.scaled_dot_product_attention(heads(x), shared, shared, is_causal=True, enable_gqa=True).transpose(1, 2)


BODIES = {
    "rows of a product": lambda self, x, _: F.gelu(self.linear(x)) + x,
    "a long sum of products": lambda self, x, _: self.narrow(self.wide(x)),
    "columns of a product": lambda _, x, __: x @ x.mT,
    "depth of a product": lambda _, x, __: x.mT @ x,
    "convolution": lambda self, x, _: self.filter(x.mT),
    "depthwise filter": lambda self, x, _: F.conv1d(
        x.mT, self.filter.weight[:1].transpose(0, 1), padding=1, groups=WIDTH
    ),
    "causal attention": causal,
    "attention of the last token": lambda _, x, __: F.scaled_dot_product_attention(heads(x[:, -1:]), *[heads(x)] * 2),
    "masked attention": lambda _, x, keep: F.scaled_dot_product_attention(*[heads(x)] * 3, keep[:, None, None]),
    "norm of each row": lambda _, x, __: F.layer_norm(x, (WIDTH,)),
    "softmax along the length": lambda _, x, __: x.mT.contiguous().softmax(-1),
    "softmax of contiguous rows": lambda _, __, keep: (3.0 * keep).softmax(-1),
    "mean along the length": lambda _, x, __: x.mean(1),
    "masked mean": lambda _, x, keep: (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True),
    "sum of everything": lambda _, x, __: x.float().square().sum(),
    "running sum": lambda _, x, __: x.float().cumsum(1),
    "rotary embedding": rotated,
    "transposition": lambda _, x, __: x.mT.contiguous(),
    "concatenation": lambda _, x, __: torch.cat([x[:, 1:], -x], 1),
    "last row": lambda _, x, __: F.rms_norm(x[:, -1], (WIDTH,)),
    "pooling": lambda _, x, __: F.avg_pool2d(x[:, None], 3, 1, 1),
}


def inputs_of(batch, length, dtype=torch.float32):
    generator = torch.Generator().manual_seed(length)
    keep = torch.rand(batch, length, generator=generator) < 0.8
    keep[:, 0] = True
    return torch.randn(batch, length, WIDTH, generator=generator).to(dtype), keep


def exported(name, dtype=torch.float32):
    """The module of one of `BODIES`, and its ExportedProgram."""
    torch.manual_seed(0)
    module = Program(BODIES[name]).to(dtype).eval()
    axes = {0: torch.export.Dim("b", max=64), 1: torch.export.Dim("n", min=3, max=4096)}
    program = torch.export.export(module, inputs_of(2, 7, dtype), dynamic_shapes=(axes, axes), strict=False)
    return module, program


def varied_settings(bound, count):
    """A family's best guess, and then the settings that bring in most values of its knobs that are not yet tried."""
    settings, chosen, tried = [knobs for _, knobs in bound.table.ranked], [], set()
    while len(chosen) < count and (fresh := [each for each in settings if not each.items() <= tried]):
        chosen.append(max(fresh, key=lambda each: len(each.items() - tried)))
        tried |= chosen[-1].items()
    return chosen


def ranges_of(name, space, batches, lengths, dtype):
    """Each function of a program, with the range that ends at the largest of the given sizes."""
    model = load_model(exported(name, dtype)[1], space, dims={"x.0": batches, "x.1": lengths})
    return [(function, function.variants[-1].ranges[0]) for function in model.functions if function.variants[-1].ranges]


def lowered_for(function, span, space, count, only=""):
    """Kernels for a range, from `count` settings of each family that takes the function, with their descriptions."""
    top, general = function.at(span.top, "top").func, function.within(span.sizes)
    for family in (family for family in space.families if serves_ranges(family) and only in family.name):
        bound = KnobFamily(family, top)
        for number, knobs in enumerate(varied_settings(bound, count)):
            with suppress(*(ValueError, NeedsFixedSize) if number else ()):  # only the best guess has to suit all sizes
                recipe = bound.candidate_for(knobs).recipe
                yield family, knobs, lower_range(family, recipe, top, general, [*carriers_of(span.sizes)])


def assert_serves_its_ranges(name, space, batches, lengths, count, dtype=torch.float32, only=""):
    """Compare such kernels with their function, run unscheduled at fixed sizes. Returns the families that had any."""
    families = set()
    with Runner(space.backend, space.context, 30) as runner:
        for function, span in ranges_of(name, space, batches, lengths, dtype):
            kernels = list(lowered_for(function, span, space, count, only))
            assert kernels or only, f"no family serves {function.label}{span}"
            binaries = [space.backend.build(lowered, family.context) for family, _, lowered in kernels]
            for values in [*span.ragged(), span.top] if kernels else ():
                workload = function.at(values, function.label)
                runner.load(workload, build_reference(workload, space.backend, space.target))
                for (family, knobs, _), binary in zip(kernels, binaries, strict=True):
                    failure = runner.check(binary, family.name, [values[x] for x in carriers_of(span.sizes).values()])
                    assert failure is None, f"{family.name} {knobs} at {list(values.values())}: {failure.reason}"
                    families.add(family.name)
    return families
