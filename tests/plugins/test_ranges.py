"""Each first-party rule that serves ranges, at ragged sizes. Those for a GPU are compiled, or run on the host."""

from dataclasses import replace

import pytest

import tunespace as ts
from tests.conftest import require_torch
from tests.support import streams
from tests.support.breadth import some_in_ci
from tests.support.cuda_emulation import emulate
from tunespace.graph.ranges import carriers_of
from tunespace.kit.streaming.rule import kernels_for

torch = require_torch()

from tests.support import ranged  # noqa: E402

SIZES = {"short": (1, [16, 32]), "long": ([1, 3], [64, 96])}
CASES = [(name, sizes) for name in ranged.BODIES for sizes in SIZES]
STREAMED = [case for case in CASES if not any(word in case[0] for word in ("product", "attention", "convolution"))]


def in_ci(cases, *chosen):
    """The cases as parameters. All but the chosen ones are marked `exhaustive`."""
    return [*chosen, *some_in_ci([case for case in cases if case not in chosen], every=1, first=1)]


@pytest.mark.parametrize(("name", "sizes"), in_ci(CASES, ("causal attention", "short"), ("masked mean", "short")))
def test_the_cpus_kernels_are_right_across_a_range(name, sizes):
    assert ranged.assert_serves_its_ranges(name, ts.resolve("host"), *SIZES[sizes], count=1 if sizes == "short" else 3)


@pytest.mark.parametrize(("name", "sizes"), in_ci(STREAMED, ("softmax along the length", "short")))
def test_streamed_kernels_are_right_across_a_range(tmp_path, name, sizes):
    space = ts.resolve("nvidia/nvidia-h100")
    for function, span in ranged.ranges_of(name, space, *SIZES[sizes], torch.float16):
        family = streams.family_for(function.at(span.top, "top"))
        match = family.family.anchor.match(function.within(span.sizes), space.context)
        settings = streams.settings_of(family, 1 if sizes == "short" else 5)
        variants = [kernels_for(match, knobs, space.target) for knobs in settings]
        for values in span.ragged()[: 1 if sizes == "short" else None]:
            carriers = carriers_of(span.sizes).items()
            readers = "".join(f"int {size.name}_value() {{ return {values[each]}; }}\n" for size, each in carriers)
            (first, *others), *rest = variants
            arguments, expected = streams.expected_for(function.at(values, "one size"))
            defined = [[replace(first, source=readers + first.source), *others], *rest]
            for knobs, got in zip(settings, emulate(tmp_path, defined, arguments), strict=True):
                streams.assert_same(got, expected, f"{knobs} at {values}")


@pytest.mark.parametrize(("name", "sizes"), some_in_ci(CASES, every=1, first=1))
def test_the_gpus_kernels_compile_for_a_range(nvcc, name, sizes):
    space = ts.resolve("nvidia/nvidia-h100")
    for function, span in ranged.ranges_of(name, space, *SIZES[sizes], torch.float16):
        kernels = list(ranged.lowered_for(function, span, space, 2))
        assert kernels
        for _, _, kernel in kernels:  # a size may reach a kernel through its tensor maps alone
            assert "run_time_size" in kernel.mod.script()
            assert "__global__" in space.backend.build(kernel, space.context).source
