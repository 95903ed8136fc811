"""The values that go to memory. Every other value is computed by each kernel that reads it."""

from collections.abc import Collection, Mapping, Sequence

from tunespace.kit import ir, ops
from tunespace.kit.ops import Kind, Value
from tunespace.passes.fusion.expressions import expression_size
from tunespace.passes.traffic import VECTOR_BYTES, Readers, only_widens, usual_count, wants_in_memory

_VIEWS = ("reshape", "transpose", "broadcast_to", "strided_slice")
_SLOW_FUNCTIONS = (*ops.FLOAT_FUNCTIONS, "gelu", "silu", "softplus", "expm1")

_SMALL = 1 << 14  # elements: a kernel on so few takes no longer than its launch
_MOST_REPEATED_STEPS = 8
_LONG_IN_LARGEST = 8  # an expression is long if only this many of it fit the largest
_LARGE, _WIDE_BROADCAST = 1 << 18, 8


def stored_values(
    values: Sequence[Value], readers: Readers, roots: Collection[Value], ends: Mapping[Value, Value], largest: int
) -> set[Value]:
    """The roots, the ends of the epilogues, and the values that their readers cannot or should not compute.

    A reshape needs no memory of its own, so its operand stands for it. No expression exceeds `largest` operations.
    """
    stored = {*roots, *ends.values()}
    repeatable, slow = _repeatable(values), _slow(values, ends, largest // _LONG_IN_LARGEST)
    kernels: dict[Value, set[Value]] = {}
    read_through: set[Value] = set()  # the views that a matmul applies to its operand
    for value in reversed(values):
        own = {kernel for reader in readers[value] for kernel in kernels[reader]}
        if value not in ends and value.op.kind is not Kind.STORED:
            is_operand = any(reader.op.name == "matmul" or reader in read_through for reader in readers[value])
            if (
                (len(own) > 1 and value not in repeatable)
                or any(wants_in_memory(x, value) and x.op.name != "matmul" for x in readers[value])
                or (is_operand and not _suits_a_matmul(value, ends))
                or (value in slow and any(_spreads(reader, value) for reader in readers[value]))
                or _gives_gathers_whole_rows(value, readers)
            ):
                stored.add(value)
            elif is_operand and value not in stored:
                read_through.add(value)
        if value.op.name == "reshape" and value in stored:
            stored.add(value.inputs[0])
        kernels[value] = {value} if value in stored else own
    _limit_expressions(values, stored, ends, largest)
    return {under_reshapes(value) for value in stored}


def floats_behind_keys(values: Sequence[Value], stored: Collection[Value]) -> set[Value]:
    """The computed floats whose bits go to memory as integers, as the keys of a sort or a maximum do.

    A float's last bits depend on the schedule, and integers are checked exactly. So the kernel that makes the keys has
    to read these floats from memory, or right candidates would fail their check.
    """
    behind: dict[Value, set[Value]] = {}
    for value in (value for value in values if not value.is_float):
        behind[value] = {each for x in value.inputs for each in behind.get(x, ())}
        if value.op.name == "reinterpret" and (source := value.inputs[0]).is_float:
            while _is_view(source) or only_widens(source):
                source = source.inputs[0]
            behind[value].add(source)
    return {x for value in stored for x in behind.get(value, ()) if x.op.kind not in (Kind.STORED, Kind.GENERATED)}


def under_reshapes(value: Value) -> Value:
    return under_reshapes(value.inputs[0]) if value.op.name == "reshape" else value


def _repeatable(values: Sequence[Value]) -> set[Value]:
    """The values that several kernels may each compute, since storing them would cost more."""
    free: set[Value] = set()  # these read no tensor
    steps: dict[Value, int] = {}  # for a small value near the model's inputs: the operations that make it
    for value in values:
        is_light = value.op.kind in (Kind.GENERATED, Kind.ELEMENTWISE, Kind.MOVEMENT)
        if ops.is_literal(value) or (is_light and free.issuperset(value.inputs)):
            free.add(value)
        if value.op.kind is Kind.STORED:
            steps[value] = 0
        elif is_light and usual_count(value) <= _SMALL and all(x in steps for x in value.inputs):
            total = 1 + sum(steps[x] for x in set(value.inputs))
            steps |= {value: total} if total <= _MOST_REPEATED_STEPS else {}
    return {*free, *steps, *(value for value in values if _is_view(value) or only_widens(value))}


def _is_view(value: Value) -> bool:
    """Whether a value only changes how its operand is indexed. Picking by one index is a slice at a stored offset."""
    return value.op.name in _VIEWS or (value.op.name == "take" and all(x.count == 1 for x in value.inputs[1:]))


def _slow(values: Sequence[Value], ends: Mapping[Value, Value], longest: int) -> set[Value]:
    """The values outside any epilogue whose expressions call a transcendental function, or are longer than this."""
    slow, sizes = set[Value](), dict[Value, int]()
    for value in values:
        size = 1 if value in ends else expression_size(value, [sizes[x] for x in value.inputs])
        sizes[value] = min(size, longest + 1)
        is_slow = value.op.name in _SLOW_FUNCTIONS or size > longest or not slow.isdisjoint(value.inputs)
        if is_slow and value not in ends:
            slow.add(value)
    return slow


def _spreads(reader: Value, value: Value) -> bool:
    """Whether `reader` would compute each element of `value` many times, and has enough elements for that to matter."""
    if reader.op.name == "scatter":  # it computes each update once, however large its result is
        return False
    return usual_count(reader) >= max(_LARGE, _WIDE_BROADCAST * usual_count(value))


def _gives_gathers_whole_rows(value: Value, readers: Readers) -> bool:
    """Whether a transposition pays for its kernel, since gathers then fetch vectors instead of scattered elements."""
    if value.op.name != "transpose" or not ops.is_at_least(value.shape[-1] * ir.bytes_of(value.dtype), VECTOR_BYTES):
        return False
    fastest, gathered = value.attributes["order"].index(value.rank - 1), 0
    for source in (value, *filter(only_widens, readers[value])):
        for gather in (x for x in readers[source] if x.op.name == "take" and x.inputs[0] is source):
            first = gather.attributes["axis"]
            if first <= fastest < first + len(gather.inputs) - 1 < value.rank:
                gathered += usual_count(gather)
    return gathered >= max(_LARGE, 2 * usual_count(value))


def _suits_a_matmul(value: Value, ends: Mapping[Value, Value]) -> bool:
    """Whether a value is a view that a matmul can read through: one with even strides, and rows of whole vectors."""
    name = value.op.name
    if name not in _VIEWS:
        return False
    source = value.inputs[0]
    if name == "transpose":  # one of the two axes of the matrices has to run along the rows in memory
        return value.rank - 1 in value.attributes["order"][-2:]
    if name == "broadcast_to":
        return source.shape[-2:] == value.shape[-2:]
    if name == "reshape":  # any other reshape is a view of memory already
        runs = ops.matching_runs(value.shape, source.shape)
        only_splits = all(len(axes) == 1 for _, axes in runs) and value.shape[-1] != 1
        return only_splits and source.op.name == "strided_slice" and _suits_a_matmul(source, ends)
    slices = list(zip(*(value.attributes[key] for key in ("axes", "starts", "steps")), strict=True))
    along_rows = [size for axis, start, _ in slices if axis == value.rank - 1 for size in (start, value.shape[-1])]
    sizes = (source.shape[-1], *along_rows)
    if ops.symbols_in([tuple(slices), sizes]) or any(step != 1 for _, _, step in slices):
        return False
    is_in_memory = (under := under_reshapes(source)) in ends or under.op.kind is Kind.STORED
    return is_in_memory and all(size * ir.bytes_of(value.dtype) % VECTOR_BYTES == 0 for size in sizes)


def _limit_expressions(values: Sequence[Value], stored: set[Value], ends: Mapping[Value, Value], largest: int) -> None:
    sizes: dict[Value, int] = {}
    for value in values:
        while True:
            sizes[value] = expression_size(value, [1 if x in stored else sizes[x] for x in value.inputs])
            movable = [x for x in value.inputs if x not in stored and x not in ends and sizes[x] > 1]
            if sizes[value] <= largest or not movable:
                break
            stored.add(max(movable, key=sizes.__getitem__))
