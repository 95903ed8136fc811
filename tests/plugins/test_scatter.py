"""The rules `ordered-scatter` and `sorted-scatter`, with their CUDA run on the host, and the rule `cpu-scatter`."""

from types import SimpleNamespace

import numpy as np
import pytest

import tunespace as ts
from tests.conftest import require_torch
from tests.support.candidates import kernel_of
from tests.support.cuda_emulation import emulate
from tests.support.scatters import CASES, WHOLE_ROWS, scatter_of
from tests.support.streams import workloads_of
from tunespace.kit.streaming.algebra.values import Tensor
from tunespace.search.kinds import bind_family
from tunespace_simt_tiling.scatter.owned import ScatterConfig
from tunespace_simt_tiling.scatter.sorted import SortedConfig

torch = require_torch()


@pytest.fixture(scope="module")
def space():
    return ts.resolve("nvidia/nvidia-h100", only=["ordered-scatter", "sorted-scatter"])


@pytest.mark.parametrize("name", WHOLE_ROWS)
def test_it_gives_the_bits_of_a_serial_loop(tmp_path, space, name):
    workload, family, arguments, expected = scatter_of(name, space)
    config = ScatterConfig(family._match, space.target, threads=128, width=4, parts=4)
    tensors = [Tensor(f"parameter{n}", each.dtype, each.shape) for n, each in enumerate(workload.parameters)]
    sizes = {"blocks": config.blocks, "threads": config.threads, "cluster": 1, "shared_bytes": config.shared_bytes}
    kernel = SimpleNamespace(name="scatter", tensors=tensors, scalars=[], **sizes)
    (results,) = emulate(tmp_path, [[kernel]], arguments, source=config.source())
    np.testing.assert_array_equal(results[-1], expected)


@pytest.mark.parametrize("name", CASES)
def test_so_does_sorting_the_updates(tmp_path, space, name):
    workload, family, arguments, expected = scatter_of(name, space, "sorted-scatter")
    config = SortedConfig(family._match, space.target, threads=64, width=4, at_once=2)
    tensors = [Tensor(f"parameter{n}", each.dtype, each.shape) for n, each in enumerate(workload.parameters)]
    common = {"tensors": [Tensor("lists", "int32", (config.scratch_words,)), *tensors], "scalars": []}
    common |= {"threads": config.threads, "cluster": 1, "shared_bytes": 0}
    kernels = [SimpleNamespace(name=f"emulated_{run}", blocks=n, **common) for run, n in config.launches.items()]
    without_shared_memory = "template <class... A> void emulated_{0}(void*, A... others) {{ {0}(others...); }}"
    source = "\n".join([config.source(), *map(without_shared_memory.format, config.launches)])
    (results,) = emulate(tmp_path, [kernels], arguments, source=source)
    np.testing.assert_array_equal(results[-1], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", WHOLE_ROWS)
def test_so_does_every_setting_on_a_cpu(name, dtype):
    space = ts.resolve("host -num-cores 2", only="cpu-scatter")
    workload, family, arguments, expected = scatter_of(name, space, dtype=dtype)
    for index in range(family.size):
        arguments[-1][...] = np.nan
        kernel_of(space, workload, family.family, family.lower(family.draw(0, index).recipe))(*arguments)
        np.testing.assert_array_equal(arguments[-1], expected)


def test_a_destination_for_each_element_is_declined_by_the_rule_for_rows(space):
    shapes = (9, 5), ((4, 5), torch.int64), (4, 5)
    workloads = workloads_of(lambda x, at, new: x.scatter(0, at, new), *shapes)
    (workload,) = [each for each in workloads if "scatter" in each.name]
    assert "for each element" in bind_family(space.families[0], workload.func).verdicts[0].reason


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_index_that_is_expanded_along_the_row_moves_whole_rows(space, dtype):
    def gathered_sum(at, new):
        return new.new_zeros(90, 4, 5).scatter_add(0, at.view(-1, 1, 1).expand_as(new).long(), new)

    (workload,) = [each for each in workloads_of(gathered_sum, ((600,), dtype), (600, 4, 5)) if "scatter" in each.name]
    assert [each.shape for each in workload.parameters] == [(1, 600, 1), (1, 600, 20), (1, 90, 20)]
    assert all(bind_family(family, workload.func).size for family in space.families)
