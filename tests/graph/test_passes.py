import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import tunespace as ts
from tests.support.converted import unchecked
from tests.support.models import convnet, normal, onnxruntime_result, parsed
from tunespace.api import Declined, GraphPass, Imported, Importer
from tunespace.graph.sources import load_model
from tunespace.kit import ops

PASSES = ["simplify", "fold-batch-norm", "channels-last", "fold-constants", "fuse"]


@pytest.mark.parametrize("without", PASSES)
def test_a_model_is_right_without_any_one_pass(without, tmp_path):
    image = normal(2, 3, 13, 13)
    got = unchecked(convnet(), tmp_path, without=without)(image)
    np.testing.assert_allclose(got, onnxruntime_result(convnet(), image), atol=1e-5)


def test_a_lock_pins_the_passes_and_their_options(tmp_path):
    ts.resolve(without="channels-last", options={"fuse": {"epilogues": False}}).write_lock(lock := tmp_path / "a.lock")
    tasks = ts.list_tasks(convnet(), ts.resolve(lock=lock), shapes={"image": "2x3x13x13"}, tasks="*conv*").tasks
    assert [(x.name, x.workload.parameters[0].shape) for x in tasks] == [("conv2d", (2, 3, 13, 13))]
    with pytest.raises(ts.TunespaceError, match="option epilogues of fuse is True, and is False in the lock"):
        ts.resolve(lock=lock, options={"fuse": {"epilogues": True}})


def test_explain_gives_the_reasons_of_each_pass(cli, tmp_path):
    onnx.save(convnet(), tmp_path / "m.onnx")
    passes = json.loads(cli("explain", "m.onnx", "--without=fold-constants", "--json").stdout)["passes"]
    answers = {(x["name"], x["applied"], x["reason"]): x["nodes"] for x in passes}
    assert answers["fold-batch-norm", True, "folds it into its convolution"] == ["n (BatchNormalization)"]
    assert ("fold-constants", False, "is left out by --without") in answers


def test_folding_never_expands_a_broadcast():
    text = "g (float[2000,3000] x) => (float[2000,3000] y) { e = Expand(c,s) m = Mul(e,r) y = Add(x,m) }"
    model = load_model(parsed(text, c=normal(2000, 1), r=normal(3000), s=np.array([2000, 3000])), ts.resolve())
    assert sorted(weight.count for weight in model.program.weights) == [2000, 3000]


def test_a_softmax_that_was_flattened_keeps_the_axes_around_it(tmp_path):
    body = "s = Shape(x) f = Flatten<axis=2>(x) p = Softmax(f) y = Reshape(p,s)"
    model, x = parsed(f"g (float[B,3,N] x) => (float[B,3,N] y) {{ {body} }}"), normal(2, 3, 5)
    assert "drops a flattening around a softmax" in [each.reason for each in load_model(model, ts.resolve()).decisions]
    np.testing.assert_allclose(unchecked(model, tmp_path)(x), onnxruntime_result(model, x), rtol=1e-5)


def gathered_at(positions):
    text = f"g (float[3,12,2] x) => (float[3,{len(positions)},2] y) {{ y = Gather<axis=1>(x,i) }}"
    return parsed(text, i=np.array(positions))


@pytest.mark.parametrize(
    ("positions", "is_stretched"),
    [
        (np.arange(36) // 3, True),
        (np.clip((np.arange(24) - 1) // 2, 0, 11), True),
        (np.clip((np.arange(50) + 2) // 4, 1, 9), True),
        (np.clip(np.arange(20) - 5, 0, 11), True),
        (np.arange(7) + 3, True),
        (np.arange(30) * 2 // 5, False),
        (np.arange(6) * 2, False),
        (np.arange(12)[::-1], False),
        ([0, 0, 1, 1, 2, 2, 1], False),
        ([4, 4, 4, 5], False),
    ],
)
def test_only_positions_that_rise_in_even_steps_are_computed(positions, is_stretched, tmp_path):
    model, x = gathered_at(positions), normal(3, 12, 2)
    ((name, _),) = load_model(model, ts.resolve()).program.calls
    assert ("stretch" in name) == is_stretched
    np.testing.assert_array_equal(unchecked(model, tmp_path)(x), x[:, positions])


@dataclass(frozen=True)
class ClaimProducts(GraphPass):
    name: str = "claim-products"
    rule: str = "cpu-gemm"

    def apply(self, graph, context):
        def claim(value, _):
            return context.claim(self.rule, value, value.inputs) or None if value.op.name in ("matmul", "exp") else None

        return ops.rewritten(graph, claim)


@pytest.mark.parametrize(("rule", "names"), [("cpu-gemm", ["cpu_gemm", "exp"]), ("absent", ["fused_matmul_exp"])])
def test_a_pass_claims_only_what_a_rule_in_the_space_matches(rule, names):
    model = parsed("g (float[32,32] x) => (float[32,32] y) { p = MatMul(x,w) y = Exp(p) }", w=normal(32, 32))
    assert [x.name for x in ts.list_tasks(model, ts.resolve(components=[ClaimProducts(rule=rule)])).tasks] == names


def test_a_pass_that_fails_is_named():
    @dataclass(frozen=True)
    class Shrink(GraphPass):
        name: str = "shrink"

        def apply(self, graph, context):
            return ops.rewritten(graph, lambda value, _: ops.constant(0.0)) or Declined("")

    with pytest.raises(ts.TunespaceError, match=r"graph pass shrink of plugin local failed.*--without shrink"):
        ts.list_tasks(convnet(), ts.resolve(components=[Shrink()]))


def test_a_plugin_reads_a_format_of_its_own(tmp_path):
    @dataclass(frozen=True)
    class Matrices(Importer):
        name: str = "matrices"
        suffixes = (".npy",)

        def read(self, model, declare):
            matrix = np.load(model)
            inputs = declare({"x": ([ops.symbolic("rows"), len(matrix)], "float32")})
            return Imported(ops.Graph(inputs, {"y": ops.matmul(inputs["x"], ops.constant(matrix))}))

    np.save(tmp_path / "m.npy", normal(8, 5))
    done = ts.export(tmp_path / "m.npy", tmp_path / "m.so", ts.resolve(components=[Matrices()]), db=tmp_path / "s.db")
    assert str(done.check).startswith("not checked: the original cannot run the model here")
    np.testing.assert_allclose(ts.load(done.path)(x=normal(3, 8)), normal(3, 8) @ normal(8, 5), atol=1e-5)
