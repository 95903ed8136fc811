import json

import pytest

import tunespace as ts
from tests.support.plugins import rule

H100 = "nvidia/nvidia-h100"


def families(*args, **kwargs):
    return [x.name for x in ts.resolve(*args, **kwargs).families]


def test_rules_that_want_the_same_block_each_get_a_family():
    assert {"tensorcore_wmma", "simt_tiling", "cross_thread_reduce"} <= set(families(H100))
    assert families("llvm -mtriple=x86_64-linux-gnu") == [
        "attention/cpu",
        "cpu_tiling",
        "cpu_tiling/conv",
        "cpu_tiling/fused",
        "cpu_tiling/gemm",
        "cpu_tiling/gemv",
        "cpu_tiling/loops",
        "cpu_tiling/quantized-gemm",
        "cpu_tiling/quantized-gemv",
        "cpu_tiling/scan",
        "cpu_tiling/scatter",
        "cpu_tiling/windows",
    ]


SIMT_SUFFIXES = ("depthwise", "direct", "gemm", "moves", "overwrite", "scatter", "sort", "sorted-scatter")


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("simt_tiling", ["simt_tiling", *(f"simt_tiling/{x}" for x in SIMT_SUFFIXES)]),
        ("simt_tiling/direct", ["simt_tiling/direct"]),
        (["WMMA_Tiling", "fused-rows"], ["cross_thread_reduce/fused", "tensorcore_wmma"]),
    ],
)
def test_only_takes_plugins_families_and_components(only, expected):
    space = ts.resolve(H100, only=only)
    assert [x.name for x in space.families] == expected
    assert {"resource-check", "inline-elementwise"} <= {x.name for x in space.components}


def test_without_drops_a_plugin_or_a_shared_component():
    space = ts.resolve(H100, without=["tensorcore_wmma", "unroll"])
    assert not {"unroll", "wmma-tiling", "wmma-f16-f32-16x16x16"} & {x.name for x in space.components}
    assert space.left_out["unroll"] == "is left out by --without"


def test_what_an_anchor_requires_cannot_be_left_out():
    with pytest.raises(ts.TunespaceError, match="wmma-tiling requires tensorize"):
        ts.resolve(H100, without="tensorize")


def test_an_old_card_is_told_why_it_has_no_tensor_cores():
    assert "sm_70 or later; the target is sm_60" in ts.resolve("cuda -arch=sm_60").left_out["wmma-tiling"]


def test_before_and_after_order_components_and_a_cycle_names_them(install):
    install("zed", rule("z-first", extra='anchor = False; applies_to = EVERY_FAMILY; before = ("cpu-loops",)'))
    assert [x.name for x in ts.resolve(only="cpu-loops").families[0].rules][1:3] == ["z-first", "cpu-loops"]
    install("alpha", rule("a-loop", extra='before = ("z-first",); after = ("cpu-loops",)'))
    with pytest.raises(ts.TunespaceError, match=r"cycle.*\(plugin (zed|alpha)\)"):
        ts.resolve()


def test_a_plugins_postprocessor_stays_with_its_own_families(install):
    postproc = "@hookimpl\ndef tunespace_postprocs(): return [Postproc('vendor-check')]"
    install("acme", rule("acme-rule") + postproc)
    assert [x.name for x in ts.resolve().families if "vendor-check" in x.owners] == ["acme"]


def test_a_component_can_replace_another(install):
    install("acme", rule("better-loops", extra='replaces = ("cpu-loops",)'))
    found = families("llvm -mtriple=x86_64-linux-gnu")
    assert found[:3] == ["acme", "attention/cpu", "cpu_tiling"]
    assert "cpu_tiling/loops" not in found


def test_a_target_can_name_its_default_rule_set(install):
    install(
        "acme",
        """
        @hookimpl
        def tunespace_targets(): return [NamedTarget("acme/one", {"kind": "llvm", "num-cores": 3}, "plain-loops")]
        @hookimpl
        def tunespace_rule_sets(): return [RuleSet("plain-loops", ("cpu-loops",), {"unroll": {"steps": [4]}})]
        """,
    )
    space = ts.resolve("acme/one")
    assert ([x.name for x in space.families], space.target.cores) == (["cpu_tiling/loops"], 3)
    assert next(x for x in space.components if x.name == "unroll").steps == (4,)


def test_the_hash_follows_options_and_numerics_but_not_spelling():
    base = ts.resolve(H100)
    assert ts.resolve(json.dumps(dict(base.target.attributes))).hash == base.hash
    assert ts.resolve(H100, options={"unroll": {"steps": [0]}}).hash != base.hash
    assert ts.resolve(H100, numerics={"tf32": True}).hash != base.hash


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"only": "cpu-microkernal"}, 'did you mean "cpu-microkernel"'),
        ({"rule_set": "classic"}, 'did you mean "classic-wmma"'),
        ({"options": {"unroll": {"step": 1}}}, 'did you mean "steps"'),
        ({"options": {"unroll": {"steps": "many"}}}, "must be a list, each item a whole number"),
        ({"options": {"cpu-loops": {"rows": [0]}}}, "rows must hold positive numbers"),
        ({"only": "simt_tiling"}, "simt-shared needs a GPU"),
    ],
)
def test_a_bad_choice_names_the_cause(choices, message):
    with pytest.raises(ts.TunespaceError, match=message):
        ts.resolve(**choices)
