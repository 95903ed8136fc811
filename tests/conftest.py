import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tunespace as ts
from tunespace.space.registry import installed

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# TVM pins its threads to the first cores, where those of tests that run side by side would collide.
os.environ.setdefault("TVM_BIND_THREADS", "0")


@pytest.fixture(scope="session", autouse=True)
def cache_of_its_own(tmp_path_factory):
    os.environ.setdefault("TUNESPACE_CACHE", str(tmp_path_factory.mktemp("cache")))


def lacking(what):
    """A machine may lack a system tool. CI may not."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must have {what}")
    pytest.skip(f"needs {what}", allow_module_level=True)


@pytest.fixture
def nvcc():
    return shutil.which("nvcc") or lacking("nvcc")


@pytest.fixture
def tool():
    """The path of a system tool, by name."""
    return lambda name: shutil.which(name) or lacking(name)


def require_torch():
    return importlib.import_module("torch") if importlib.util.find_spec("torch") else lacking("PyTorch")


@pytest.fixture(scope="session")
def torch():
    return require_torch()


@pytest.fixture
def pocl():
    from tests.support import opencl

    if opencl.queue() is None:
        lacking("PoCL (Debian's pocl-opencl-icd)")
    return opencl


@pytest.fixture
def gpu():
    """The space of the GPU that is present."""
    try:
        return ts.resolve("cuda")
    except ts.TunespaceError as error:
        pytest.skip(f"needs a GPU: {error}")


@pytest.fixture
def db(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def cli(tmp_path):
    """Runs the real command in a scratch folder."""

    def run(*arguments, status=0, env=None):
        done = subprocess.run(
            [sys.executable, "-m", "tunespace", *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


def register(site, name, module, version="1.0"):
    """Write the metadata of a plugin's distribution, as pip would. Returns its folder."""
    info = site / f"{name}_dist.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}-dist\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(f"[tunespace]\n{name} = {module}\n")
    importlib.invalidate_caches()
    installed.cache_clear()
    return info


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Installs one of the plugins in `examples/` in place, and returns its module."""

    def add(name):
        project = Path(__file__).parents[1] / "examples" / name
        for folder in (project / "src" if (project / "src").exists() else project, tmp_path / "examples"):
            monkeypatch.syspath_prepend(folder)
            monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        register(tmp_path / "examples", name, f"tunespace_{name}")
        return importlib.import_module(f"tunespace_{name}")

    yield add
    installed.cache_clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a one-module plugin, with a real entry point, for this process and the commands that it runs."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    modules = []

    def write(name, source, version="1.0"):
        module = f"{name}_{abs(hash(str(tmp_path))):x}"  # workers outlive a test, and keep what they imported
        header = "from dataclasses import dataclass\nfrom tunespace.api import *\n"
        (site / f"{module}.py").write_text(header + textwrap.dedent(source))
        shutil.rmtree(site / "__pycache__", ignore_errors=True)  # Python misses an edit of equal length within a second
        sys.modules.pop(module, None)
        modules.append(module)
        return register(site, name, module, version)

    yield write
    for module in modules:
        sys.modules.pop(module, None)
    installed.cache_clear()
