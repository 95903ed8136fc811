"""What gets tuned: a TIR function in one normal form, with a fingerprint of what it computes.

It comes from a spec such as `matmul:512x512x512:f32`, from `file.py:name`, or from Python.
"""

from tunespace.workloads.sources import WorkloadLike, load_workload, load_workloads
from tunespace.workloads.workload import Parameter, Workload

__all__ = ["Parameter", "Workload", "WorkloadLike", "load_workload", "load_workloads"]
