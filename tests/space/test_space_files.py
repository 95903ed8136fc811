import pytest

import tunespace as ts
from tunespace.operations.tune import search_options

CARD = "nvidia/geforce-rtx-3070"
FILE = """format = 1
rule_set = "classic-wmma"
without = ["classic-cross-thread"]

[options.classic-tensor-core]
vector_loads = [2, 4]
b_transposed = true

[search]
population = 512
"""


def resolved(tmp_path, content):
    path = tmp_path / "espace é.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ts.resolve(CARD, space=path)


def test_a_file_starts_from_a_rule_set_and_changes_it(tmp_path):
    space = resolved(tmp_path, FILE)
    first, *others = space.families[0].rules
    assert (first.vector_loads, first.b_transposed, first.max_innermost_factor) == ((2, 4), True, 4)
    assert "classic-cross-thread" not in [x.name for x in others]
    options = search_options(space, {"eps_greedy": 0.5})
    assert (options.population, options.trials_per_iteration, options.eps_greedy) == (512, 64, 0.5)


def test_the_classic_rule_set_has_the_classic_search():
    options = search_options(ts.resolve(CARD, rule_set="classic-wmma"), {})
    assert (options.trials_per_iteration, options.trials_per_task, options.trials) == (64, 1000, 2000)
    assert (options.population, options.init_measured_ratio, options.init_min_unmeasured) == (2048, 0.2, 50)
    assert (options.genetic_iterations, options.mutation_probability, options.max_failures) == (3, 0.85, 10)
    assert options.eps_greedy == 0.05


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.encode("utf-16-be"),
        "\r\n\r\n" + FILE.replace("\n", "\r\n").strip(),
        FILE.upper().replace("TRUE", "true"),
        FILE.replace("[2, 4]", '["2", " 4"]').replace("true", '"True"').replace("= 1", '= "1"').replace("_", "-"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    space = resolved(tmp_path, saved)
    assert space.hash == resolved(tmp_path, FILE).hash
    assert search_options(space, {}).population == 512


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("rule_set = ", "not valid TOML"),
        ("format = 2", "has format 2; this tunespace reads up to 1"),
        ("ruleset = 'x'", 'did you mean "rule_set"'),
        ("options = 3", "options must be a table"),
        ("[options]\nunroll = 3", "must be a table"),
        ("[options.unrol]\nsteps = [1]", 'did you mean "unroll"'),
        ("[numerics]\ntf32 = 3", "must be true or false"),
        (b"# caf\xe9", "line 1: not UTF-8"),
        ("only = " + "[" * 5000, "nested too deeply"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(ts.TunespaceError, match=message):
        resolved(tmp_path, content)
