import json

from tests.support.venvs import ROOT, Environment, build_wheel


def test_the_root_wheel_tunes_and_each_plugin_comes_and_goes_alone(tmp_path):
    env = Environment(tmp_path / "env")
    env.install(build_wheel(ROOT, tmp_path / "root"))
    assert "family cpu_tiling" in env.run("tunespace", "tune", "matmul:32x32x32:f32", "--trials=2").stdout

    space = ["space", "--target=nvidia/nvidia-h100", "--json"]
    for project in sorted(x.parent for x in ROOT.glob("plugins/*/pyproject.toml")):
        env.install(build_wheel(project, tmp_path / project.name))
        components = json.loads(env.run("tunespace", *space).stdout)["components"]
        assert {x["plugin"] for x in components} == {"builtin", project.name}
        env.run("python", "-m", "pip", "uninstall", "-y", f"tunespace-{project.name}")
    advice = env.run("tunespace", *space, status=2).stderr
    assert "pip install tunespace-simt-tiling tunespace-cross-thread-reduce tunespace-tensorcore-wmma" in advice
