"""Long-lived worker processes. Plugins' rules and generated kernels run only here, so they can crash freely.

Nothing in this package imports TVM in the calling process.
"""

from tunespace.workers.nursery import Nursery, nursery
from tunespace.workers.pool import Pool
from tunespace.workers.worker import LocalWorker, Worker, WorkerError

__all__ = ["LocalWorker", "Nursery", "Pool", "Worker", "WorkerError", "nursery"]
