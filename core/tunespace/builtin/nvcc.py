"""NVIDIA's compiler. TVM's own wrapper always turns on fast math, which is the user's choice to make."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tunespace.api import Declined


def find() -> str | Declined:
    homes = [os.environ[x] for x in ("CUDA_HOME", "CUDA_PATH") if x in os.environ]
    folders = [os.environ.get("PATH", ""), *(str(Path(x, "bin")) for x in homes)]
    return shutil.which("nvcc", path=os.pathsep.join(folders)) or Declined(
        "nvcc is not on PATH; install the CUDA Toolkit and add its bin folder to PATH, or set CUDA_HOME"
    )


@cache
def _ask(program: str, flag: str) -> str:
    return subprocess.run([program, flag], capture_output=True, text=True, check=False).stdout


def describe(sm: int) -> str | Declined:
    """The compiler's name and release, if it is there and knows the architecture."""
    program = find()
    if isinstance(program, Declined):
        return program
    release = re.search(r"release ([\d.]+)", _ask(program, "--version"))
    if release is None:
        return Declined(f"{program} --version does not work; reinstall the CUDA Toolkit")
    known = sorted(map(int, re.findall(r"sm_(\d+)", _ask(program, "--list-gpu-code"))))
    if sm not in known:
        age = "an older" if known and sm < known[0] else "a newer"
        return Declined(f"nvcc {release[1]} cannot compile for sm_{sm}; install {age} CUDA Toolkit")
    return f"nvcc {release[1]}"


def compile_cubin(source: str, arch: str, flags: Sequence[str]) -> bytes:
    program = find()
    if isinstance(program, Declined):
        raise RuntimeError(program.reason)
    with tempfile.TemporaryDirectory(prefix="tunespace-") as folder:
        Path(folder, "kernel.cu").write_text(source, encoding="utf-8")
        code = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
        command = [program, "--cubin", "-O3", "-std=c++17", code, *flags, "-o", "kernel.cubin", "kernel.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise RuntimeError(f"nvcc failed:\n{done.stdout}{done.stderr}")
        return Path(folder, "kernel.cubin").read_bytes()
