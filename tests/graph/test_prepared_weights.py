"""A rule may take a constant repacked: the check covers that, and a library stores the result."""

import importlib
import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
from onnx import TensorProto
from safetensors import safe_open

import tunespace as ts
from tests.support.models import normal, onnx_model, onnxruntime_result
from tunespace import kit
from tunespace.api import Preparation
from tunespace.graph.sources import load_model
from tunespace.workloads.sources import load_workload
from tunespace_cpu_tiling.gemm import PackedGemm

SPEC = "dense:12x40x24:f32:constant=1+bias"


def layers(rows, *nodes):
    first = [("MatMul", "x w", "a"), ("Relu", "a", "b")]
    return onnx_model([*first, *nodes], {"x": (TensorProto.FLOAT, [rows, 48])}, {"w": (48, 48)})


def exported(model, folder, target="host", **keywords):
    """The names of the weights that an export stores. Its kernels are cpu-gemm's guesses."""
    space = ts.resolve(target, only="cpu-gemm")
    done = ts.export(model, folder / "model.so", space, db=folder / "store.db", weights_beside=True, **keywords)
    contents = done.weights.read_bytes()
    header = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])
    return sorted(header.keys() - {"__metadata__"})


def assert_runs(model, folder, rows):
    x = normal(rows, 48)
    np.testing.assert_allclose(ts.load(folder / "model.so")(x), onnxruntime_result(model, x), rtol=1e-4, atol=1e-4)


def test_a_shared_weight_is_stored_once_and_only_prepared(tmp_path):
    model = layers(12, ("MatMul", "b w", "c"), ("Relu", "c", "y"))
    assert exported(model, tmp_path) == ["w.prepared"]
    assert_runs(model, tmp_path, 12)


def test_the_plain_weight_stays_for_the_sizes_that_have_no_kernel(tmp_path):
    model = layers("rows")
    assert exported(model, tmp_path, dims={"rows": [12]}) == ["w", "w.prepared"]
    for rows in (12, 5):
        assert_runs(model, tmp_path, rows)


def test_weights_are_prepared_for_a_target_that_cannot_run_here(tmp_path, tool):
    tool("aarch64-linux-gnu-gcc")
    assert exported(layers(12), tmp_path, "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1") == ["w.prepared"]


def test_a_parameter_is_constant_only_if_every_call_passes_a_weight():
    def constants(model):
        (function,) = load_model(model, ts.resolve("host")).functions
        return [parameter.is_constant for parameter in function.variants[0].workload.parameters]

    assert constants(layers(48)) == [False, True, False]
    assert constants(layers(48, ("MatMul", "x b", "c"), ("Relu", "c", "y"))) == [False, False, False]


def test_a_kernel_takes_plain_arguments_or_is_bound_to_its_constants(db):
    kernel = ts.tune(SPEC, trials=1, only="cpu-gemm", db=db).kernel
    a, b, bias, out = normal(12, 24), normal(40, 24), normal(40), np.zeros((12, 40), "f4")
    want = a @ b.T + bias
    kernel(a, b, bias, out)
    np.testing.assert_allclose(out, want, atol=1e-4)
    bound, out = kernel.bind(B=b, bias=bias), np.zeros_like(out)
    b[:], bias[:] = 0, 0
    bound(a, out)
    np.testing.assert_allclose(out, want, atol=1e-4)
    with pytest.raises(ts.TunespaceError, match="B must be bound too"):
        kernel.bind(bias=bias)
    with pytest.raises(ts.TunespaceError, match=r"B must be float32 of shape \(40, 24\)"):
        kernel.bind(B=b.T)
    assert ts.best(SPEC.replace(":constant=1", ""), db=db) is None
    with pytest.raises(ts.TunespaceError, match="only the weights of an imported model"):
        ts.export(SPEC, db.with_name("spec.so"), db=db)


def test_a_record_without_constants_serves_the_function_with_them(db):
    plain = ts.tune(SPEC.replace(":constant=1", ""), trials=1, only="cpu-gemm", db=db)
    found = ts.best(SPEC, db=db)
    assert (found.candidate, found.source) == (plain.candidate, plain.source)


@dataclass(frozen=True)
class Faulty(PackedGemm):
    name: str = "faulty"
    fault: str = "zeros"

    def match(self, func, context):
        return super().match(kit.with_constants(func, [1]), context)

    def lower(self, match, knobs, context):
        lowered, parameters = super().lower(match, knobs, context), match.gemm.parameters
        zeros = Preparation.of(parameters, parameters[1], lowered.preparations[0].shape, lambda *_: parameters[1][0, 0])
        return replace(lowered, preparations=(zeros,)) if self.fault == "zeros" else lowered


@pytest.mark.parametrize(
    ("spec", "fault", "reason"),
    [(SPEC, "zeros", "and should be"), ("dense:12x40x24:f32", "none", "it prepares B, which is not a constant")],
)
def test_the_check_covers_the_preparation(db, spec, fault, reason):
    with pytest.raises(ts.TunespaceError, match=reason):
        ts.tune(spec, trials=1, only="faulty", components=[Faulty(fault=fault)], db=db)


def test_an_output_cannot_be_a_constant():
    with pytest.raises(ts.TunespaceError, match="parameter 2 cannot be a constant"):
        load_workload("dense:4x4x4:f32:constant=2")


@pytest.mark.slow
@pytest.mark.parametrize(("most", "copies"), [(4, 1), (5, 2)])
def test_the_plain_weight_goes_where_kernels_cover_all_the_sizes_of_a_model(torch, tmp_path, db, most, copies):
    layer, x, _ = importlib.import_module("tests.support.quantized").exported_layer(
        "awq", 3, 64, 256, 64, torch.float32
    )
    program = torch.export.export(layer, (x,), dynamic_shapes=({1: torch.export.Dim("rows", max=most)},))
    done = ts.export(program, tmp_path / "lib.so", db=db, dims={"x.1": "1..4"}, weights_beside=True)
    with safe_open(done.weights, "np") as file:
        assert sum(name.startswith("qweight") for name in file.keys()) == copies  # noqa: SIM118
    for rows in range(1, most + 1):
        x = torch.randn(1, rows, 256)
        torch.testing.assert_close(ts.load(done.path)(x), layer(x), atol=1e-4, rtol=1e-4)
