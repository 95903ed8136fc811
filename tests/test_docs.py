"""The code in the docs runs, and the reference is what the dataclasses say."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import tunespace as ts

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [*sorted(DOCS.glob("*.md")), DOCS.parent / "README.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, language)], ids=lambda x: x.name)


@pytest.mark.slow
@pages_with("python")
def test_python_runs(page, tmp_path):
    done = subprocess.run([sys.executable, "-c", "\n".join(blocks(page, "python"))], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.slow
@pages_with("sh")
def test_commands_run(page, cli):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        assert program == "tunespace"
        assert cli(*arguments).stdout


@pages_with("toml")
def test_space_files_resolve(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "space.toml").write_text(text)
        assert ts.resolve("nvidia/nvidia-a100", space=tmp_path / "space.toml").families


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    targets = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert [x for x in targets if not (page.parent / x).exists()] == []


def test_the_reference_is_current():
    assert (DOCS / "reference.md").read_text() == runpy.run_path(str(DOCS / "generate.py"))["reference"]()
