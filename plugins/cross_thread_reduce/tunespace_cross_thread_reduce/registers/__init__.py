"""Row kernels written out as TIR: 128-bit loads, a row kept in registers, and several blocks for a long one."""

from tunespace_cross_thread_reduce.registers.rule import RegisterRows
from tunespace_cross_thread_reduce.registers.strided import StridedReduce

__all__ = ["RegisterRows", "StridedReduce"]
