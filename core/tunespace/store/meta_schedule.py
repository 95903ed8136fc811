"""MetaSchedule's JSON database: two files of one JSON value a line. TVM's own reader fails on any bad line."""

import base64
import json
from dataclasses import dataclass
from math import isfinite
from statistics import fmean
from typing import Any

import tvm
from tvm.s_tir import meta_schedule as ms

from tunespace.api import Target
from tunespace.errors import summary
from tunespace.workloads.stored import read_ir

WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"

_FAILED = 1e9  # stock records a candidate that did not build or run as taking 1e10 seconds


@dataclass(frozen=True)
class StockRecord:
    workload: int
    """The position of the record's workload in the workloads' file, from 0."""
    instructions: Any
    seconds: float
    target: Any


def read_workload(line: str) -> tvm.tirx.PrimFunc:
    """Read a line of the workloads' file. The ValueError for a bad line names the cause."""
    try:
        _, encoded = _parsed(line)
        text = base64.b64decode(encoded, validate=True)[8:].decode()  # its length comes first
        version = _parsed(text).get("metadata", {}).get("tvm_version", "an older release")
    except (TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"it is no workload ({summary(error)})") from None
    try:
        (func,) = read_ir(text).functions.values()  # type: ignore[attr-defined]
    except Exception as error:
        raise ValueError(
            f"TVM {tvm.__version__} cannot read this function, which {version!s:.30} wrote: {summary(error, 100)}"
        ) from None
    if not isinstance(func, tvm.tirx.PrimFunc):
        raise ValueError("it holds no TIR function")
    return func


def read_record(line: str) -> StockRecord:
    """Read a line of the records' file. The ValueError for a bad line names the cause."""
    value = _parsed(line)
    try:
        workload, ((instructions, decisions), times, target, _) = value
        if not all(len(instruction) == 4 for instruction in instructions):
            raise TypeError
        record = StockRecord(int(workload), [instructions, decisions], fmean(map(float, times or [_FAILED])), target)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("it does not have the form [workload, [trace, times, target, arguments]]") from None
    if not (isfinite(record.seconds) and 0 < record.seconds < _FAILED):
        raise ValueError("its candidate failed, or was never timed")
    return record


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text) - 1 or error.msg.startswith("Unterminated")
        raise ValueError("it is cut off" if cut else f"it is not JSON: {error.msg} at column {error.colno}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def stock_module(func: tvm.tirx.PrimFunc) -> tvm.IRModule:
    """The form under which stock TVM looks `func` up."""
    return tvm.get_global_func("tvm.s_tir.meta_schedule.normalize_mod")(func)


def workload_line(mod: tvm.IRModule) -> str:
    return json.dumps(ms.database.Workload(mod).as_json())


def record_line(workload: int, instructions: Any, seconds: float, target: Target, func: tvm.tirx.PrimFunc) -> str:
    arguments = [argument.as_json() for argument in ms.arg_info.ArgInfo.from_prim_func(func)]
    record = [instructions, [seconds], json.loads(str(target.tvm)), arguments]
    return json.dumps([workload, record], separators=(",", ":"), default=lambda decision: decision.value)
