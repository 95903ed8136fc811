"""Runs AMX kernels on any processor, by turning each tile instruction into a call of its C model in amx.c."""

import ctypes
import subprocess
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call
from tvm.target.codegen import llvm_get_intrinsic_name

from tunespace.kit import ir


class Emulator:
    def __init__(self, compiler, folder):
        library, source = Path(folder, "amx.so"), Path(__file__).with_suffix(".c")
        subprocess.run([compiler, "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", source, "-o", library], check=True)
        self._library = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)  # where a kernel's library finds the functions

    @property
    def faults(self):
        """How many instructions so far would have killed the process."""
        return ctypes.c_int.in_dll(self._library, "amx_faults").value

    def rewritten(self, lowered):
        main = tvm_ffi.structural_map(lowered.mod["main"], (Call, _modelled))
        return replace(lowered, mod=tvm.IRModule({"main": main}))


@cache
def emulator_for(compiler):
    """The process's one emulator. Kernels would never reach the functions of a second."""
    with tempfile.TemporaryDirectory() as folder:
        return Emulator(compiler, folder)


def _modelled(call):
    operation = getattr(call.op, "name", "")
    if operation.endswith("call_extern") and call.args[0].value == "syscall":
        return tirx.call_extern("int64", "amx_syscall", *call.args[1:])
    if operation.endswith("call_llvm_intrin") and "x86" in (name := llvm_get_intrinsic_name(int(call.args[0]))):
        arguments = [
            x.astype("int32") if isinstance(x, tirx.IntImm) and ir.dtype_of(x) == "int8" else x for x in call.args[1:]
        ]
        return tirx.call_extern("int32", f"amx_{name.rpartition('.')[2]}", *arguments)
    return call
