"""Where a tensor intrinsic's description differs from the block that it was to replace.

TVM prints both in full, and adds notes from the inside of its comparison. This reads that text.
"""

import re
from collections.abc import Iterator

_BLOCK, _DESCRIPTION = "The pattern attempting to be matched:", "Does not match the tensorize description:"


def intrinsic_mismatch(error: BaseException) -> str | None:
    """The first difference behind a failed `tensorize`, or None if `error` is another."""
    block, found, description = str(error).partition(_BLOCK)[2].partition(_DESCRIPTION)
    if not found:
        return None
    return f"the intrinsic does not match the block: {next(_differences(block, description))}"


def _differences(block: str, description: str) -> Iterator[str]:
    if "T.init()" in block and "T.init()" not in description:
        yield "the block still has its initial store; split that off first, by decompose_reduction"
    if (theirs := _extents(description)) != (ours := _extents(block)):
        yield f"its loops run over {theirs}, and the block's over {ours}"
    if (theirs := _kinds(description)) != (ours := _kinds(block)):
        yield f"its axes are {theirs} (S is spatial, R is reduced), and the block's are {ours}"
    if "T.where(" in block:
        yield "the block has a predicate, because a split does not divide its loop; pad first, by pad_einsum"
    pattern = r"buffer mismatch: (\S+) vs \S+, dtypes: T\.(\S+) vs T\.(\S+), scope\(\): (\S+) vs (\S+)"
    if found := re.search(pattern, description):
        name, our_type, their_type, our_scope, their_scope = found.groups()
        yield f"it has {their_type} in scope {their_scope} where the block has {name}, {our_type} in scope {our_scope}"
    if (theirs := _regions(description)) != (ours := _regions(block)) and "extent mismatch" in description:
        yield f"it reads {theirs}, and the block reads {ours}"
    yield f"it computes `{_store(description)}`, and the block computes `{_store(block)}`"


def _extents(text: str) -> str:
    loops = re.findall(r"^ *for .* in (?:T\.\w+|range)\((.*)\):$", text, re.MULTILINE)
    return " x ".join(re.sub(r"T\.int64\((\d+)\)", r"\1", ", ".join(loops)).split(", ")) or "nothing"


def _kinds(text: str) -> str:
    """The kinds of the innermost block's axes."""
    axes = re.findall(r'T\.axis\.(?:remap\("(\w+)"|(s|r))', text.rpartition("T.sblock(")[2])
    return "".join(remapped or single for remapped, single in axes).upper()


def _regions(text: str) -> str:
    return next(iter(re.findall(r"T\.reads\((.*)\)", text)), "nothing")


def _store(text: str) -> str:
    return "; ".join(re.findall(r"^ +(\w+\[.*\] = .*)$", text, re.MULTILINE)[-1:])
