"""What both GPU kernels require of attention, and the parts of their knobs that they share."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from tvm import tirx

from tunespace.api import Declined
from tunespace.kit import Config, common_divisor, cuda, ir, largest
from tunespace_attention.expressions import HALVES
from tunespace_attention.gpu.functions import Functions
from tunespace_attention.problem import Attention
from tunespace_attention.reading import NOT_IN_PLACE, find_attention

ORDERS = ("batches", "sections", "longest")
"""Tiles run batch by batch, or longest first: within sections whose keys fit in the cache, or among all."""

PIECE = 8
"""The elements in 16 bytes, which is what one copy moves."""

_LARGEST_HEAD = 256
_MOST_ROWS = 2**24  # so that the kernels' counts of rows, tiles and splits fit in 32 bits
_USUAL_CACHE_BYTES = 40 << 20
_SECTION_SHARE = 3  # the keys of a section may take up this part of the cache


@dataclass(frozen=True, eq=False)
class GpuAttention:
    attention: Attention
    functions: Functions

    @cached_property
    def _keys_by_tile(self) -> dict[tuple[int, int], list[int]]:
        return {}

    def keys_of_tiles(self, tile_rows: int, packed: int) -> list[int]:
        """About how many keys each tile of one pack of heads sees, for a sample of at most 32 tiles."""
        if (tile_rows, packed) not in self._keys_by_tile:
            rows = self.attention.position.extent * packed
            starts = range(0, rows, tile_rows * ceil_div(rows, 32 * tile_rows))
            spans = ((start // packed, (min(start + tile_rows, rows) - 1) // packed) for start in starts)
            self._keys_by_tile[tile_rows, packed] = [self.attention.keys_seen(*span) for span in spans]
        return self._keys_by_tile[tile_rows, packed]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def require_among(rule: object, **possible: Collection[int | str]) -> None:
    """Refuse an option of a rule that is empty, or that holds a value which is not possible."""
    for option, values in possible.items():
        if not getattr(rule, option) or any(value not in values for value in getattr(rule, option)):
            raise ValueError(f"{option} must hold some of {list(values)}")


def find_gpu_attention(func: tirx.PrimFunc) -> GpuAttention | Declined:
    if isinstance(found := find_attention(func), Declined):
        return found
    dtypes = sorted({tensor.dtype for tensor in (found.q, found.k, found.v)})
    if len(dtypes) > 1 or dtypes[0] not in HALVES:
        return Declined(f"its queries, keys and values are {' and '.join(dtypes)}, and not all float16 or all bfloat16")
    if not found.rounds_weights and found.out.dtype not in HALVES:
        return Declined("it keeps both its weights and its result in float32, and tensor cores would round the weights")
    for size in (found.depth.extent, found.column.extent):
        if size % PIECE or size > _LARGEST_HEAD:
            return Declined(f"its head size is {size}; the kernels take multiples of {PIECE} up to {_LARGEST_HEAD}")
    for tensor, along in ((found.q, found.depth), (found.k, found.depth), (found.v, found.column)):
        if tensor.layout[along] != 1:
            return Declined(
                f"{NOT_IN_PLACE}: the elements of a head are not next to each other in {tensor.buffer.name}"
            )
        others = [stride for axis, stride in tensor.layout.factors.items() if axis is not along]
        if any(distance % PIECE for distance in (tensor.layout.offset, *others)):
            return Declined(f"{NOT_IN_PLACE}: the heads in {tensor.buffer.name} do not start at multiples of 16 bytes")
    if max(largest(found.batches * found.rows), largest(found.key.extent)) > _MOST_ROWS:
        return Declined(f"it has more than {_MOST_ROWS} rows or keys")
    try:
        cuda.storage_type(found.out.dtype)
        return GpuAttention(found, Functions(found))
    except cuda.Unsupported as error:
        return Declined(f"it uses {error}, which has no translation to CUDA here")


@dataclass(frozen=True)
class TiledConfig(Config[GpuAttention]):
    tile_rows: int
    tile_keys: int
    queries: str
    """Where the first product finds the queries: in `registers`, or in `shared` memory."""
    order: str

    @property
    def attention(self) -> Attention:
        return self.problem.attention

    @property
    def packed(self) -> int:
        """How many of the heads that share their keys also share a tile."""
        return self.attention.group

    @property
    def tiles(self) -> int:
        each = ceil_div(self.attention.position.extent * self.packed, self.tile_rows)
        return self.attention.batches * self.attention.group // self.packed * each

    @property
    def steps(self) -> float:
        """The mean number of blocks of keys in a tile."""
        keys = self.problem.keys_of_tiles(self.tile_rows, self.packed)
        return sum(max(1, ceil_div(count, self.tile_keys)) for count in keys) / len(keys)

    @property
    def key_bytes(self) -> int:
        """The size of one batch's keys and values."""
        sizes = self.attention.depth.extent + self.attention.column.extent
        return largest(self.attention.key.extent) * sizes * ir.bytes_of(self.attention.k.dtype)

    def section_of(self, order: str) -> int:
        """The number of batches whose tiles are sorted together."""
        cache = int(self.target.attributes.get("l2_cache_size_bytes") or _USUAL_CACHE_BYTES)
        batches, fitting = largest(self.attention.batches), max(1, cache // _SECTION_SHARE // self.key_bytes)
        return {"batches": 1, "sections": ceil_div(batches, ceil_div(batches, fitting)), "longest": batches}[order]

    @property
    def repeats_an_order(self) -> bool:
        earlier = ORDERS[: ORDERS.index(self.order)]
        return self.section_of(self.order) in map(self.section_of, earlier)

    @property
    def constants(self) -> dict[str, int | bool]:
        """The constants of the CUDA source that are fixed when it is compiled."""
        first_moves, end_moves = self.attention.row_bounds
        return {
            "GROUP": int(self.attention.group),
            "OUT_STRIDE": int(self.attention.out.layout[self.attention.column]),
            "POSITIONS_FACTOR": common_divisor(self.attention.position.extent),
            "KEYS_FACTOR": common_divisor(self.attention.key.extent),
            "TILE_ROWS": self.tile_rows,
            "TILE_KEYS": self.tile_keys,
            "PACKED": self.packed,
            "QUERIES_IN_REGISTERS": self.queries == "registers",
            "SECTION": self.section_of(self.order),
            "LAST_IS_LONGEST": end_moves or not first_moves,
        }
