"""The rule `merge-sort`, with its CUDA run on the host."""

from types import SimpleNamespace

import numpy as np
import pytest

import tunespace as ts
from tests.support.cuda_emulation import emulate
from tests.support.sorts import CASES, sort_of
from tunespace.kit.streaming.algebra.values import Tensor
from tunespace_simt_tiling.sort.rule import SortConfig


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_stable_order(tmp_path, name):
    space = ts.resolve("nvidia/nvidia-h100", only="merge-sort")
    workload, family, arguments, expected = sort_of(name, space)
    config = SortConfig(family._match, space.target, threads=96, tile=512)
    tensors = [Tensor(f"parameter{n}", each.dtype, each.shape) for n, each in enumerate(workload.parameters)]
    common = {"tensors": [*tensors, Tensor("runs", "uint64", (config.scratch_words,))], "scalars": []}
    common |= {"threads": config.threads, "cluster": 1, "shared_bytes": config.shared_bytes}
    kernels = [SimpleNamespace(name=launch, blocks=count, **common) for launch, count in config.launches.items()]
    (results,) = emulate(tmp_path, [kernels], arguments, source=config.source())
    np.testing.assert_array_equal(results[-1], expected)
