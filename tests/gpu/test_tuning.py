"""The whole way on a real GPU: search, store, and the delivered kernel."""

import pytest

import tunespace as ts
from tests.support.cases import CASES
from tests.support.plugins import FAULTY, add_one
from tests.support.values import arguments_for, assert_matches
from tunespace.store.store import Store
from tunespace.workloads.sources import load_workload


def outcomes(db):
    with Store(db) as store:
        return [(x.outcome, x.reason) for s in store.summaries() for x in store.records(s.key)]


@pytest.mark.parametrize("name", CASES)
def test_case_tunes_to_the_right_values(gpu, db, name):
    workload = load_workload(CASES[name].make())
    result = ts.tune(workload, "cuda", without="cutlass", trials=4, db=db, jobs=2)
    arguments = arguments_for(workload)
    result.kernel(*arguments)
    assert_matches(CASES[name].reference, arguments)
    assert set(outcomes(db)) == {("ok", "")}


@pytest.mark.parametrize("shape", ["16x16x16", "32x8x16", "8x32x16"])
def test_half_precision_sums_pass_the_checker(gpu, db, shape):
    only = ["wmma-tiling", f"wmma-f16-f16-{shape}"]
    result = ts.tune("matmul:128x128x512:f16:f16", "cuda", only=only, trials=2, db=db, jobs=2)
    assert "mma_sync" in result.source
    assert outcomes(db) == [("ok", "")] * 2


def test_classic_space_reaches_tensor_cores(gpu, db):
    spec = "matmul:256x256x256:f16:f16"
    ts.tune(spec, "cuda", rule_set="classic-wmma", trials=3, db=db, jobs=2)
    assert "mma_sync" in ts.best(spec, "cuda", db=db).source
    assert outcomes(db) == [("ok", "")] * 3


def test_kernel_takes_torch_tensors_as_they_come(gpu, db):
    torch = pytest.importorskip("torch")
    kernel = ts.tune("dense:128x192x256:bf16", gpu, trials=2, db=db, jobs=2).kernel
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would overtake what follows
        a = torch.randn(128 * 256 + 1, device="cuda", dtype=torch.bfloat16)[1:].view(128, 256)  # misaligned
        b = torch.randn(256, 192, device="cuda", dtype=torch.bfloat16).T  # not contiguous
        strided, plain = (torch.zeros(192, 128, device="cuda", dtype=torch.bfloat16).T, torch.zeros_like(a @ b.T))
        kernel(a, b, strided)
        kernel(a.clone(), b.contiguous(), plain)
        for out in (strided, plain):
            torch.testing.assert_close(out.float(), a.float() @ b.float().T, rtol=1e-2, atol=0.1)


def test_a_fault_on_the_gpu_is_classed_and_the_run_goes_on(gpu, db, install):
    install("acme", FAULTY)
    options = {"faulty": {"faults": ["illegal-address", "overrun", "changes-input", "ragged-edge"]}}
    result = ts.tune(add_one(), "cuda", only=["acme", "simt_tiling"], options=options, trials=10, db=db)
    assert result.family.startswith("simt_tiling")
    assert sorted(x for x, _ in outcomes(db) if x != "ok") == ["crash", "wrong", "wrong", "wrong"]


def test_the_quick_way_to_call_takes_only_what_it_can_use_in_place(gpu, torch, db):
    kernel = ts.tune("matmul:64x64x64:f32", gpu.target, only="simt_tiling", trials=1, db=db, jobs=2).kernel
    memory = torch.randn(3 * 4096 + 16, device="cuda")
    for starts in [(0, 4096, 8192), (1, 4112, 8208), (0, 4096, 4096), (0, 4096, 2048), (0, 0, 4096)]:
        a, b, out = (memory[start : start + 4096].view(64, 64).normal_() for start in starts)
        want = a @ b
        kernel(a, b, out)
        torch.testing.assert_close(out, want, atol=1e-3, rtol=0)
    kernel(a, b.cpu().numpy(), out.zero_())
    torch.testing.assert_close(out, want, atol=1e-3, rtol=0)
    with pytest.raises(ts.TunespaceError, match="B must be float32 of shape"):
        kernel(a, b.double(), out)
