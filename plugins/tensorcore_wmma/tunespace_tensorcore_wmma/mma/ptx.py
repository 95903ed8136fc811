"""The PTX instructions, as calls in TIR.

A fragment is 16 rows or columns by 32 bytes of K, which each lane of a warp holds in four registers. The product of
two is 16 by 16 sums, of which each lane holds eight.
"""

from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script import tirx as script

from tunespace.kit import ir

WARP = 32
FRAGMENT = 16
FRAGMENT_K_BYTES = 32
VECTOR_BYTES = 16
OPERAND_REGISTERS, SUMS = 4, 8
LEAST_SM = 80

SUM_TYPES = {"float16": "float32", "bfloat16": "float32", "int8": "int32"}
_SHAPE_AND_TYPES = {
    "float16": "m16n8k16.row.col.f32.f16.f16.f32",
    "bfloat16": "m16n8k16.row.col.f32.bf16.bf16.f32",
    "int8": "m16n8k32.row.col.s32.s8.s8.s32",
}

_MULTIPLY = """(void* sums, const void* left, const void* right) {
  const unsigned* a = (const unsigned*)left;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    SUM* c = (SUM*)sums + 4 * half;
    const unsigned* b = (const unsigned*)right + 2 * half;
    asm volatile("mma.sync.aligned.KIND {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+REG"(c[0]), "+REG"(c[1]), "+REG"(c[2]), "+REG"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}"""
_LOAD = """(void* fragment, const void* row) {
  unsigned* x = (unsigned*)fragment;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4TRANSPOSE.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(unsigned(__cvta_generic_to_shared(row)))
               : "memory");
}"""
_COPY = """(void* to, const void* from, bool is_inside) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :: "r"(unsigned(__cvta_generic_to_shared(to))), "l"(from), "r"(is_inside ? 16 : 0));
}"""
_WIDEN = """(void* sums) {
  SUM* c = (SUM*)sums;
  const bool is_odd = threadIdx.x % 2;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const SUM theirs = __shfl_xor_sync(0xffffffff, is_odd ? c[i] : c[4 + i], 1);
    c[i] = is_odd ? theirs : c[i];
    c[4 + i] = is_odd ? c[4 + i] : theirs;
  }
}"""
_COMMIT = """() { asm volatile("cp.async.commit_group;"); }"""
_WAIT = """() {
  asm volatile("cp.async.wait_group PENDING;" ::: "memory");
  __syncthreads();
}"""


def multiply(dtype: str, sums: Expr, a: Expr, b: Expr) -> Expr:
    """Add the product of two fragments to `sums`. Each argument is the address of a lane's registers."""
    sum_type, register = ("int", "r") if dtype == "int8" else ("float", "f")
    text = _MULTIPLY.replace("KIND", _SHAPE_AND_TYPES[dtype]).replace("SUM", sum_type).replace("REG", register)
    return _call(f"mma_sync_{dtype}", text, sums, a, b)


def load(fragment: Expr, row: Expr, *, along_k: bool) -> Expr:
    """Fill a fragment from shared memory. Each lane gives the address of the 16 bytes that `row_of` names."""
    suffix = "" if along_k else "trans"
    return _call(f"ldmatrix{suffix}", _LOAD.replace("TRANSPOSE", suffix and f".{suffix}"), fragment, row)


def row_of(lane: Expr, operand: str, *, along_k: bool) -> tuple[Expr, Expr]:
    """The row of a fragment as it lies in memory, and which of that row's two vectors, that a lane points to."""
    low, high = lane // 8 % 2, lane // 16
    across, k = (low, high) if operand == "a" else (high, low)
    return (across * 8 + lane % 8, k) if along_k else (k * 8 + lane % 8, across)


def pair_of(lane: Expr, pair: Expr) -> tuple[Expr, Expr]:
    """The row and first column of one of a lane's four pairs of neighbouring sums."""
    return pair % 2 * 8 + lane // 4, pair // 2 * 8 + lane % 4 * 2


def widen(dtype: str, sums: Expr) -> Expr:
    """Neighbouring lanes swap pairs, so that each has four neighbouring sums of a row, and stores fill sectors."""
    return _call(f"widen_{dtype}", _WIDEN.replace("SUM", "int" if dtype == "int8" else "float"), sums)


def four_of(lane: Expr, four: Expr) -> tuple[Expr, Expr]:
    """The row and first column of a lane's pairs `four` and `four + 2`, after `widen` has swapped them."""
    return four * 8 + lane // 4, lane % 2 * 8 + lane % 4 // 2 * 4


def copy(to: Expr, source: Expr, is_inside: Expr) -> Expr:
    """Start to copy 16 bytes to shared memory. Outside the tensor it writes zeros, and reads nothing."""
    return _call("copy_async", _COPY, to, source, is_inside)


def commit() -> Expr:
    return _call("commit_copies", _COMMIT)


def wait(pending: int) -> Expr:
    """Wait for the whole block's copies, except those of the last `pending` commits."""
    return _call(f"await_all_but_{pending}", _WAIT.replace("PENDING", str(pending)))


def address(buffer: Var, *indices: Expr) -> Expr:
    """The address of an element. TVM does not count this as an access, and so puts no barrier around it."""
    return tirx.address_of(tirx.BufferLoad(buffer, list(indices)))


def registers(buffer: Var, offset: Expr | int = 0) -> Expr:
    """A pointer into an array of registers. Given a plain address, TVM would shrink the array to that element."""
    return buffer.access_ptr("rw", ptr_type=ir.dtype_of(buffer), offset=offset)


def _call(name: str, text: str, *arguments: Expr) -> Expr:
    return script.cuda.func_call(name, *arguments, source_code=f"__device__ __forceinline__ void {name}{text}\n")
