"""Source for small plugins that tests install."""

# A kernel rule for `y = x + 1` whose knob picks how the kernel misbehaves.
FAULTY = """
import os, time
import tvm
from tvm import te, tirx

@dataclass(frozen=True)
class Faulty(KernelRule):
    name: str = "faulty"
    faults: tuple[str, ...] = ("none",)

    def match(self, func, context):
        return ir.shape_of(func.params[0])

    def knobs(self, match, context):
        return KnobSpace({"fault": self.faults})

    def lower(self, match, knobs, context):
        (size,), fault = match, knobs["fault"]
        if fault == "raises":
            raise ZeroDivisionError("a slip in the rule")
        if fault == "kills-builder":
            os.abort()
        x = te.placeholder((size,), "float32", "x")
        values = {
            "none": lambda i: x[i] + 1,
            "also-right": lambda i: 1 + x[size - 1 - (size - 1 - i)] * 2 - x[i],
            "one-element": lambda i: x[i] + tirx.Select(i == size - 1, 1.001, 1.0),
            "segfault": lambda i: x[i] + tirx.call_extern("int32", "raise", 11),
            "hang": lambda i: x[i] + tirx.call_extern("int32", "sleep", 1000),
        }
        if fault in ("overrun", "changes-input", "ragged-edge", "hoards", "illegal-address"):
            return Lowered(tvm.IRModule({"main": misbehaving(size, fault, context.target.is_gpu)}))
        if fault == "unwritten":
            y = te.compute((size - 1,), lambda i: x[i] + 1, "y")
            func = te.create_prim_func([x, y])
            whole = tirx.decl_buffer((size,), "float32", "y", layout=None)
            body = ir.substitute(func.body, {func.params[1]: whole})
            func = tirx.PrimFunc([func.params[0], whole], body, attrs=func.attrs)
        else:
            func = te.create_prim_func([x, te.compute((size,), values[fault], "y")])
        return Lowered(tvm.IRModule({"main": func}))

def misbehaving(size, fault, on_gpu):
    import tvm.tirx.script.builder as T
    from tvm.script.ir_builder import IRBuilder

    with IRBuilder() as builder:
        with T.prim_func(s_tir=True):
            x, y = (T.arg(name, T.buffer((size,), "float32")) for name in "xy")
            if fault == "hoards":
                with T.serial(1 << 12):
                    hoard = T.Bind(tirx.call_extern("handle", "valloc", tirx.const(1 << 24, "int64")))
                    T.evaluate(tirx.call_extern("int32", "explicit_bzero", hoard, tirx.const(1 << 24, "int64")))
            count = size // 16 * 16 if fault == "ragged-edge" else size
            with T.thread_binding(count, thread="blockIdx.x") if on_gpu else T.serial(count) as i:
                T.buffer_store(y, tirx.BufferLoad(x, [i]) + 1, [i])
                if fault == "changes-input":
                    T.buffer_store(x, tirx.Select(i == 7, 0.0, tirx.BufferLoad(x, [i])), [i])
                with T.If(i == size - 1), T.Then():
                    far = {"overrun": 1, "illegal-address": 1 << 30}.get(fault, 0)
                    T.buffer_store(y, tirx.BufferLoad(y, [i]), [i + far])
        return builder.get().with_attr("global_symbol", "main")

@hookimpl
def tunespace_rules():
    return [Faulty()]
"""


def add_one(size=1000):
    from tvm import te

    x = te.placeholder((size,), "float32", "x")
    return te.create_prim_func([x, te.compute((size,), lambda i: x[i] + 1, "y")])


def rule(name, body="return [sch]", extra=""):
    """A plugin with one schedule rule."""
    return f"""
@dataclass(frozen=True)
class TheRule(ScheduleRule):
    name: str = "{name}"
    {extra}

    def apply(self, sch, block, context):
        {body}

@hookimpl
def tunespace_rules():
    return [TheRule()]
"""
