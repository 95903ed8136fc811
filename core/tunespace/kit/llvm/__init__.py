"""Compiling for any processor through the LLVM that is inside TVM, and running on this one."""
