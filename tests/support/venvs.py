"""A virtual environment that has this one's libraries, and none of tunespace."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        (site,) = folder.glob("lib/python*/site-packages")
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "tunespace" not in entry.name and entry.name != "__pycache__":
                (site / entry.name).symlink_to(entry)

    def run(self, program, *arguments, status=0, cwd=None):
        command = [self.folder / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=cwd or self.folder, capture_output=True, text=True, timeout=900)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def install(self, *requirements):
        self.run("python", "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-compile", *requirements)


def build_wheel(project, into):
    """Through the source distribution, as a release would."""
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", into, project]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = into.glob("*.whl")
    return wheel
