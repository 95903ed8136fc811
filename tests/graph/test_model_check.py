import subprocess

import numpy as np
import onnx
import pytest

import tunespace as ts
from tests.support.models import normal, parsed
from tunespace.graph.checking.comparison import is_rounded_alike
from tunespace.importers.onnx.reading import CONVERTERS
from tunespace.kit import ops
from tunespace.operations.export import Exporter

TEXT = "g (float[N,4] x) => (float[N,4] y) { a = Exp(x) b = Tanh(a) y = Add(b,x) }"

WRONG_PASS = """
    from tunespace.kit import ops

    @dataclass(frozen=True)
    class Careless(GraphPass):
        name: str = "careless"

        def apply(self, graph, context):
            return ops.rewritten(graph, lambda x, _: ops.clip(x.inputs[0], -1, 1) if x.op.name == "tanh" else None)

    @hookimpl
    def tunespace_graph_passes():
        return [Careless()]
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", [("export",), ("tune", "--trials=2", "--dim=N=3")], ids=lambda x: x[0])
def test_a_mismatch_names_the_first_node_and_leaves_no_library_and_no_record(cli, install, tmp_path, command):
    install("careless", WRONG_PASS)
    onnx.save(parsed(TEXT), tmp_path / "m.onnx")
    assert "the first node that differs is b (Tanh)" in cli(*command, "m.onnx", "-o", "m.so", status=1).stderr
    assert sorted(x.name for x in tmp_path.iterdir()) == ["m.onnx", "site"]


def test_a_fault_that_shows_only_at_a_second_size_is_found_and_the_old_library_stays(monkeypatch, db, tmp_path):
    (library := tmp_path / "m.so").write_text("the old one")
    monkeypatch.setitem(CONVERTERS, "Exp", lambda x: ops.function("exp", x) * x.shape[0] / 2)
    with pytest.raises(ts.ModelMismatch, match=r"on x of shape \[3, 4\]: the first node that differs is a \(Exp\)"):
        ts.export(parsed(TEXT), library, db=db)
    assert library.read_text() == "the old one"


def test_a_library_that_cannot_run_is_not_said_to_differ(monkeypatch, tool, db, tmp_path):
    def build_one_that_aborts(exporter, kernels, model, path):
        source = "#include <stdlib.h>\n__attribute__((constructor)) void stop(void) { abort(); }"
        subprocess.run([tool("cc"), "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)

    monkeypatch.setattr(Exporter, "build", build_one_that_aborts)
    with pytest.raises(ts.ModelMismatch, match=r"gives no result on x of shape \[2, 4\]: the library crashes: "):
        ts.export(parsed(TEXT), tmp_path / "m.so", db=db)
    assert not (tmp_path / "m.so").exists()


def test_the_users_inputs_are_checked_on(monkeypatch, db, tmp_path):
    monkeypatch.setitem(CONVERTERS, "Exp", lambda x: ops.function("exp", ops.where(ops.isnan(x), 0, x)))
    model = parsed("g (float[2] x) => (float[2] y) { y = Exp(x) }")
    assert ts.export(model, tmp_path / "m.so", db=db).check.shapes == [{"x": (2,)}]
    with pytest.raises(ts.ModelMismatch, match=r"at \[1\] it is 1.0, and should be nan"):
        ts.export(model, tmp_path / "m.so", db=db, inputs={"x": np.float32([0, np.nan])})
    with pytest.raises(ts.TunespaceError, match="input x has the shape 2, so it cannot be 3"):
        ts.export(model, tmp_path / "m.so", db=db, inputs=[normal(3)])


def test_a_faulty_conversion_of_a_pytorch_operator_is_named(torch, monkeypatch, db, tmp_path):
    from tunespace.importers.torch.reading import CONVERTERS

    monkeypatch.setitem(CONVERTERS, "div", lambda x, n: ops.cast(x // n, "float32"))
    module = type("Scale", (torch.nn.Module,), {"forward": lambda _, image: (image / 255).sqrt()})()
    with pytest.raises(ts.ModelMismatch, match=r"the first node that differs is div \(aten.div.Tensor\)"):
        ts.export(torch.export.export(module, (torch.arange(200).byte(),)), tmp_path / "m.so", db=db)


def test_rounding_that_the_original_magnifies_is_no_mismatch(torch, db, tmp_path):
    x = torch.from_numpy(normal(1, 2, 16, 16)) * 0.1 + 1000
    assert ts.export(torch.export.export(torch.nn.GroupNorm(1, 2), (x,)), tmp_path / "m.so", db=db).check.is_checked


def test_what_the_original_cannot_run_is_not_checked_and_says_so(db, tmp_path):
    model = parsed("g (bfloat16[4] x) => (bfloat16[4] y) { y = Exp(x) }")
    assert str(ts.export(model, tmp_path / "m.so", db=db).check).startswith("not checked: ONNX Runtime cannot run")


def test_a_quantisation_may_differ_only_by_one_step_in_very_few_elements():
    want = np.arange(20000).astype("uint8") // 2
    one_step, two_steps, truncated = want.copy(), want.copy(), want + (np.arange(20000) % 100 == 0)
    one_step[7], two_steps[7] = want[7] - 1, want[7] + 2
    assert [is_rounded_alike(got, want) for got in (one_step, two_steps, truncated)] == [True, False, False]
