import runpy

import tunespace as ts
from tests.support.venvs import ROOT


def test_the_script_spells_out_the_rule_set_and_its_candidates_build(nvcc, capsys):
    script, target = runpy.run_path(ROOT / "examples" / "classic_wmma.py"), "nvidia/geforce-rtx-3070"
    usual = ts.resolve(target, rule_set="classic-wmma")
    assert ts.resolve(target, rule_set="classic-wmma", options=script["OPTIONS"]).hash == usual.hash
    assert script["SEARCH"] == usual.search
    assert script["main"](only_check=True) == 0
    assert "2 of 2 candidates built" in capsys.readouterr().out
