"""WMMA's intrinsics. They are built directly: parsing TVM's own as TVMScript takes twenty seconds."""

from dataclasses import dataclass

from tvm import s_tir, tirx
from tvm.ir import Expr, Var

from tunespace.kit import Fragment, copy_intrinsic, fill_intrinsic, matmul_intrinsic


@dataclass(frozen=True)
class Wmma:
    m: int
    n: int
    k: int
    input: str
    accumulator: str

    def fill(self) -> s_tir.TensorIntrin:
        def emit(c: Var) -> Expr:
            return tirx.tvm_fill_fragment(c.data, self.m, self.n, self.k, _index(c), tirx.const(0, "float32"))

        return fill_intrinsic(self._result(), emit)

    def load(self, operand: str, scope: str, *, transposed: bool) -> s_tir.TensorIntrin:
        def emit(source: Var, fragment: Var) -> Expr:
            pointer = source.access_ptr("r", ptr_type=self.input)
            layout = "col_major" if transposed else "row_major"
            return tirx.tvm_load_matrix_sync(
                fragment.data, self.m, self.n, self.k, _index(fragment), pointer, source.strides[0], layout
            )

        fragment = self._operand(operand, transposed)
        return copy_intrinsic(Fragment(scope, fragment.dtype, fragment.shape), fragment, emit)

    def multiply(self, *, a_transposed: bool, b_transposed: bool) -> s_tir.TensorIntrin:
        def emit(a: Var, b: Var, c: Var) -> Expr:
            return tirx.tvm_mma_sync(c.data, _index(c), a.data, _index(a), b.data, _index(b), c.data, _index(c))

        a, b = self._operand("a", a_transposed), self._operand("b", b_transposed)
        return matmul_intrinsic(a, b, self._result(), emit, a_transposed=a_transposed, b_transposed=b_transposed)

    def store(self, scope: str) -> s_tir.TensorIntrin:
        def emit(c: Var, out: Var) -> Expr:
            pointer = out.access_ptr("w", ptr_type=self.accumulator)
            return tirx.tvm_store_matrix_sync(
                c.data, self.m, self.n, self.k, _index(c), pointer, out.strides[0], "row_major"
            )

        result = self._result()
        return copy_intrinsic(result, Fragment(scope, result.dtype, result.shape), emit)

    def _operand(self, operand: str, transposed: bool) -> Fragment:
        shape = (self.m, self.k) if operand == "a" else (self.k, self.n)
        return Fragment(f"wmma.matrix_{operand}", self.input, shape[::-1] if transposed else shape)

    def _result(self) -> Fragment:
        return Fragment("wmma.accumulator", self.accumulator, (self.m, self.n))


def _index(tile: Var) -> Expr:
    """Which fragment a tile is, in the row-major array of fragments that its buffer becomes."""
    rows, columns = tile.shape
    stride = tile.strides[0]
    return tile.elem_offset // stride // rows * (stride // columns) + tile.elem_offset % stride // columns
