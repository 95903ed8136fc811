import re

import pytest

import tunespace as ts
from tunespace.kit import check_resources
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload


@pytest.fixture(scope="module")
def schedule():
    options = {"simt-shared": {"threads": [16], "run": [4], "repeats": [1], "k_tile": [16], "row_padding": 0}}
    (family,) = ts.resolve("nvidia/nvidia-h100", only="simt-shared", options=options).families
    opened = bind_family(family, load_workload("matmul:256x256x256:f32").func)
    return opened.lower(opened.draw(0, 0).recipe).mod


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ({"max_threads_per_block": 128}, "needs 256 threads in a block; the limit is 128"),
        ({"max_shared_memory_per_block": 8191}, "needs 8192 bytes of static shared memory; the limit is 8191"),
    ],
)
def test_the_limit_that_is_passed_is_named(schedule, limit, reason):
    target = ts.resolve({"tag": "nvidia/nvidia-h100", **limit}).target
    assert check_resources(schedule, target).reason == reason


def test_a_schedule_at_the_limit_passes(schedule):
    target = ts.resolve({"tag": "nvidia/nvidia-h100", "max_shared_memory_per_block": 8192}).target
    assert check_resources(schedule, target) is None


def test_prefetched_tiles_count_once_for_each_stage():
    def needed(depth):
        tile = {"warps": [1], "fragments": [1], "k_fragments": [1], "row_padding": 0, "prefetch": [depth]}
        target = {"tag": "nvidia/nvidia-h100", "max_shared_memory_per_block": 1}
        (family,) = ts.resolve(target, only="wmma-tiling", options={"wmma-tiling": tile}).families
        return int(
            re.search(r"\d+", bind_family(family, load_workload("dense:16x16x256:f16").func).draw(0, 0).reason)[0]
        )

    assert [needed(1), needed(3)] == [1024 + 2 * 1024, 1024 + 4 * 1024]
