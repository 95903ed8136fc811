"""Draws and runs candidates in the test's own process, without a search around them."""

import json
import subprocess

from tests.support.values import arguments_for, assert_matches
from tunespace.runtime.kernel import Kernel
from tunespace.search.bound_family import Candidate
from tunespace.search.kinds import bind_family


def drawn(space, workload, count, seed=0):
    """For each family, up to `count` candidates that no postprocessor rejects: (family, lowered)."""
    for family in space.families:
        opened = bind_family(family, workload.func)
        assert not [x.reason for x in opened.verdicts if x.is_fault]
        stream = (opened.draw(seed, index) for index in range(min(opened.size, 50 * count)))
        for _, candidate in zip(range(count), (x for x in stream if isinstance(x, Candidate)), strict=False):
            yield family, opened.lower(candidate.recipe)


def kernel_of(space, workload, family, lowered):
    binary = space.backend.build(lowered, family.context)
    return Kernel(binary, workload.parameters, space.backend, space.target)


def first_guess(nvcc, folder, space, workload):
    """The PTX and the knobs of the first family's most promising setting."""
    family = bind_family(space.families[0], workload.func)
    recipe = family.draw(0, 0).recipe
    module = space.backend.generate(family.lower(recipe), space.target.tvm)
    (folder / "k.cu").write_text(module.imports[0].inspect_source())
    subprocess.run([nvcc, "--ptx", "-arch=sm_90", "k.cu"], cwd=folder, check=True)
    return (folder / "k.ptx").read_text(), json.loads(recipe).get("knobs")


def assert_computes(space, workload, family, lowered, reference, label="", tolerance=1e-4):
    """Build a lowered candidate, run it on random inputs, and compare its output with the reference's."""
    arguments = arguments_for(workload)
    kernel_of(space, workload, family, lowered)(*arguments)
    assert_matches(reference, arguments, f"{workload.name}, {family.name} {label}", tolerance)


def assert_setting_computes(space, workload, bound, knobs, reference, tolerance=1e-4):
    lowered = bound.lower(bound.candidate_for(knobs).recipe)
    assert_computes(space, workload, bound.family, lowered, reference, f"with {knobs}", tolerance)


def assert_drawn_compute(space, workload, reference, count):
    """Check up to `count` candidates of each family, and return the families that had any."""
    families = set()
    for index, (family, lowered) in enumerate(drawn(space, workload, count)):
        assert_computes(space, workload, family, lowered, reference, f"candidate {index}")
        families.add(family)
    return families
