import numpy as np
import pytest

import tunespace as ts
from tests.support.models import attention_block, convnet, encoder, onnxruntime_result, run_alone


@pytest.mark.parametrize("rules", [{"without": "cutlass"}, {"only": "cutlass", "tasks": "*matmul*add*"}], ids=str)
def test_an_exported_half_precision_layer_runs_with_tvm_alone(gpu, torch, db, tmp_path, rules):
    layer, x = attention_block(torch, width=128), torch.randn(2, 64, 128)
    want = layer(x).detach().numpy()
    program = torch.export.export(layer.half(), (x.half(),))
    ts.tune_model(program, "cuda", trials=4 if "only" in rules else 40, db=db, **rules)
    assert ts.export(program, tmp_path / "lib.so", "cuda", db=db).seconds > 0
    np.testing.assert_allclose(run_alone(tmp_path / "lib.so", [x.half().numpy()], device="cuda")[0], want, atol=2e-2)


def test_tuned_and_other_sizes_agree_with_onnxruntime(gpu, db, tmp_path):
    rng = np.random.default_rng(0)
    for model, dims, cases in (
        (encoder(), {"seq": 16}, [[rng.integers(0, 5, (1, n))] for n in (16, 7)]),
        (convnet(), {"batch": 2}, [[rng.normal(size=(n, 3, 13, 13)).astype("f4")] for n in (2, 3)]),
    ):
        ts.tune_model(model, "cuda", dims=dims, trials=12, db=db, without="cutlass")
        ts.export(model, tmp_path / "lib.so", "cuda", dims=dims, db=db)
        for got, inputs in zip(run_alone(tmp_path / "lib.so", *cases, device="cuda"), cases, strict=True):
            np.testing.assert_allclose(got, onnxruntime_result(model, *inputs), atol=1e-4)


def test_torch_compile_runs_on_the_current_stream(gpu, torch, db):
    layer = attention_block(torch).cuda()
    compiled = torch.compile(layer, backend="tunespace", options={"db": db, "trials": 12, "without": "cutlass"})
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(2, 8, 32, device="cuda")
        torch.testing.assert_close(compiled(x), layer(x), atol=1e-4, rtol=1e-3)
