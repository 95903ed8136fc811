import importlib.util
import json

import numpy as np
import onnx
import pytest

import tunespace as ts
from tests.graph import test_integer_products as integer_products
from tests.support.converted import unchecked
from tests.support.models import attention_block, convnet, encoder, normal, onnxruntime_result, parsed, run_alone
from tests.support.quantized_models import Builder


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


def test_a_ramp_over_a_dynamic_length_agrees_with_eager(gpu, torch, tmp_path):
    from tests.support.ramps import assert_ramps_agree

    assert_ramps_agree(tmp_path, torch.float32, "cuda", "cuda")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_a_kernel_computes_a_ramp_in_each_float_type(gpu, torch, dtype):
    from tests.support.ramps import assert_a_kernel_computes_a_ramp

    assert_a_kernel_computes_a_ramp(dtype, "cuda", "cuda")


@pytest.mark.filterwarnings("error:tunespace leaves")
def test_torch_compile_runs_on_the_current_stream(gpu, torch, db):
    layer = attention_block(torch).cuda()
    compiled = torch.compile(layer, backend="tunespace", options={"db": db, "trials": 12, "without": "cutlass"})
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(2, 8, 32, device="cuda")
        torch.testing.assert_close(compiled(x), layer(x), atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("error:tunespace leaves")
def test_torch_compile_serves_a_range_of_lengths_from_one_library(gpu, torch, db):
    layer = attention_block(torch, width=128).to("cuda", torch.float16)
    compiled = torch.compile(layer, backend="tunespace", dynamic=True, options={"db": db, "trials": 0})
    with torch.no_grad():
        for length in (40, 17, 64, 33):
            x = torch.randn(1, length, 128, device="cuda").half()
            torch.testing.assert_close(compiled(x), layer(x), atol=2e-2, rtol=1e-2)


@pytest.mark.parametrize("nodes", [integer_products.matrix_products, integer_products.convolutions])
def test_products_of_eight_bit_activations_are_exact(gpu, nodes, tmp_path):
    model = (b := Builder()).model(*nodes(b))
    integer_products.assert_agrees(unchecked(model, tmp_path, "cuda", without="cutlass"), model, b.feed)


def exact_cases():
    return list(importlib.import_module("tests.support.exact").CASES) if importlib.util.find_spec("torch") else []


@pytest.mark.parametrize("name", exact_cases())
def test_a_program_that_is_easy_to_get_wrong_agrees_with_eager(gpu, name, tmp_path):
    importlib.import_module("tests.support.exact").assert_agrees(name, tmp_path, "cuda")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_loaded_model_replays_a_graph_and_its_results_are_the_callers(gpu, torch, db, tmp_path, monkeypatch, dtype):
    layer = attention_block(torch, width=128).to("cuda", dtype := getattr(torch, dtype))
    inputs = [torch.randn(2, n, 128, device="cuda", dtype=dtype) for n in (16, 16, 16, 9, 16, 9, 9)]
    program = torch.export.export(layer, (inputs[0],), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    done = ts.export(program, tmp_path / "lib.so", "cuda", db=db, dims={"x.1": 16}, weights_beside=True)
    assert len(done.check.shapes) == 2
    model = ts.load(done.path)
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.testing.assert_close([model(x=x) for x in inputs], list(map(layer, inputs)), atol=0.1, rtol=0.03)
        with monkeypatch.context() as patch:
            patch.setattr(model["main"], "_function", None)  # a replay does not enter the virtual machine
            torch.testing.assert_close(model(inputs[3]), layer(inputs[3]), atol=0.1, rtol=0.03)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # the caller's own capture takes it in
            result = model(inputs[0])
        inputs[0].copy_(inputs[1])
        graph.replay()
        torch.testing.assert_close(result, model(inputs[1]))
    if dtype == torch.float16:
        for x in inputs[:3]:
            np.testing.assert_array_equal(model(x.cpu().numpy()), model(x).cpu().numpy())


def test_an_index_outside_its_table_reads_the_nearest_row(gpu, tmp_path):
    model = unchecked(parsed("g (int64[N] x) => (float[N,4] y) { y = Gather(t,x) }", t=normal(10, 4)), tmp_path, "cuda")
    np.testing.assert_array_equal(model(np.array([1 << 40, -(1 << 40), 3])), normal(10, 4)[[9, 0, 3]])
    assert model(np.zeros(0, "int64")).shape == (0, 4)


def test_a_profile_knows_the_cards_peak(gpu, cli, tmp_path):
    weight = normal(4096, 4096).astype("f2") / 64
    onnx.save(
        parsed("g (float16[4096,4096] x) => (float16[4096,4096] y) { y = MatMul(x,w) }", w=weight), tmp_path / "m.onnx"
    )
    (kernel,) = json.loads(cli("profile", "m.onnx", "--target=cuda", "--json").stdout)["kernels"]
    assert (kernel["bound"], kernel["schedule"], kernel["operators"]) == ("arithmetic", "guess", ["MatMul"])
    assert 0 < kernel["peak_share"] < 1
