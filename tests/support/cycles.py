"""Plugins whose kernels take as many cycles as their source says, so that a test can change both."""

CLOCK = """
from tunespace import kit

@dataclass(frozen=True)
class Clock(kit.LlvmBackend):
    name: str = "clock"

    def sources(self, target):
        return [ExternalSource("long n; float spend(int c) { n = c; return 0; } long cycles(void) { return n; }")]

    def runner(self, target):
        return kit.StandaloneRunner(self, target, counter="cycles", hertz=1e9)

@hookimpl
def tunespace_backends():
    return [Clock()]
"""

SOURCE = """
from pathlib import Path
import tvm
from tvm import te, tirx
from tunespace import kit

CYCLES = {cycles}
WRONG = {wrong}

@dataclass(frozen=True)
class Spend(KernelRule):
    name: str = "spend"
    extra: int = 0

    promise = 99

    def match(self, func, context):
        return kit.ir.shape_of(func.params[0])

    def knobs(self, shape, context):
        return KnobSpace({{"way": tuple(CYCLES)}})

    def lower(self, shape, knobs, context):
        x, cycles = te.placeholder(shape, "float32"), CYCLES[knobs["way"]] + self.extra
        one = 2 if knobs["way"] in WRONG else 1
        y = te.compute(shape, lambda i: x[i] + one + tirx.call_extern("float32", "spend", cycles))
        return Lowered(tvm.IRModule({{"main": te.create_prim_func([x, y])}}))

@hookimpl
def tunespace_rules():
    return [Spend()]

@hookimpl
def tunespace_records():
    return [ShippedRecords("acme-records", Path(path)) for path in {shipped}]
"""


def plugin(cycles, wrong=(), shipped=()):
    """`cycles` has the time of each way, in the order in which they are tried."""
    return SOURCE.format(cycles=cycles, wrong=tuple(wrong), shipped=list(map(str, shipped)))
