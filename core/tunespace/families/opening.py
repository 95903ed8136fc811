"""Which kind of family a rule makes."""

from tvm.tirx import PrimFunc

from tunespace.api import KernelRule
from tunespace.families.candidates import Opened
from tunespace.families.family import Family
from tunespace.families.knobs import KnobFamily
from tunespace.families.traces import TraceFamily


def open_family(family: Family, func: PrimFunc) -> Opened:
    """Costs nothing: rules run when their results are first asked for."""
    return (KnobFamily if isinstance(family.anchor, KernelRule) else TraceFamily)(family, func)
