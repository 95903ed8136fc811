"""The instructions and tiles of each generation. Those up to sm89 are the ones in CUTLASS's own generator."""

import re
from dataclasses import dataclass
from functools import cache

from tunespace.api import Declined, Numerics

# A tile is written MxNxK/STAGES/WARPS. On sm90, which fills its shared memory with stages, MxNxK/SCHEDULE/CLUSTER.
_SM80_16_BIT = """
    256x128x32/3/4x2 128x256x32/3/2x4 256x64x32/3/4x1 256x64x32/4/4x1 64x256x32/4/1x4 128x128x32/3/2x2 128x128x32/4/2x2
    128x128x32/5/2x2 128x64x32/6/2x2 64x128x32/6/2x2 64x64x32/10/2x2 256x128x64/3/4x2 128x256x64/3/2x4 256x64x64/4/4x1
    64x256x64/4/1x4 128x128x64/4/2x2 256x64x64/3/4x1 64x256x64/3/1x4 128x128x64/3/2x2 128x64x64/3/2x2 64x128x64/3/2x2
    64x64x64/5/2x2"""
_SM80_8_BIT = """
    256x128x64/3/4x2 128x256x64/3/2x4 256x64x64/4/4x1 64x256x64/4/1x4 256x32x64/4/4x1 32x256x64/4/1x4 128x128x64/5/2x2
    128x64x64/6/2x2 64x128x64/6/2x2 128x32x64/6/4x1 32x128x64/6/1x4 64x64x64/10/2x2 256x128x128/3/4x2 128x256x128/3/2x4
    256x64x128/4/4x1 64x256x128/4/1x4 256x32x128/4/4x1 32x256x128/4/1x4 128x128x128/4/2x2 128x64x128/3/2x2
    64x128x128/3/2x2 128x32x128/4/4x1 32x128x128/4/1x4 64x64x128/5/2x2"""
_SM80_TF32 = """
    256x128x16/3/4x2 128x256x16/3/2x4 256x64x16/4/4x1 64x256x16/4/1x4 128x128x16/5/2x2 128x128x16/4/2x2 128x128x16/3/2x2
    128x64x16/6/2x2 64x128x16/6/2x2 64x64x16/10/2x2 256x128x32/3/4x2 128x256x32/3/2x4 256x64x32/4/4x1 64x256x32/4/1x4
    128x128x32/4/2x2 128x128x32/3/2x2 128x64x32/3/2x2 64x128x32/3/2x2 64x64x32/5/2x2"""
_SM80_3XTF32 = """
    128x128x16/4/4x2 128x128x16/3/4x2 256x64x16/3/4x2 64x256x16/3/2x4 128x64x16/4/2x2 64x128x16/4/2x2 64x64x16/3/2x2
    128x128x32/3/4x2 256x64x32/3/4x2 64x256x32/3/2x4 128x64x32/3/2x2 64x128x32/3/2x2 64x64x32/3/2x2"""
_SM80_SIMT = """
    256x128x8/5/4x2 128x256x8/5/2x4 128x128x8/5/4x2 256x128x8/4/4x2 128x256x8/4/2x4 128x128x8/4/4x2 128x64x8/5/2x2
    64x128x8/5/2x2 64x64x8/5/2x1 128x32x8/5/2x1 32x128x8/5/1x2"""
_TWO_STAGES = "256x128x{k}/2/4x2 128x256x{k}/2/2x4 128x128x{k}/2/2x2 64x128x{k}/2/2x2 128x64x{k}/2/2x2 64x64x{k}/2/2x2"
_OLD_SIMT = "128x128x8/2/4x2 128x64x8/2/2x2 64x128x8/2/2x2 64x64x8/2/2x1 128x32x8/2/2x1 32x128x8/2/1x2"
_SM90 = """
    128x256x{k}/cooperative/2x1 256x128x{k}/cooperative/1x2 128x192x{k}/cooperative/2x1 128x128x{k}/cooperative/2x1
    128x128x{k}/cooperative/1x1 128x64x{k}/cooperative/1x1 64x256x{k}/pingpong/2x1 64x128x{k}/pingpong/1x1
    64x64x{k}/pingpong/1x1"""


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    stages: int
    schedule: str
    """The name of sm90's kernel schedule; empty for earlier generations."""
    spread: tuple[int, int]
    """The warps along M and N. On sm90 they are the blocks of a cluster instead."""

    @staticmethod
    @cache
    def named(name: str) -> "Tile":
        m, n, k, middle, rows, columns = re.split("[x/]", name)
        stages, schedule = (int(middle), "") if middle.isdigit() else (0, middle)
        return Tile(int(m), int(n), int(k), stages, schedule, (int(rows), int(columns)))


@dataclass(frozen=True)
class Math:
    """One way to multiply, and the tiles that go with it."""

    sm: int
    instruction: tuple[int, int, int]
    tiles: tuple[str, ...]
    rate: float
    """Multiply-adds that a multiprocessor does in a cycle, roughly."""
    operator: str = "OpMultiplyAdd"

    @property
    def is_simt(self) -> bool:
        return self.instruction == (1, 1, 1)


def maths_for(dtype: str, sm: int, numerics: Numerics) -> dict[str, Math] | Declined:
    """The ways to multiply, by name: those of the oldest generation that `sm` runs natively, and sm90's too."""

    def tiles(text: str, k: int = 0) -> tuple[str, ...]:
        return tuple(text.format(k=k).split())

    found = {}
    if dtype == "float32":
        found["simt"] = (
            Math(80, (1, 1, 1), tiles(_SM80_SIMT), 100) if sm >= 80 else Math(50, (1, 1, 1), tiles(_OLD_SIMT), 60)
        )
        if sm >= 80 and numerics.tf32x3:
            found["3xtf32"] = Math(80, (16, 8, 8), tiles(_SM80_3XTF32), 170, "OpMultiplyAddFastF32")
        if sm >= 80 and numerics.tf32:
            found["tf32"] = Math(80, (16, 8, 8), tiles(_SM80_TF32), 512)
    elif dtype in ("float16", "bfloat16") and sm >= 80:
        # Two stages need no cp.async, which cannot copy less than four bytes.
        found["sm80"] = Math(80, (16, 8, 16), tiles(_SM80_16_BIT) + tiles(_TWO_STAGES, 32), 1024)
        found |= {"sm90": Math(90, (64, 8, 16), tiles(_SM90, 64), 1700)} if sm == 90 else {}
    elif dtype == "float16":
        found["sm75"] = Math(75, (16, 8, 8), tiles(_TWO_STAGES, 32), 512)
    elif dtype in ("int8", "uint8") and sm >= 80:
        found["sm80"] = Math(80, (16, 8, 32), tiles(_SM80_8_BIT), 2048, "OpMultiplyAddSaturate")
        found |= {"sm90": Math(90, (64, 8, 32), tiles(_SM90, 128), 3400)} if sm == 90 else {}
    elif dtype in ("int8", "uint8"):
        found["sm75"] = Math(75, (8, 8, 16), tiles(_TWO_STAGES, 64), 1024, "OpMultiplyAddSaturate")
    if dtype == "bfloat16" and not found:
        return Declined("bfloat16 needs sm80 or later; use float16")
    return found or Declined(f"its operands are {dtype}; cast them to float16, bfloat16, float32 or int8")
