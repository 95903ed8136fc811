"""One setting of the knobs: how attention is cut up on a CPU, and how long that should take."""

from dataclasses import dataclass
from math import ceil, gcd, log2

from tunespace.api import Declined
from tunespace.kit import Config, RunTimeSize, largest
from tunespace_attention.expressions import mentions
from tunespace_attention.problem import Attention

_FEWEST_LANES = 4  # every vector unit holds as many float32
_MOST_HEIGHT = 12  # enough sums to keep the multipliers busy, even in a tile that is one vector wide
_L1_BYTES = 32 << 10

# The cost model's figures, in cycles unless they say otherwise.
_PER_CYCLE = 2  # multiply-adds that start in a cycle, and also loads
_SUM_LATENCY = 4.0
_PER_LOAD = 0.1  # even where the multiply-adds are the limit
_PER_TILE = 30  # to enter and leave a tile's loop
_PER_WEIGHT = 9  # for the maximum, the exponential and the total of a vector of scores
_PER_TRANSPOSED_VECTOR = 8
_PER_SHUFFLED_SUM = 2  # for each key, to add up the lanes of its products
_PER_ROW_AND_BLOCK = 80  # where the maximum has to be taken across lanes
_PER_TASK = 500
_OUTER_BYTES_PER_CYCLE = 24
_PAST_L1 = 1.03  # the slowdown when a block's weights do not fit the L1 cache


@dataclass(frozen=True)
class AttentionConfig(Config[Attention]):
    """A strip is the rows of a batch that one task computes."""

    lanes_along: str
    """What the lanes of a vector of scores are: `rows` or `keys`."""
    height: int
    """Scalars in the tile of sums that stays in registers. With lanes along the keys, these are a strip's rows."""
    vectors: int
    """The width of that tile, in vector registers. With lanes along the rows, these hold a strip's rows."""
    block: int
    """About how many keys have their scores computed at a time."""

    @property
    def rows(self) -> int:
        return self.problem.rows

    @property
    def lanes(self) -> int:
        """With lanes along the keys, vectors are narrowed until they divide a key and a value."""
        problem, held = self.problem, max(_FEWEST_LANES, self.target.vector_bits // 32)
        widest = 2 ** int(log2(held))  # the moves between lanes need a power of two
        return widest if self.lanes_along == "rows" else gcd(widest, problem.depth.extent, problem.column.extent)

    @property
    def strip_rows(self) -> int:
        return self.vectors * self.lanes if self.lanes_along == "rows" else self.height

    @property
    def strips(self) -> int:
        return ceil(self.rows / self.strip_rows)

    @property
    def last_strip_rows(self) -> int:
        """The rows that the last strip of a batch computes, padding included."""
        if self.lanes_along == "keys":
            return self.strip_rows
        return ceil((self.rows - (self.strips - 1) * self.strip_rows) / self.lanes) * self.lanes

    @property
    def lower_strips(self) -> list[int]:
        """The numbers of rows that the last strip may compute, other than that of a whole strip."""
        if isinstance(self.rows, RunTimeSize):
            return list(range(self.lanes, min(self.strip_rows, largest(self.rows) + self.lanes), self.lanes))
        return [self.last_strip_rows] if self.last_strip_rows < self.strip_rows else []

    @property
    def keys_in_block(self) -> int:
        """The keys are shared evenly among the blocks, in whole tiles or vectors."""
        keys, unit = largest(self.problem.key.extent), self.height if self.lanes_along == "rows" else self.lanes
        return ceil(keys / ceil(keys / self.block) / unit) * unit

    @property
    def scores_by_row(self) -> bool:
        """Whether the step from a product to a score depends on the row."""
        return mentions(self.problem.score, *(axis.var for axis in (self.problem.position, *self.problem.heads)))

    def height_for(self, vectors: int) -> int:
        """The height of the tiles of a strip. A narrower last strip has registers to spare for a taller tile."""
        return max(self.height, min(self.height * (self.vectors // vectors), _MOST_HEIGHT))

    def check(self) -> bool | Declined:
        problem = self.problem
        if (self.height + 1) * self.vectors + 1 > self.target.registers:
            return Declined("the tile does not fit the registers")
        if self.lanes_along == "rows":
            return (self.vectors - 1) * self.lanes < self.rows or Declined("the tile is larger than the problem")
        if 1 not in (problem.k.layout[problem.depth], problem.k.layout[problem.key]):
            return Declined("lanes along the keys need keys that are contiguous in one direction")
        if problem.v.layout[problem.column] != 1:
            return Declined("lanes along the keys need contiguous values")
        if self.lanes < _FEWEST_LANES:
            return Declined(f"lanes along the keys need head sizes that {_FEWEST_LANES} divides")
        if (
            self.height > self.rows
            or self.vectors * self.lanes > problem.column.extent
            or self.lanes > problem.key.extent
        ):
            return Declined("the tile is larger than the problem")
        return True

    def cost(self) -> float:
        """Cycles of the busiest core."""
        problem = self.problem
        # The middle strip stands for all of them, as causal masks make the work grow evenly.
        positions = min(ceil(self.strip_rows / problem.group), problem.position.extent)
        first = (problem.position.extent - positions) // 2
        keys = max(1, problem.keys_seen(first, first + positions - 1))
        strip = self._cost_along_rows if self.lanes_along == "rows" else self._cost_along_keys
        batch = (self.strips - 1) * strip(self.strip_rows, keys) + strip(self.last_strip_rows, keys)
        return ceil(problem.batches * self.strips / self.target.cores) * (batch / self.strips + _PER_TASK)

    def _cost_along_rows(self, rows: int, keys: int) -> float:
        depth, columns, vectors = self.problem.depth.extent, self.problem.column.extent, rows // self.lanes
        height, blocks = self.height_for(vectors), ceil(keys / self.keys_in_block)
        products = ceil(keys / height) * _tile_cost(height, vectors, depth)
        whole, rest = divmod(columns, height)
        sums = whole * _tile_cost(height, vectors, keys / blocks) + bool(rest) * _tile_cost(
            rest, vectors, keys / blocks
        )
        others = vectors * (keys * _PER_WEIGHT + (depth + columns) * _PER_TRANSPOSED_VECTOR)
        slowdown = _PAST_L1 if 4 * self.keys_in_block * rows > _L1_BYTES else 1
        return (products + blocks * sums + others) * slowdown

    def _cost_along_keys(self, rows: int, keys: int) -> float:
        depth, columns, lanes = self.problem.depth.extent, self.problem.column.extent, self.lanes
        blocks = ceil(keys / self.keys_in_block)
        products = rows * keys * (depth / lanes / _PER_CYCLE + _PER_SHUFFLED_SUM)
        sums = blocks * ceil(columns / lanes / self.vectors) * _tile_cost(rows, self.vectors, keys / blocks)
        weights = rows * (keys / lanes * _PER_WEIGHT + blocks * _PER_ROW_AND_BLOCK)
        return products + sums + weights + 4 * keys * (depth + columns) / _OUTER_BYTES_PER_CYCLE


def _tile_cost(height: int, vectors: int, steps: float) -> float:
    sums, loads = height * vectors, height + vectors
    return steps * (max(sums / _PER_CYCLE, loads / _PER_CYCLE, _SUM_LATENCY) + _PER_LOAD * loads) + _PER_TILE + sums
