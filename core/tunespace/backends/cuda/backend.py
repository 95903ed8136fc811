"""How an NVIDIA GPU is detected, compiled for by nvcc, and timed by CUDA graphs."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tvm
from tvm.tirx import PrimFunc

from tunespace.api import Backend, Context, Declined, Lowered, Peak, Stopwatch, Target
from tunespace.backends.cuda import driver
from tunespace.backends.cuda.cards import SHARED_KIB_BY_SM, cuda_attributes, multiply_adds
from tunespace.backends.cuda.compiling import compile_cubin, compile_object, runtime_object, support_object
from tunespace.backends.cuda.driver import T
from tunespace.kit import ir, nvcc

_MOST_QUICK_ARGUMENTS = 63  # as in quick_call.c
_CALLBACK = "tvm_callback_cuda_compile"
_lock = threading.Lock()
_compilers: dict[int | None, Callable[[str], bytes]] = {}
"""The compiler of each thread that is building a kernel. TVM's own callback is kept under None."""

_LEAST_SM_BY_TYPE = {"bfloat16": 80, "float8": 89, "float6": 100, "float4": 100}
"""The first architecture for which TVM's CUDA declares each family of types."""


@dataclass(frozen=True)
class CudaBackend(Backend):
    """Compile to machine code with nvcc, with or without a GPU; run on the first visible GPU."""

    name: str = "cuda"

    detects = ("cuda",)
    is_generic = True

    def serves(self, target: Target) -> bool | Declined:
        return target.kind == "cuda" or Declined("needs a cuda target")

    def detect(self, name: str) -> Mapping[str, Any] | Declined:
        card = driver.first_card()
        if isinstance(card, Declined):
            return Declined(f"{card.reason}; to compile without one, name a card, such as nvidia/nvidia-h100")
        return cuda_attributes(card.sm, card.shared_bytes, card.l2_bytes, card.multiprocessors)

    def complete(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        arch = re.fullmatch(r"sm_(\d{2,3})[af]?", attributes["arch"])
        if arch is None:
            raise ValueError(f'arch is "{attributes["arch"]}"; it should look like sm_80')
        shared = SHARED_KIB_BY_SM.get(int(arch[1]), 48) << 10
        return {"max_threads_per_block": 1024, "max_shared_memory_per_block": shared, **attributes}

    def suggested_packages(self, target: Target) -> Sequence[str]:
        return ["tunespace-tensorcore-wmma", *["tunespace-hopper-wgmma"] * (target.attributes["arch"] == "sm_90a")]

    def accepts(self, func: PrimFunc, target: Target) -> bool | Declined:
        for dtype in sorted(ir.types_in(func)):
            if target.sm < (least := _LEAST_SM_BY_TYPE.get(dtype.partition("_")[0], 0)):
                return Declined(f"{dtype} needs sm_{least} or later, and the target is sm_{target.sm}; use float16")
        return True

    def compiler(self, target: Target) -> str | Declined:
        return nvcc.describe(target.sm)

    def device_name(self, target: Target) -> str | Declined:
        card = driver.first_card()
        if isinstance(card, Declined):
            return card
        if not tvm.runtime.enabled("cuda"):
            return Declined("TVM cannot load its CUDA runtime, which needs CUDA 13's libcudart.so.13")
        exact = target.attributes["arch"].endswith("a")
        if card.sm // 10 != target.sm // 10 or card.sm < target.sm or (exact and card.sm != target.sm):
            return Declined(f"the target is sm_{target.sm}, and the {card.name} here is sm_{card.sm}")
        return card.name

    def guarded(self, call: Callable[..., T]) -> Callable[..., T]:
        return driver.keeping_context(call)

    def quick_call(self, module: tvm.runtime.Module, is_output: Sequence[bool]) -> Callable[..., bool]:
        outputs = sum(1 << position for position, flag in enumerate(is_output[:_MOST_QUICK_ARGUMENTS]) if flag)
        return partial(module["tunespace_quick_call"], module["main"], outputs)

    def capture(self, call: Callable[[], object], device: tvm.runtime.Device) -> Callable[[], None]:
        return driver.Replay(call, device)

    def is_capturing(self, device: tvm.runtime.Device) -> bool:
        return driver.is_capturing(device)

    def peak(self, target: Target, dtype: str) -> Peak | Declined:
        card = driver.first_card()
        if isinstance(card, Declined) or (products := multiply_adds(card.sm, dtype)) is None:
            return Declined(f"the peak of this card in {dtype} is unknown")
        return Peak(2 * products * card.multiprocessors * card.hertz, card.bandwidth)

    def cache_bytes(self, target: Target) -> int:
        card = driver.first_card()
        return 0 if isinstance(card, Declined) else card.l2_bytes

    def compile(self, lowered: Lowered, context: Context) -> tvm.runtime.Module:
        flags = [*lowered.flags, *(["--use_fast_math"] if context.numerics.fast_math else [])]
        compiled = []

        def compile_source(source: str) -> bytes:
            compiled.append(source)
            return compile_cubin(str(source), context.target.attributes["arch"], flags)

        with _as_cuda_compiler(compile_source):
            module = self.generate(lowered, context.target.tvm)
        if not compiled:  # without a driver TVM stops at source, which proves little
            for device_module in module.imports:
                compile_source(device_module.inspect_source())
        for source in lowered.sources:
            module.import_module(compile_object(source, context.target.attributes["arch"], flags))
        if lowered.sources:
            module.import_module(runtime_object(lowered.sources[0].cache))
        return self._with_support(module, context.target)

    def source_of(self, lowered: Lowered, context: Context) -> str:
        with _as_cuda_compiler(lambda _: b"uncompiled"):  # where there is a driver, TVM would call the compiler
            return super().source_of(lowered, context)

    def link(self, module: tvm.runtime.Module, target: Target, path: Path) -> None:
        super().link(self._with_support(module, target), target, path)  # a model may have no kernel that `compile` made

    def _with_support(self, module: tvm.runtime.Module, target: Target) -> tvm.runtime.Module:
        if not isinstance(linker := self.linker(target), Declined):
            module.import_module(support_object(linker))
        return module

    def stopwatch(self, calls: Sequence[Callable[[], object]], target: Target) -> Stopwatch:
        return driver.Graph(calls)


@contextmanager
def _as_cuda_compiler(compiler: Callable[[str], bytes]) -> Iterator[None]:
    """Have TVM compile this thread's CUDA with `compiler`. Its one callback for the process looks the thread up."""
    with _lock:
        if not _compilers:
            _compilers[None] = tvm.get_global_func(_CALLBACK)
            tvm.register_global_func(_CALLBACK, _compile_for_this_thread, override=True)
        _compilers[threading.get_ident()] = compiler
    try:
        yield
    finally:
        with _lock:
            del _compilers[threading.get_ident()]
            if len(_compilers) == 1:
                tvm.register_global_func(_CALLBACK, _compilers.pop(None), override=True)


def _compile_for_this_thread(source: str) -> bytes:
    return _compilers.get(threading.get_ident(), _compilers[None])(source)
