"""Runs a scheduled function on an OpenCL device through pyopencl. TVM's wheel can only generate the source."""

import os
from functools import cache

import numpy as np
import tvm
from tvm import tirx

from tunespace.kit import ir

os.environ.setdefault("PYOPENCL_NO_CACHE", "1")


@cache
def queue():
    """A queue on PoCL, or None if there is none."""
    try:
        import pyopencl as cl

        platforms = [x for x in cl.get_platforms() if "Portable" in x.name]
        return cl.CommandQueue(cl.Context(platforms[0].get_devices()[:1])) if platforms else None
    except Exception:  # no pyopencl, or no OpenCL loader
        return None


@tvm.ir.instrument.pass_instrument
class _Launches:
    """Keeps the module at the point where its host function is a plain list of launches."""

    def run_before_pass(self, mod, info):
        if info.name.endswith("MakePackedAPI"):
            self.mod = mod


def run(mod, target, arguments):
    """Outputs are written into the arrays of `arguments`."""
    import pyopencl as cl

    captured = _Launches()
    with tvm.transform.PassContext(instruments=[captured]):
        source = tvm.tirx.build(mod, target.tvm).imports[0].inspect_source()
    context, host = queue().context, captured.mod["main"]
    program = cl.Program(context, source).build(["-w"])
    memory = {}
    for parameter, value in zip(host.params, arguments, strict=True):
        is_array = isinstance(value, np.ndarray)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        memory[parameter] = cl.Buffer(context, flags, hostbuf=value) if is_array else np.float32(value)
    for statement in ir.find_all(host.body, tirx.AllocBuffer, tirx.DeclBuffer):
        buffer = statement.buffer
        if isinstance(statement, tirx.AllocBuffer):
            size = int(np.prod(ir.shape_of(buffer))) * ir.bytes_of(ir.dtype_of(buffer))
            memory[buffer] = cl.Buffer(context, cl.mem_flags.READ_WRITE, size)
        else:
            memory[buffer] = _argument(statement.data, memory)
    for name, *rest in _launches(host.body, {}):
        kernel = captured.mod[name.value]
        count = len(kernel.params)
        extents = dict(zip(map(str, kernel.attrs["tirx.kernel_launch_params"]), map(int, rest[count:]), strict=True))
        local = [extents.get(f"threadIdx.{x}", 1) for x in "xyz"]
        total = [n * extents.get(f"blockIdx.{x}", 1) for n, x in zip(local, "xyz", strict=True)]
        cl.Kernel(program, name.value)(queue(), total, local, *(_argument(x, memory) for x in rest[:count]))
    for parameter, value in zip(host.params, arguments, strict=True):
        if isinstance(value, np.ndarray):
            cl.enqueue_copy(queue(), value, memory[parameter])
    queue().finish()


def _launches(statement, numbers):
    """The arguments of each launch in turn, with the host's loops run, and its integers worked out."""

    def evaluated(expression):
        return tvm.sym.Analyzer().simplify(ir.substitute([expression], numbers)[0])

    if isinstance(statement, tirx.For):
        for step in range(int(statement.extent)):
            numbers[statement.loop_var] = tirx.const(step, ir.dtype_of(statement.loop_var))
            yield from _launches(statement.body, numbers)
    elif isinstance(statement, tirx.SeqStmt):
        for part in statement.seq:
            yield from _launches(part, numbers)
    elif isinstance(statement, tirx.Bind) and isinstance(statement.value.ty, tvm.ir.PrimType):
        numbers[statement.var] = evaluated(statement.value)
    elif isinstance(statement, tirx.Evaluate) and isinstance(statement.value, tvm.ir.Call):
        yield [numbers.get(x, x) if isinstance(x, tvm.ir.Var) else x for x in statement.value.args]
    elif hasattr(statement, "body"):
        yield from _launches(statement.body, numbers)


def _argument(expression, memory):
    if isinstance(expression, tirx.IntImm):
        return np.dtype(ir.dtype_of(expression)).type(expression.value)
    return memory[ir.find_all(expression, tvm.ir.Var)[0]]
