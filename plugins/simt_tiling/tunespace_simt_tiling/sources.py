"""The CUDA text around the hand-written kernels of this plugin."""

from collections.abc import Iterable, Mapping

_AWAIT_EARLIER_KERNELS = """#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif"""

# The compiler would be free to move a load of read-only memory above that wait. It cannot if the address comes later.
_TENSOR_AT = """template <class T> DEVICE T* tensor_at(void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(address)::"memory");
  __builtin_assume(__isGlobal(address));
#endif
  return static_cast<T*>(__builtin_assume_aligned(address, 16));
}"""


def source_of(constants: Mapping[str, int], definitions: Iterable[str], launched: Mapping[str, str]) -> str:
    """One text for all the launches of a function. `launched` maps the head of each launch's function to its body.

    A body takes each of the function's tensors through `tensor_at<Element>(address)`.
    """
    lines = [
        "#ifndef TUNESPACE_SIMT_KERNELS  // TVM repeats this text for each launch",
        "#define TUNESPACE_SIMT_KERNELS",
        "#include <stdint.h>",
        "#define DEVICE __device__ __forceinline__",
        _TENSOR_AT,
        *(f"constexpr int {name} = {value};" for name, value in constants.items()),
        *definitions,
        *(f"DEVICE void {head} {{\n{_AWAIT_EARLIER_KERNELS}\n  {body};\n}}" for head, body in launched.items()),
    ]
    return "\n".join([*lines, "#endif\n"])
