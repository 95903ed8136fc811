import pytest

import tunespace as ts
from tests.support.plugins import rule
from tunespace.space.registry import installed


def test_an_installed_plugin_brings_a_family_named_after_it(install):
    install("acme", rule("acme-rule"))
    assert "acme" in [x.name for x in ts.resolve().families]


def test_two_components_of_one_name_are_an_error_that_names_both(install):
    install("acme", rule("unroll"))
    with pytest.raises(ts.TunespaceError, match=r"plugin acme \(acme-dist 1.0\).*plugin builtin \(tunespace"):
        ts.resolve()


def test_another_api_version_is_an_error_that_names_both(install):
    install("acme", "TUNESPACE_API = 7")
    with pytest.raises(ts.TunespaceError, match=r"acme-dist.*API 7.*has API 1"):
        ts.resolve()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("@hookimpl\ndef tunespace_rules(): return [42]", "returned 42"),
        ("@hookimpl\ndef tunespace_rulez(): return []", "tunespace_rulez"),
    ],
)
def test_a_broken_plugin_is_reported_and_the_others_work(install, source, cause):
    install("acme", source)
    with pytest.warns(UserWarning, match=f"acme-dist 1.0.*{cause}"):
        assert "cpu_tiling" in [x.name for x in ts.resolve().families]


def test_the_digest_follows_the_source_and_not_its_line_ends(install):
    def digest(source):
        install("acme", source)
        return installed().plugin("acme").digest

    assert digest("X = 1\n") == digest("X = 1\r\n") != digest("X = 22\n")
