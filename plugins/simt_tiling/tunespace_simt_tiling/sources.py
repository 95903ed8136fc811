"""The CUDA text around the hand-written kernels of this plugin."""

from collections.abc import Iterable, Mapping

from tunespace.kit import cuda


def source_of(constants: Mapping[str, int], definitions: Iterable[str], launched: Mapping[str, str]) -> str:
    """One text for all the launches of a function. `launched` maps the head of each launch's function to its body.

    A body takes each of the function's tensors through `tensor_at<Element>(address)`.
    """
    waiting = "admit_later_kernels(), await_earlier_kernels();"
    lines = [
        "#ifndef TUNESPACE_SIMT_KERNELS  // TVM repeats this text for each launch",
        "#define TUNESPACE_SIMT_KERNELS",
        "#include <stdint.h>",
        "#define DEVICE __device__ __forceinline__",
        cuda.WAITING,
        *(f"constexpr int {name} = {value};" for name, value in constants.items()),
        *definitions,
        *(f"DEVICE void {head} {{\n  {waiting}\n  {body};\n}}" for head, body in launched.items()),
    ]
    return "\n".join([*lines, "#endif\n"])
