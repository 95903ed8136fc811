"""The default answer of `Backend.linker`: this machine's compiler, or a cross-compiler for another processor."""

import os
import shutil

from tvm.target import codegen

from tunespace.api.component import Declined
from tunespace.api.target import Target

_COMPILERS = ("g++", "gcc", "clang++", "clang", "c++", "cc")


def _processor_of(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")


def find_linker(target: Target) -> str | Declined:
    here = str(codegen.llvm_get_system_triple())
    host = target.attributes if target.kind == "llvm" else target.attributes.get("host", {})
    triple = host.get("mtriple", here)
    if _processor_of(triple) == _processor_of(here) and "android" not in triple:
        return _first(os.environ.get("CXX", ""), *_COMPILERS) or Declined(
            "no C++ compiler is on PATH to link kernels; install g++ or clang"
        )
    # Toolchains leave the vendor out of their names: aarch64-unknown-linux-gnu has aarch64-linux-gnu-gcc.
    prefix = "-".join(part for part in triple.split("-") if part not in ("unknown", "none", "pc"))
    names = [f"{start}-{compiler}" for start in (triple, prefix) for compiler in _COMPILERS]
    return _first(os.environ.get("TVM_NDK_CC", ""), *names) or Declined(
        f"no cross-compiler for {triple}; install {prefix}-gcc, or name one in TVM_NDK_CC"
    )


def _first(*programs: str) -> str | None:
    return next(filter(None, (shutil.which(program) for program in programs if program)), None)
