import json

import numpy as np
import pytest
import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms

import tunespace as ts
from tests.support.records import store_first_candidates
from tunespace.operations.export_database import export_database
from tunespace.operations.import_database import import_database
from tunespace.store.meta_schedule import RECORDS, WORKLOADS
from tunespace.store.store import Store
from tunespace.workloads.sources import load_workload


def product(name="C", index="int32"):
    m, n, k = (tvm.tirx.const(x, index) for x in (16, 32, 8))
    a, b, r = te.placeholder((m, k), name=f"{name}a"), te.placeholder((k, n), name=f"{name}b"), te.reduce_axis((0, k))
    return te.create_prim_func([a, b, te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r), name)])


def assert_multiplies(kernel):
    rng = np.random.default_rng(0)
    a, b, c = (tvm.runtime.tensor(rng.normal(size=x).astype("f4")) for x in ((16, 8), (8, 32), (16, 32)))
    kernel(a, b, c)
    np.testing.assert_allclose(c.numpy(), a.numpy() @ b.numpy(), atol=1e-5)


def stock_database(folder, *changes, seconds=1e-3):
    """Written by stock TVM: one record for each way to change the schedule."""
    folder.mkdir(exist_ok=True)
    database, mod = ms.database.JSONDatabase(work_dir=str(folder)), tvm.IRModule({"main": product(index="int64")})
    for rank, change in enumerate(changes, 1):
        sch = tvm.s_tir.Schedule(mod)
        change(sch, *sch.get_loops(sch.get_sblock("C")))
        record = ms.database.TuningRecord(
            sch.trace,
            database.commit_workload(mod),
            [seconds * rank],
            tvm.target.Target({"kind": "llvm", "num-cores": 2}),
            [],
        )
        database.commit_tuning_record(record)
    return folder


def tiled(sch, i, j, k):
    outer, inner = sch.split(j, sch.sample_perfect_tile(j, 2, decision=[4, 8]))
    sch.reorder(outer, k, inner)
    sch.vectorize(inner)


def unrolled(sch, i, j, k):
    sch.annotate(i, "pragma_auto_unroll_max_step", 16)


def test_merged_records_rebuild_under_other_names_and_merging_again_adds_nothing(cli, tmp_path):
    ts.tune(product("C"), trials=1, db=tmp_path / "a.db", only="cpu_tiling/loops")
    ts.tune(product("Other"), trials=2, db=tmp_path / "b.db", only="cpu-microkernel")
    assert json.loads(cli("db", "merge", "a.db", "b.db", "--json").stdout) == {"added": 3}
    assert json.loads(cli("db", "merge", "b.db", "tunespace.db", "--json").stdout) == {"added": 0}
    for db in ("a.db", "b.db", "tunespace.db"):
        assert_multiplies(ts.best(product("Third"), db=tmp_path / db).kernel)
    best = ts.best(product(), db=tmp_path / "tunespace.db").seconds
    assert json.loads(cli("db", "prune", "--keep", 1, "--json").stdout) == {"removed": 2, "kept": 1}
    assert ts.best(product(), db=tmp_path / "tunespace.db").seconds == best


def test_pruning_keeps_the_best_exact_record_beside_a_fast_math_one(db):
    ts.tune(product(), trials=2, db=db)
    ts.tune(product(), trials=4, db=db, numerics={"fast_math": True})
    exact = ts.best(product(), db=db).seconds
    with Store(db, writable=True) as store:
        assert store.prune(1) == 2
    assert ts.best(product(), db=db).seconds == exact


@pytest.mark.parametrize("index", ["int32", "int64"])
def test_stock_tvm_applies_an_exported_database(db, tmp_path, index):
    func, target = product(index=index).with_attr("op_pattern", 4), ts.resolve().target.tvm
    result = ts.tune(func, trials=3, db=db, only="cpu-microkernel")
    assert export_database(db, tmp_path / "out", None, top=5).skipped == []
    sch = ms.tir_integration.compile_tir(ms.database.JSONDatabase(work_dir=str(tmp_path / "out")), func, target)
    assert [x.kind.name for x in sch.trace.insts] == [x.kind.name for x in result.schedule.trace.insts]
    assert_multiplies(tvm.tirx.build(sch.mod, target))
    with pytest.raises(ts.TunespaceError, match="holds a database already"):
        export_database(db, tmp_path / "out", None, top=5)


def test_records_that_stock_has_no_form_for_are_named(nvcc, db, tmp_path):
    space = ts.resolve("nvidia/nvidia-h100", only=["hopper_wgmma", "tensorcore_wmma", "simt_tiling/direct"])
    store_first_candidates(db, space, [load_workload("dense:128x128x128:f16")])
    done = export_database(db, tmp_path / "out", None, top=5)
    reasons = {x.family: x.reason for x in done.skipped}
    assert "kernel rule" in reasons["hopper_wgmma"]
    assert "tensor intrinsics" in reasons["tensorcore_wmma"]
    assert len(ms.database.JSONDatabase(work_dir=str(tmp_path / "out"))) == done.records > 0


def test_what_stock_wrote_is_imported_and_checked_when_used(cli, tmp_path):
    stock_database(tmp_path / "work", tiled, unrolled)
    command = "db", "import", "work", "--target", "host", "--json"
    assert json.loads(cli(*command).stdout) == {"added": 2, "present": 0, "skipped": []}
    assert json.loads(cli(*command).stdout)["present"] == 2
    result = ts.best(product("Mine"), db=tmp_path / "tunespace.db")
    assert (result.family, result.seconds) == ("imported", 1e-3)
    assert "vectorize" in result.trace
    assert_multiplies(result.kernel)


def test_each_line_that_is_skipped_is_named_with_its_cause(db, tmp_path):
    folder = stock_database(tmp_path / "work", tiled, unrolled)
    good, other = (folder / RECORDS).read_text().splitlines()
    lines = [
        good.replace('"C"', '"gone"').replace("0.001", "0.0001"),
        "",
        good[:50],
        good.replace("[0,", "[1,", 1),
        good.replace("[0,", "[7,", 1),
        json.dumps([0, [json.loads(good)[1][0], [1e10], None, None]]),
        "{}",
        other,
    ]
    (folder / RECORDS).write_text("\n".join(lines))
    (folder / WORKLOADS).write_text((folder / WORKLOADS).read_text() + '["1", "AgAAAAAAAAB7fQ=="]\n')
    done = import_database(folder, db, "host")
    causes = ["cannot read this function", "does not replay", "cut off", "workload was skipped", "names workload 7"]
    causes += ["failed", "does not have the form"]
    assert [x.line for x in done.skipped] == [2, 1, 3, 4, 5, 6, 7]
    assert all(cause in x.reason for cause, x in zip(causes, done.skipped, strict=True)), done.skipped
    assert (done.added, ts.best(product(), db=db).seconds) == (1, 2e-3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_database_reads_the_same_however_it_was_saved(db, tmp_path, encoding):
    folder = stock_database(tmp_path / "dépôt", tiled, unrolled)
    for name in (RECORDS, WORKLOADS):
        text = "\r\n\r\n".join((folder / name).read_text().splitlines())
        (folder / name).unlink()
        (folder / name.upper()).write_bytes(text.encode(encoding))
    done = import_database(folder, db)
    assert (done.added, done.skipped) == (2, [])


def padded_by_a_call(sch, i, j, k):
    call = tvm.tirx.call_extern("float32", "abort")
    sch.transform_layout("C", ("write", 0), lambda i, j: (i // 5, j, i % 5), pad_value=lambda *_: call)


@pytest.mark.parametrize(
    "change",
    [
        lambda sch, i, j, k: sch.annotate(i, "pragma_import_llvm", "define void @f() { ret void }"),
        lambda sch, i, j, k: sch.annotate(i, "pragma_import_c", "x"),
        lambda sch, i, j, k: sch.annotate(i, "note", "*/ abort(); /*"),
        lambda sch, i, j, k: sch.cache_read("C", 0, "local; abort()"),
        padded_by_a_call,
    ],
)
def test_a_trace_that_could_bring_in_code_is_refused(db, tmp_path, change):
    done = import_database(stock_database(tmp_path / "work", change, tiled), db, "host")
    assert done.added == 1
    assert [(x.line, "bring in code" in x.reason or "no plain name" in x.reason) for x in done.skipped] == [(1, True)]
