"""Products of bfloat16 and of 8-bit integers on Intel's Advanced Matrix Extensions (AMX)."""

from tunespace.api import Rule, hookimpl
from tunespace_x86_amx.rule import AmxGemm

TUNESPACE_API = 1


@hookimpl
def tunespace_rules() -> list[Rule]:
    return [AmxGemm()]
