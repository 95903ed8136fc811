"""NVIDIA GPUs: nvcc compiles, and CUDA graphs time."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm

from tunespace.api import Backend, Binary, Context, Declined, Lowered, Stopwatch, Target
from tunespace.builtin import cuda_driver, nvcc
from tunespace.builtin.cards import SHARED_KIB_BY_SM, cuda_attributes


@dataclass(frozen=True)
class CudaBackend(Backend):
    """Compile to machine code with nvcc, with or without a GPU; run on the first visible GPU."""

    name: str = "cuda"

    detects = ("cuda",)

    def serves(self, target: Target) -> bool | Declined:
        return target.kind == "cuda" or Declined("needs a cuda target")

    def detect(self, name: str) -> Mapping[str, Any] | Declined:
        card = cuda_driver.first_card()
        if isinstance(card, Declined):
            return Declined(f"{card.reason}; to compile without one, name a card, such as nvidia/nvidia-h100")
        return cuda_attributes(card.sm, card.shared_bytes, card.l2_bytes, card.multiprocessors)

    def complete(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        arch = re.fullmatch(r"sm_(\d{2,3})[af]?", attributes["arch"])
        if arch is None:
            raise ValueError(f'arch is "{attributes["arch"]}"; it should look like sm_80')
        shared = SHARED_KIB_BY_SM.get(int(arch[1]), 48) << 10
        return {"max_threads_per_block": 1024, "max_shared_memory_per_block": shared, **attributes}

    def compiler(self, target: Target) -> str | Declined:
        return nvcc.describe(target.sm)

    def device_name(self, target: Target) -> str | Declined:
        card = cuda_driver.first_card()
        if isinstance(card, Declined):
            return card
        if not tvm.runtime.enabled("cuda"):
            return Declined("TVM cannot load its CUDA runtime, which needs CUDA 13's libcudart.so.13")
        exact = target.attributes["arch"].endswith("a")
        if card.sm // 10 != target.sm // 10 or card.sm < target.sm or (exact and card.sm != target.sm):
            return Declined(f"the target is sm_{target.sm}, and the {card.name} here is sm_{card.sm}")
        return card.name

    def cache_bytes(self, target: Target) -> int:
        card = cuda_driver.first_card()
        return 0 if isinstance(card, Declined) else card.l2_bytes

    def build(self, lowered: Lowered, context: Context) -> Binary:
        flags = [*lowered.flags, *(["--use_fast_math"] if context.numerics.fast_math else [])]
        compiled = []

        def compile_source(source: str) -> bytes:
            compiled.append(source)
            return nvcc.compile_cubin(str(source), context.target.attributes["arch"], flags)

        with _as_cuda_compiler(compile_source):
            module = self.generate(lowered, context.target.tvm)
        if not compiled:  # without a driver TVM stops at source, which proves little
            for device_module in module.imports:
                compile_source(device_module.inspect_source())
        native = "host" not in context.target.attributes or bool(self.device_name(context.target))
        return self.package(module, link=native, salt=" ".join(flags))

    def stopwatch(self, calls: Sequence[Callable[[], object]], target: Target) -> Stopwatch:
        return cuda_driver.Graph(calls)


@contextmanager
def _as_cuda_compiler(compiler: Callable[[str], bytes]) -> Iterator[None]:
    name = "tvm_callback_cuda_compile"
    stock = tvm.get_global_func(name)
    tvm.register_global_func(name, compiler, override=True)
    try:
        yield
    finally:
        tvm.register_global_func(name, stock, override=True)
