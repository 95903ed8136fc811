"""The kernel rule for contiguous rows."""

from dataclasses import dataclass
from math import log2

import tvm
from tvm import tirx
from tvm.ir import Var

from tunespace.api import Context, Declined, KernelRule, Knobs, KnobSpace, Lowered, Target, ir, require_positive
from tunespace_cross_thread_reduce.registers import cluster
from tunespace_cross_thread_reduce.registers.kernel import Layout, row_function
from tunespace_cross_thread_reduce.registers.problem import Problem, find_rows

Match = tuple[Problem, list[Var]]

_MOST_HELD_BYTES = 256  # of a thread's 1,020, and fewer in a large block
_BLOCK_REGISTER_BYTES = 128 << 10  # half of the register file
BUSY_THREADS = 1024  # on each multiprocessor, for enough loads to be in flight
_BEST_STEPS = 4
_LAUNCH_VECTORS = 1 << 17  # that a card reads and writes in the time of a launch


@dataclass(frozen=True)
class RegisterRows(KernelRule):
    """Softmax, norms, row sums and GEMV in one pass over memory, with the widest loads."""

    name: str = "register-rows"
    threads: tuple[int, ...] = (32, 64, 128, 256, 512, 1024)
    """Threads along a row."""
    stacked: tuple[int, ...] = (1, 2, 4, 8)
    """Rows in a block."""
    splits: tuple[int, ...] = (1, 2, 4, 8, 16, 64)
    """Blocks along a row, where there are too few rows for the card."""

    promise = 25
    family_suffix = "registers"

    def __post_init__(self) -> None:
        require_positive(self, "threads", "stacked", "splits")

    def serves(self, target: Target) -> bool | Declined:
        return target.is_gpu or Declined("needs a GPU")

    def match(self, func: tirx.PrimFunc, context: Context) -> Match | Declined:
        return problem if isinstance(problem := find_rows(func), Declined) else (problem, list(func.params))

    def knobs(self, match: Match, context: Context) -> KnobSpace:
        problem, target = match[0], context.target

        def allowed(knobs: Knobs) -> bool | Declined:
            layout = Layout(problem, **knobs)  # type: ignore[arg-type]
            block = layout.threads * layout.stacked
            held = layout.steps * problem.lanes * sum(ir.bytes_of(ir.dtype_of(x.element)) for x in layout.held)
            if block > target.max_threads or problem.rows % layout.stacked:
                return Declined("the block is too large, or its rows do not divide the function's")
            has_clusters = target.sm >= cluster.LEAST_SM and layout.threads % cluster.WARP == 0
            if layout.cluster and not (has_clusters and 1 < layout.splits <= cluster.MOST_BLOCKS):
                return Declined(
                    f"a cluster has 2 to {cluster.MOST_BLOCKS} blocks of whole warps, from sm{cluster.LEAST_SM}"
                )
            if layout.hold and (not held or layout.launches > 1):
                return Declined("nothing is read twice in one launch")
            if held > _MOST_HELD_BYTES or held * block > _BLOCK_REGISTER_BYTES:
                return Declined("the row does not fit the registers")
            if layout.splits > 1 and (layout.stacked > 1 or problem.rows >= 4 * target.cores):
                return Declined("there are rows enough for the card")
            is_smallest = (layout.threads, layout.splits) == (min(self.threads), min(self.splits))
            has_work = layout.threads * layout.splits * problem.lanes < 2 * problem.length
            return has_work or is_smallest or Declined("most threads would have nothing to do")

        def prior(knobs: Knobs) -> float:
            layout = Layout(problem, **knobs)  # type: ignore[arg-type]
            passes = 1 if layout.hold else 1 + 0.3 * (len(problem.reductions) - 1 + problem.writes_rows)
            idle = max(1, BUSY_THREADS * target.cores / (problem.rows * layout.splits * layout.threads))
            shape = abs(log2(layout.steps / _BEST_STEPS)) + abs(log2(layout.threads * layout.stacked / 256)) / 2
            unreached = max(1, target.cores / (problem.rows // layout.stacked * layout.splits))
            launch = 0.1 + _LAUNCH_VECTORS * problem.lanes / (problem.rows * problem.length)
            joining = launch * (layout.launches - 1) + 0.05 * layout.cluster
            return passes * (idle * unreached) ** 0.5 * (1 + 0.05 * shape + joining)

        values = {"threads": self.threads, "stacked": self.stacked, "splits": self.splits}
        values |= {"cluster": (False, True), "hold": (True, False)}
        return KnobSpace(values, allowed, prior)

    def lower(self, match: Match, knobs: Knobs, context: Context) -> Lowered:
        return Lowered(tvm.IRModule({"main": row_function(Layout(match[0], **knobs), match[1])}))  # type: ignore[arg-type]
