"""Back ends that load, run or time kernels in their own way."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import te

import tunespace as ts
from tests.support.plugins import FAULTY, add_one
from tunespace import api, kit
from tunespace.store.store import Store

SPEC = "matmul:32x32x32:f32"


def records(db):
    with Store(db) as store:
        return [record for _, record in store.history()]


def test_only_the_back_ends_stopwatch_is_recorded_and_results_load_through_it(db):
    loads = []

    @dataclass(frozen=True)
    class Slow(api.Backend):
        def device_name(self, target):
            return "simulator"

        def load(self, binary, target):
            loads.append(module := super().load(binary, target))
            slowed = {"main": lambda *arguments: (time.sleep(0.02), module["main"](*arguments))}
            return slowed if module.implements_function("main") else module

        def stopwatch(self, calls, target):
            return lambda repeats: ([call() for call in calls * repeats], 5e-6)[1]

    result = ts.tune(SPEC, components=[Slow("slow")], trials=3, finalists=1, db=db, jobs=1)
    assert {record.seconds for record in records(db)} == {5e-6}
    assert result.kernel
    assert len(loads) == 1


def logging_backend(log, answer=lambda arguments, cycles: api.Execution(arguments, cycles=cycles), pause=0.0):
    """Its runner's cycles are the length of the source. It writes down when each run starts and ends."""

    class Counting(api.DeviceRunner):
        is_deterministic, hertz = True, 2e6

        def run(self, binary, arguments):
            start, tensors = time.time(), list(map(tvm.runtime.tensor, arguments))
            binary.load()["main"](*tensors)
            time.sleep(pause)
            with Path(log).open("a") as file:
                print(binary.digest, start, time.time(), file=file)
            return answer([tensor.numpy() for tensor in tensors], len(binary.source))

    @dataclass(frozen=True)
    class Counted(api.Backend):
        def runner(self, target):
            return Counting()

    return Counted("counted")


def test_a_deterministic_runner_runs_each_candidate_once_and_several_at_a_time(db, tmp_path):
    backend = logging_backend(log := tmp_path / "log", pause=0.4)
    result = ts.tune(SPEC, components=[backend], only="cpu-loops", trials=4, db=db, jobs=2)
    runs = sorted((float(start), float(end), code) for code, start, end in map(str.split, log.read_text().splitlines()))
    assert sorted(code for *_, code in runs) == sorted(record.code for record in records(db))
    assert any(following[0] < run[1] for run, following in zip(runs, runs[1:], strict=False))  # noqa: RUF007
    assert (result.cycles, result.seconds) == (len(result.source), len(result.source) / 2e6)

    a, b = np.random.default_rng(0).normal(size=(2, 32, 32)).astype("f4")
    result.kernel(a, b, out := np.zeros((32, 32), "f4"))
    np.testing.assert_allclose(out, a @ b, atol=1e-4)
    assert len(log.read_text().splitlines()) == 5
    with pytest.raises(ts.TunespaceError, match="A must be float32 of shape"):
        result.kernel(a[:8], b, out)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda arguments, cycles: arguments, "must return an Execution with all 2 arguments"),
        (lambda arguments, cycles: api.Execution(arguments, cycles=0), "gives a time of 0"),
        (lambda arguments, cycles: api.Execution([None, arguments[1][1:]], 1.0), "its argument 2 as an array of"),
        (lambda arguments, cycles: api.Execution([None, arguments[0]], 1.0), r"wrong: y\[0\] is"),
    ],
)
def test_a_runner_that_answers_wrongly_is_named(db, tmp_path, answer, message):
    with pytest.raises(ts.NoValidSchedule, match=message):
        ts.tune(add_one(), components=[logging_backend(tmp_path / "log", answer)], trials=1, db=db, jobs=1)


@dataclass(frozen=True)
class Standalone(kit.LlvmBackend):
    name: str = "standalone"

    def runner(self, target):
        return kit.StandaloneRunner(self, target)


def test_the_standalone_program_shows_a_crash_and_an_overrun(install):
    install("acme", FAULTY)
    options = {"faulty": {"faults": ["segfault", "overrun", "changes-input", "none"]}}
    report = ts.check(add_one(), components=[Standalone()], only="acme", options=options, run=True, jobs=1)
    expected = ["Segmentation fault", "writes past the end of its argument 2", "changes its input: x[7]", "None"]
    assert [part in str(each.reason) for part, each in zip(expected, report.candidates, strict=True)] == [True] * 4


def test_the_standalone_program_passes_scalars_and_narrow_types(db):
    x, scale, shift = te.placeholder((8,), "bfloat16", "x"), te.var("scale", "float32"), te.var("shift", "int32")
    y = te.compute((8,), lambda i: x[i].astype("float32") * scale + shift, "y")
    result = ts.tune(te.create_prim_func([x, scale, shift, y]), components=[Standalone()], trials=1, db=db, jobs=1)
    result.kernel(np.arange(8).astype("bfloat16"), 0.5, -3, out := np.zeros(8, "f4"))
    assert out.tolist() == [i / 2 - 3 for i in range(8)]
