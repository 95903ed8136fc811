"""From a fused model and its tuned kernels to a module that TVM compiles, and on to one shared library.

Each kernel is compiled by its back end, as it was for timing, and linked in beside the graph.
"""

from tunespace.linking.applying import Applied, apply_kernels
from tunespace.linking.latency import measure_latency
from tunespace.linking.library import write_library

__all__ = ["Applied", "apply_kernels", "measure_latency", "write_library"]
