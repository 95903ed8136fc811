"""The rules `vector-moves`, `streamed-rows` and `depthwise`, with their CUDA run on the host."""

import re

import numpy as np
import pytest
from tvm import te, tirx, topi
from tvm.s_tir.meta_schedule.testing.te_workload import create_te_workload
from tvm.script import tirx as T

import tunespace as ts
from tests.conftest import require_torch
from tests.support import streams
from tests.support.candidates import first_guess
from tests.support.cuda_emulation import emulate
from tests.support.random_streams import random_workload
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload

F = require_torch().nn.functional

_IN_CI = ("ragged broadcast", "max pool", "running sum", "last channels depthwise")


def rarely(value):
    return pytest.param(value, marks=[pytest.mark.slow, pytest.mark.exhaustive])


def assert_settings_are_right(folder, workload, family, settings, change=None):
    arguments, expected = streams.expected_for(workload, change)
    results = emulate(folder, [streams.kernels_of(family, knobs) for knobs in settings], arguments)
    for knobs, got in zip(settings, results, strict=True):
        streams.assert_same(got, expected, str(knobs))


def assert_right(folder, workload, count, seed=0, change=None):
    family = streams.family_for(workload)
    assert_settings_are_right(folder, workload, family, streams.settings_of(family, count, seed), change)
    return family


def first_kernels(family):
    return streams.kernels_of(family, family.table.ranked[0][1])


@pytest.mark.parametrize("name", [name if name in _IN_CI else rarely(name) for name in streams.PROGRAMS])
def test_programs(tmp_path, name):
    for workload in streams.workloads_of(*streams.PROGRAMS[name]):
        assert_right(tmp_path, workload, 5)


@pytest.mark.parametrize("seed", [*range(4), *map(rarely, range(4, 200))])
def test_random_functions(tmp_path, seed):
    assert_right(tmp_path, random_workload(seed), 5, seed)


@pytest.mark.parametrize("name", ["resize", *map(rarely, ["resize by three", "pixel shuffle", "pixel unshuffle"])])
def test_tiles_that_hold_short_axes_whole(tmp_path, name):
    (workload,) = streams.workloads_of(*streams.PROGRAMS[name])
    family = streams.family_for(workload)
    by_tile = {knobs["tile"]: knobs for _, knobs in family.table.ranked if knobs["tile"].count("=") > 2}
    settings = list(by_tile.values())[:: max(1, len(by_tile) // 4)]
    assert settings
    assert_settings_are_right(tmp_path, workload, family, settings)


def test_a_pixel_shuffle_from_channels_last_moves_in_128_bits():
    (workload,) = streams.workloads_of(lambda x: F.pixel_shuffle(x.permute(0, 3, 1, 2), 2), (8, 64, 64, 128))
    (kernel,) = first_kernels(streams.family_for(workload))
    assert set(re.findall(r"= load_vector<(\d+)", kernel.source.rpartition("stream0")[2])) == {"8"}


def with_special_rows(arguments):
    rows = arguments[0].reshape(5, -1)
    rows[0, -3], rows[1, 5], rows[2], rows[3, :-2] = np.nan, np.inf, -np.inf, -np.inf


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.logsumexp(-1),
        *map(rarely, [lambda x: x.softmax(-1), lambda x: x.amax(-1), lambda x: x.amin(-1), lambda x: x.argmax(-1)]),
        *map(rarely, [lambda x: x.cummax(-1).values, lambda x: x.float().logcumsumexp(-1)]),
    ],
)
def test_nan_and_infinity_come_out_as_they_do_in_order(tmp_path, function):
    for workload in streams.workloads_of(function, (5, 3001)):
        is_float = "float" in workload.parameters[0].dtype and workload.parameters[0].elements > 5
        assert_right(tmp_path, workload, 7, change=with_special_rows if is_float else None)


@T.prim_func(s_tir=True)
def three_outputs(
    x: T.Buffer((11, 203), "float32"),
    scale: T.float32,
    scaled: T.Buffer((11, 203), "float32"),
    peak: T.Buffer((11,), "float32"),
    wider: T.Buffer((210, 11), "float32"),
):
    for i, j in T.grid(11, 203):
        with T.sblock("scaled"):
            row, column = T.axis.remap("SS", [i, j])
            scaled[row, column] = x[row, column] * scale
    for i, j in T.grid(11, 203):
        with T.sblock("peak"):
            row, column = T.axis.remap("SR", [i, j])
            with T.init():
                peak[row] = T.float32(0)
            peak[row] = T.max(peak[row], scaled[row, column])
    for i, j in T.grid(11, 203):
        with T.sblock("wider"):
            row, column = T.axis.remap("SS", [i, j])
            wider[column + 5, row] = scaled[row, column] - peak[row]


def test_outputs_of_several_shapes_share_a_launch_and_a_slice_leaves_the_rest_untouched(tmp_path):
    assert len(first_kernels(assert_right(tmp_path, load_workload(three_outputs), 5))) == 1


@pytest.mark.parametrize(("name", "launches"), [("NRM", 2), ("SFM", 1)])
def test_metaschedules_norm_and_softmax_fill_the_card(name, launches):
    kernels = first_kernels(streams.family_for(load_workload(create_te_workload(name, 3))))
    assert len(kernels) == launches
    assert kernels[0].blocks >= 128


def test_misaligned_rows_move_in_128_bits(nvcc, tmp_path):
    x, y = te.placeholder((4096, 6001), "float16"), te.placeholder((4096, 1000), "float16")
    joined = te.compute((4096, 7000), lambda i, j: tirx.if_then_else(j < 6000, x[i, j + 1], y[i, j - 6000]))
    space = ts.resolve("nvidia/nvidia-h100", only="vector-moves")
    code, _ = first_guess(nvcc, tmp_path, space, load_workload(te.create_prim_func([x, y, joined])))
    assert {bool(re.search(r"v4\.[bfu]32|v2\.[bu]64", each)) for each in re.findall(r"(?:ld|st)\.global\S*", code)} == {
        True
    }
    assert code.index("griddepcontrol.wait") < code.index("ld.global")
    assert ".local" not in code


@pytest.mark.parametrize(("card", "launches"), [("nvidia/nvidia-h100", 1), ("nvidia/nvidia-t4", 3)])
@pytest.mark.slow
def test_few_long_rows_take_a_cluster_or_else_several_launches(nvcc, tmp_path, card, launches):
    space, workload = ts.resolve(card, only="streamed-rows"), load_workload("softmax:8x128256:f16")
    family = bind_family(space.families[0], workload.func)
    source = space.backend.build(family.lower(family.draw(0, 0).recipe), family.family.context).source
    assert len(set(re.findall(r"void (stream\d+)", source))) == launches


@T.prim_func(s_tir=True)
def scatter(x: T.Buffer((64,), "float32"), places: T.Buffer((64,), "int32"), out: T.Buffer((64,), "float32")):
    for i in range(64):
        with T.sblock("out"):
            k = T.axis.spatial(64, i)
            out[places[k] % 64] = x[k]


@T.prim_func(s_tir=True)
def in_place(x: T.Buffer((64,), "float32")):
    for i in range(64):
        with T.sblock("x"):
            k = T.axis.spatial(64, i)
            x[k] = x[63 - k]


def argmax_of_pairs():
    x = te.placeholder((8, 300), "float32")
    return te.create_prim_func([x, topi.argmax(x, 1)])


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (scatter, "several times"),
        (in_place, "before it is written"),
        (argmax_of_pairs(), "more than one store"),
        ("matmul:256x256x256:f32", "reuses its elements"),
    ],
    ids=["scatter", "in place", "pairs", "product"],
)
def test_what_cannot_be_done_exactly_or_well_is_declined(given, reason):
    for family in ts.resolve("nvidia/nvidia-h100", only=streams.RULES).families:
        (verdict,) = bind_family(family, load_workload(given).func).verdicts
        assert not verdict.applied
        assert not verdict.is_fault
        assert reason in verdict.reason
