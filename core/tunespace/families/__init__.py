"""A family is an anchor rule with the shared components that apply to it.

Opened on a function, it says what applied and why, draws candidates, and lowers them again from recipes.
"""

from tunespace.families.candidates import Candidate, Failure, Opened, Verdict
from tunespace.families.family import Family
from tunespace.families.knobs import KnobFamily
from tunespace.families.opening import open_family
from tunespace.families.traces import TraceFamily

__all__ = ["Candidate", "Failure", "Family", "KnobFamily", "Opened", "TraceFamily", "Verdict", "open_family"]
