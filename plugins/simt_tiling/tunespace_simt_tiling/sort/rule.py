"""The kernel rule: how large a block's tile is, and which launches follow it."""

from dataclasses import dataclass
from importlib.resources import files
from math import log2, prod

import tvm
import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Var
from tvm.script.ir_builder import IRBuilder

from tunespace.api import Context, Declined, KernelRule, Knobs, KnobSpace, Lowered, Target
from tunespace.kit import SORT_ANNOTATION, Config, cuda, cuda_launch, cuda_main, ir
from tunespace_simt_tiling.sources import source_of

_MOST_KEYS = 2**28  # so that the scratch memory has fewer than 2**31 words
_FEWEST_SCRATCH_WORDS = 256  # TVM would put a smaller array on the host's stack
_GLOBAL_STEP = 3  # a step of a search in global memory, in steps in shared memory
_USUAL_TURNS = 4  # entries of each thread, whose searches overlap


@dataclass(frozen=True, eq=False)
class Sort:
    keys: Var
    positions: Var

    @property
    def shape(self) -> tuple[int, ...]:
        return ir.shape_of(self.keys)

    @property
    def is_packed(self) -> bool:
        """Whether a key and its position fit in one word of 64 bits. They take two otherwise."""
        return ir.bytes_of(ir.dtype_of(self.keys)) <= 4


@dataclass(frozen=True)
class SortConfig(Config[Sort]):
    threads: int
    tile: int
    """The most entries that a block sorts in shared memory. It is a power of two."""

    @property
    def length(self) -> int:
        return self.problem.shape[1]

    @property
    def rows(self) -> int:
        return self.problem.shape[0] * self.problem.shape[2]

    @property
    def span(self) -> int:
        return min(self.length, self.tile)

    @property
    def rows_of_a_tile(self) -> int:
        return min(self.rows, self.tile // self.span)

    @property
    def runs(self) -> list[int]:
        """The length of the runs that each launch after the first merges."""
        return [self.tile << level for level in range((-(-self.length // self.tile) - 1).bit_length())]

    @property
    def entry_words(self) -> int:
        return 1 if self.problem.is_packed else 2

    @property
    def scratch_words(self) -> int:
        """Room for the runs that a merge reads, and for those that it writes."""
        return max(_FEWEST_SCRATCH_WORDS, min(2, len(self.runs)) * self.rows * self.length * self.entry_words)

    @property
    def shared_bytes(self) -> int:
        return 2 * self.span * self.rows_of_a_tile * self.entry_words * 8

    @property
    def launches(self) -> dict[str, int]:
        """The blocks of each kernel, in the order of the launches. Each takes the block's shared memory."""
        tiles = -(-self.rows // self.rows_of_a_tile) * -(-self.length // self.span)
        return {"sort_tiles": tiles} | {
            f"merge_{run}": -(-self.rows * self.length // self.threads) for run in self.runs
        }

    def check(self) -> bool | Declined:
        if self.threads > min(self.tile, self.target.max_threads):
            return Declined("the block is larger than its tile, or than the card allows")
        return self.shared_bytes <= self.target.max_shared_bytes or Declined("the tile does not fit shared memory")

    def cost(self) -> float:
        """The steps of all searches, with the multiprocessors that have no tile counted as if they had one."""
        tiles = max(self.launches["sort_tiles"], self.target.cores)
        in_tiles = tiles * self.span * self.rows_of_a_tile * (1 + log2(self.span)) ** 2 / 2
        merging = self.rows * self.length * _GLOBAL_STEP * sum(map(log2, self.runs))
        return (in_tiles + merging) * (1 + abs(log2(self.tile / self.threads / _USUAL_TURNS)) / 10)

    def source(self) -> str:
        constants = {"ROWS": self.rows, "LENGTH": self.length, "INNER": self.problem.shape[2], "SPAN": self.span}
        constants |= {"ROWS_OF_A_TILE": self.rows_of_a_tile, "THREADS": self.threads}
        definitions = [
            f"using Key = {cuda.storage_type(ir.dtype_of(self.problem.keys))};",
            f"#define ENTRY {'PackedEntry' if self.problem.is_packed else 'WideEntry'}",
            files(__package__).joinpath("kernel.cuh").read_text(encoding="utf-8"),
        ]
        halves = "tensor_at<Entry>(scratch)", "tensor_at<Entry>(scratch) + ROWS * LENGTH"
        positions = "tensor_at<int64_t>(positions)"
        bodies = [f"sort_tile((Entry*)shared, tensor_at<Key>(keys), {positions}, {halves[0]})"]
        for level, run in enumerate(self.runs):
            bodies.append(f"merge_runs<{run}>({halves[level % 2]}, {halves[1 - level % 2]}, {positions})")
        heads = (f"{name}(void* shared, void* keys, void* positions, void* scratch)" for name in self.launches)
        return source_of(constants, definitions, dict(zip(heads, bodies, strict=True)))


@dataclass(frozen=True)
class MergeSort(KernelRule[Sort]):
    """Sort rows of any length with a thread for each key, by merging in shared memory and then in global memory."""

    name: str = "merge-sort"

    promise = 28
    may_use_matrix_units = False
    family_suffix = "sort"

    def serves(self, target: Target) -> bool | Declined:
        return target.kind == "cuda" or Declined("needs a cuda target")

    def match(self, func: tirx.PrimFunc, context: Context) -> Sort | Declined:
        blocks = ir.blocks_of(func)[1:]
        if len(blocks) != 1 or SORT_ANNOTATION not in blocks[0].annotations or len(func.params) != 2:
            return Declined("is no sort")
        sort = Sort(*func.params)
        return sort if prod(sort.shape) <= _MOST_KEYS else Declined(f"has more than {_MOST_KEYS} keys")

    def knobs(self, match: Sort, context: Context) -> KnobSpace:
        return SortConfig.space(match, context.target, threads=(128, 256, 512, 1024), tile=(512, 1024, 2048, 4096))

    def lower(self, match: Sort, knobs: Knobs, context: Context) -> Lowered:
        config = SortConfig.of(match, context.target, knobs)
        source = config.source()
        with IRBuilder() as builder, cuda_main([match.keys, match.positions], context.target) as values:
            arguments = [*values.values(), T.alloc_buffer((config.scratch_words,), "uint64").data]
            for number, (name, blocks) in enumerate(config.launches.items()):
                shared_bytes = 8 if number else config.shared_bytes  # only the first uses any
                cuda_launch(name, source, arguments, blocks=blocks, threads=config.threads, shared_bytes=shared_bytes)
        return Lowered(tvm.IRModule({"main": builder.get()}), "tirx")
