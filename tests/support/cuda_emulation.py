"""Runs the streaming kernels' CUDA on the host, where a sanitizer reports any access out of bounds or misaligned."""

import re
import subprocess
from pathlib import Path

import numpy as np

from tunespace import kit

_PTX = [
    Path(kit.__file__).parent / name
    for name in ("cuda_instructions.cuh", "cuda_waiting.cuh", "streaming/writing/cuda/instructions.cuh")
]
_FLAGS = ["-std=c++17", "-w", "-fsanitize=address,alignment", "-fno-sanitize-recover=all", "--param=asan-stack=0"]


def emulate(folder, variants, arguments, source=None):
    """Run each variant, which is a list of kernels, on a copy of the arguments. Returns the arguments after each.

    Each kernel has a source of its own, unless one `source` defines them all.
    """
    sizes = {f"parameter{n}": each.nbytes for n, each in enumerate(arguments) if isinstance(each, np.ndarray)}
    scalars = {f"parameter{n}": repr(each) for n, each in enumerate(arguments) if not isinstance(each, np.ndarray)}
    sources, steps = [Path(__file__).with_suffix(".h").read_text(), _for_host(source or "")], []
    for number, kernels in enumerate(variants):
        scratch = {each.name: each.size * each.element_bytes for kernel in kernels for each in kernel.tensors}
        steps += ["{", *(f"static void* {name} = read_input({size});" for name, size in sizes.items())]
        steps += [f"static void* {name} = allocate({size});" for name, size in scratch.items() if name not in sizes]
        for kernel in kernels:
            name = kernel.name if source else f"variant{number}_{kernel.name}"
            if not source:
                sources.append(_for_host(kernel.source).replace(f"void {kernel.name}(", f"void {name}("))
            values = ", ".join([*(each.name for each in kernel.tensors), *map(scalars.get, kernel.scalars)])
            grid = f"{kernel.blocks}, {kernel.threads}, {kernel.cluster}, {kernel.shared_bytes}"
            meets = source is not None or "Team<" in kernel.source
            steps.append(f"launch([](void* shared) {{ {name}(shared, {values}); }}, {grid}, {int(meets)});")
        steps += [*(f"fwrite({name}, 1, {size}, stdout);" for name, size in sizes.items()), "}"]
    (folder / "main.cc").write_text("\n".join([*sources, "int main() {", "using namespace emulation;", *steps, "}"]))
    _run(["g++", *_FLAGS, "main.cc", "-o", "main"], folder)
    given = b"".join(each.tobytes() for each in arguments if isinstance(each, np.ndarray))
    data = _run(["./main"], folder, input=given * len(variants), env={"ASAN_OPTIONS": "detect_leaks=0"})
    results, offset = [], 0
    for _ in variants:
        results.append([])
        for each in arguments:
            if isinstance(each, np.ndarray):
                each = np.frombuffer(data, each.dtype, each.size, offset).reshape(each.shape)
                offset += each.nbytes
            results[-1].append(each)
    return results


def _for_host(source):
    for path in _PTX:
        source = source.replace(path.read_text(), "")
    return re.sub(r"#include <cuda.*", "", source)


def _run(command, folder, **options):
    done = subprocess.run(command, cwd=folder, capture_output=True, timeout=120, check=False, **options)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    return done.stdout
