"""Load a vector whose lanes lie at computed offsets. TVM would take the offsets apart and load each lane by itself."""

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.target import codegen

from tunespace.kit import ir, smallest

_PERMUTATIONS = {16: ("avx512f", "llvm.x86.avx512.permvar.sf.512"), 8: ("avx2", "llvm.x86.avx2.permps")}
"""For each number of float32 lanes: the feature that permutes them by a vector of positions, and its intrinsic."""

# Resampling and padding read near neighbours. Those take one load and one permutation, and so far less than a gather.
_GATHER = """
define linkonce_odr {vector} @{name}(ptr %data, {offsets} %offsets, i32 %last_start) {{
  %first = extractelement {offsets} %offsets, i32 0
  %start = call i32 @llvm.smin.i32(i32 %first, i32 %last_start)
  %one_start = insertelement {offsets} poison, i32 %start, i32 0
  %starts = shufflevector {offsets} %one_start, {offsets} poison, {offsets} zeroinitializer
  %picks = sub {offsets} %offsets, %starts
  %outside = icmp uge {offsets} %picks, <{limits}>
  %is_far = call i1 @llvm.vector.reduce.or.v{lanes}i1({mask} %outside)
  br i1 %is_far, label %far, label %near
near:
  %address = getelementptr float, ptr %data, i32 %start
  %window = load {vector}, ptr %address, align 4
  %picked = call {vector} @{permute}({vector} %window, {offsets} %picks)
  ret {vector} %picked
far:
  %addresses = getelementptr float, ptr %data, {offsets} %offsets
  %gathered = call {vector} @llvm.masked.gather({pointers} %addresses, i32 4, {mask} <{truths}>, {vector} poison)
  ret {vector} %gathered
}}
declare i32 @llvm.smin.i32(i32, i32)
declare i1 @llvm.vector.reduce.or.v{lanes}i1({mask})
declare {vector} @{permute}({vector}, {offsets})
declare {vector} @llvm.masked.gather({pointers}, i32, {mask}, {vector})
"""


def can_gather(source: Var, lanes: int) -> bool:
    """Whether `gather` serves a buffer on TVM's current target."""
    is_suited = ir.dtype_of(source) == "float32" and smallest(*ir.shape_of(source)) >= lanes and lanes in _PERMUTATIONS
    return is_suited and bool(codegen.target_has_features(_PERMUTATIONS[lanes][0]))


def gather(into: Var, source: Var, offsets: Expr) -> None:
    """In TVM's IR builder: fill a buffer of one vector's size with the elements of `source` at `offsets`."""
    (lanes,) = ir.shape_of(into)
    name, elements = f"tunespace_gather{lanes}", {"vector": "float", "offsets": "i32", "mask": "i1", "pointers": "ptr"}
    types = {role: f"<{lanes} x {element}>" for role, element in elements.items()}
    limits, truths = (", ".join([constant] * lanes) for constant in (f"i32 {lanes}", "i1 true"))
    parts = {"name": name, "lanes": lanes, "permute": _PERMUTATIONS[lanes][1], "limits": limits, "truths": truths}
    with T.attr(0, "pragma_import_llvm", _GATHER.format(**types, **parts)):
        data, last_start = tirx.address_of(tirx.BufferLoad(source, [0])), source.shape[0] - lanes
        vector = tirx.call_extern(f"float32x{lanes}", name, data, offsets, last_start)
        T.buffer_store(into, vector, [tirx.Ramp(0, 1, lanes)])
