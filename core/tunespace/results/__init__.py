"""What a user gets back: the best record of a workload, and its kernel as a callable."""

from tunespace.results.kernel import Kernel
from tunespace.results.result import Result

__all__ = ["Kernel", "Result"]
