"""The CUDA text around the hand-written kernels of this plugin."""

from collections.abc import Iterable, Mapping

_AWAIT_EARLIER_KERNELS = """#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif"""


def source_of(constants: Mapping[str, int], definitions: Iterable[str], launched: Mapping[str, str]) -> str:
    """One text for all the launches of a function. `launched` maps the head of each launch's function to its body."""
    lines = [
        "#ifndef TUNESPACE_SIMT_KERNELS  // TVM repeats this text for each launch",
        "#define TUNESPACE_SIMT_KERNELS",
        "#include <stdint.h>",
        "#define DEVICE __device__ __forceinline__",
        *(f"constexpr int {name} = {value};" for name, value in constants.items()),
        *definitions,
        *(f"DEVICE void {head} {{\n{_AWAIT_EARLIER_KERNELS}\n  {body};\n}}" for head, body in launched.items()),
    ]
    return "\n".join([*lines, "#endif\n"])
