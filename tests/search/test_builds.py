import json

import tunespace as ts
from tests.support.plugins import add_one
from tunespace.api import BuildCost
from tunespace.measure.pool import Pool
from tunespace.search import builds
from tunespace.store.store import Store

TWO_SPEEDS = """
    import json, os, time, tvm
    from tvm import te

    @dataclass(frozen=True)
    class Adder(KernelRule):
        name: str = "quick"
        log: str = ""
        first: bool = False
        def match(self, func, context): return True
        def knobs(self, match, context):
            cost = BuildCost(30, 1 << 20) if self.name == "slow" else None
            return KnobSpace({"n": range(20)}, build_cost=cost, stop_at_first_valid=self.first)
        def lower(self, match, knobs, context):
            if self.name == "slow":
                start = time.time()
                time.sleep(1.5)
                print(json.dumps([start, time.time()]), file=open(self.log, "a"))
            x = te.placeholder((1000,), "float32", f"{self.name}{knobs['n']}")
            y = te.compute((1000,), lambda i: x[i] + (1 if knobs["n"] > 1 or not self.first else 2), "y")
            return Lowered(tvm.IRModule({"main": te.create_prim_func([x, y])}))

    @hookimpl
    def tunespace_rules(): return [Adder(), Adder("slow")]
    """


def test_a_slow_family_is_tried_and_leaves_builders_to_the_quick_one(install, db, tmp_path):
    install("acme", TWO_SPEEDS)
    ts.tune(add_one(), only="acme", options={"slow": {"log": str(tmp_path / "log")}}, trials=14, jobs=2, db=db)
    with Store(db) as store:
        families = [x.family for _, x in store.history()]
    assert len(families) == 14
    assert 1 <= families.count("acme/slow") <= 4
    spans = sorted(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    assert all(a[1] <= b[0] for a, b in zip(spans, spans[1:], strict=False))  # noqa: RUF007


def test_a_family_can_stop_at_its_first_valid_kernel(install, db):
    install("acme", TWO_SPEEDS)
    ts.tune(add_one(), only="quick", options={"quick": {"first": True}}, trials=10, db=db)
    with Store(db) as store:
        assert [x.outcome for _, x in store.history()] == ["wrong", "wrong", "ok"]


def test_free_memory_bounds_the_builds_but_one_always_runs(monkeypatch):
    monkeypatch.setattr(builds, "free_memory", lambda: 10 << 30)
    with Pool(16) as pool:
        queue = builds.Builds(pool, 1)
        assert [queue.room(BuildCost(60, x << 30)) for x in (1, 3, 64)] == [8, 2, 1]
        assert queue.room(BuildCost(60, 1), sharing=True) == 8
        assert queue.room(BuildCost(60, 1, at_once=3)) == 3
