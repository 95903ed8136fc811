import json

import onnx
import pytest
import tvm
from tvm import te

import tunespace as ts
from tests.support.models import attention_block, convnet, encoder
from tunespace.kit import find_fused_contraction, ir


def weights(plan):
    return {x.name: x.weight for x in plan.tasks}


def test_equal_layers_are_one_task_with_its_epilogue_and_no_transposition():
    plan = ts.list_tasks(encoder(8))
    (layer,) = [x for x in plan.tasks if "matmul" in x.name]
    assert layer.weight == 2
    assert ir.find_all(find_fused_contraction(layer.workload.func).epilogue, tvm.tirx.Select)
    assert not [x for x in weights(plan) if "transpose" in x]
    assert plan.not_tuned == []


def test_a_convolution_absorbs_its_batch_norm_and_stores_its_channels_last():
    (conv,) = ts.list_tasks(convnet(), shapes={"image": "2x3x13x13"}, tasks="*conv*").tasks
    assert [x.shape for x in conv.workload.parameters] == [(2, 3, 13, 13), (3, 3, 3, 16), (1, 1, 1, 16), (2, 7, 7, 16)]
    assert find_fused_contraction(conv.workload.func)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_transformer_layer_needs_no_kernel_for_layout_or_activation(torch, dtype):
    dtype = getattr(torch, dtype)
    program = torch.export.export(attention_block(torch).to(dtype), (torch.randn(2, 8, 32, dtype=dtype),))
    tasks = ts.list_tasks(program, ts.resolve(without="attention")).tasks
    products = [(x, find_fused_contraction(x.workload.func)) for x in tasks if "matmul" in x.name]
    assert sum(x.weight for x, _ in products) == 6  # queries, keys and values are one
    assert {fused.contraction.a.dtype for _, fused in products} == {str(dtype).removeprefix("torch.")}
    assert {ir.dtype_of(fused.total) for _, fused in products} == {"float32"}
    assert [x.name for x in tasks if "gelu" in x.name and "matmul" not in x.name] == []
    assert sum(x.weight for x in tasks) <= 9, [x.name for x in tasks]


def test_symbolic_functions_are_listed_with_the_flag_to_pass():
    plan = ts.list_tasks(encoder())
    assert plan.tasks == []
    assert len(plan.not_tuned) == 3
    assert {x.reason for x in plan.not_tuned} == {"has symbolic dimensions; pass --dim seq=SIZE,..."}
    with pytest.raises(ts.TunespaceError, match=r"no task to tune[^$]*--dim seq="):
        ts.tune_model(encoder(), trials=1)


@pytest.mark.parametrize("name", ["seq", "SEQ", "ids.1"])
def test_each_size_is_a_task_and_the_sizes_share_the_weight(name):
    found = weights(ts.list_tasks(encoder(), dims={name: "4, 16,4"}, tasks="*matmul*"))
    assert found == {"fused_matmul_add_relu@seq=4": 1, "fused_matmul_add_relu@seq=16": 1}


def test_weights_can_be_overridden_and_zero_leaves_a_task_out():
    plan = ts.list_tasks(encoder(8), weights={"softmax": "7.5", "*take": 0})
    assert weights(plan) == {"fused_matmul_add_relu": 2, "softmax": 7.5}


@pytest.mark.parametrize(
    ("dtype", "outputs", "shape"), [("float32", 37, (37, 32)), ("float32", 40, (32, 40)), ("float16", 40, (40, 32))]
)
def test_a_gpu_transposes_neither_16_bit_weights_nor_into_unaligned_rows(torch, dtype, outputs, shape):
    dtype = getattr(torch, dtype)
    program = torch.export.export(torch.nn.Linear(32, outputs, dtype=dtype), (torch.zeros(8, 32, dtype=dtype),))
    (task,) = ts.list_tasks(program, "nvidia/nvidia-h100").tasks
    assert task.workload.parameters[1].shape == shape


def test_a_module_of_tir_functions_has_a_task_for_each_that_differs():
    def scaled(n, factor):
        x = te.placeholder((n,), "float32", "x")
        return te.create_prim_func([x, te.compute((n,), lambda i: x[i] * factor, "y")])

    mod = tvm.IRModule({"a": scaled(8, 2), "b": scaled(8, 2), "c": scaled(8, 3), "d": scaled(te.var("n"), 2)})
    assert weights(ts.list_tasks(mod)) == {"a": 2, "c": 1}
    assert weights(ts.list_tasks(mod, dims={"n": [8, 9]})) == {"a": 2.5, "c": 1, "d@n=9": 0.5}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dims": {"sequence": 4}}, 'unknown symbolic dimension "sequence"; choose from seq'),
        ({"dims": {"seq": "0"}}, "positive whole numbers"),
        ({"dims": {"seq": range(1, 300)}}, "the limit is 256"),
        ({"shapes": {"id": (1, 4)}}, 'unknown input "id"'),
        ({"shapes": {"ids": "2x4"}}, "has the shape 1xseq, so it cannot be 2x4"),
        ({"shapes": {"ids": "1x4"}, "tasks": "sofmax"}, 'did you mean "softmax"'),
        ({"shapes": {"ids": "1x4"}, "weights": {"softmax": "-1"}}, "a number from 0 up"),
    ],
)
def test_bad_choices_name_their_cause(arguments, message):
    with pytest.raises(ts.TunespaceError, match=message):
        ts.list_tasks(encoder(), **arguments)


@pytest.mark.parametrize("content", [None, b"", b"not a model at all"])
@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_a_file_that_is_no_model_is_refused(torch, tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ts.TunespaceError, match=f"cannot read .*{name}"):
        ts.list_tasks(tmp_path / name)


def test_an_operator_that_we_lack_is_named():
    model = encoder(4)
    model.graph.node[-1].op_type = "Imaginary"
    with pytest.raises(ts.TunespaceError, match="Imaginary"):
        ts.list_tasks(model)


def test_the_commands_take_a_model_file(cli, tmp_path):
    onnx.save(encoder(), tmp_path / "My Model.ONNX", format="protobuf")
    listed = json.loads(cli("tasks", "My Model.ONNX", "--dim", "seq=4", "--weight", "softmax@seq=4=3", "--json").stdout)
    assert {x["name"]: x["weight"] for x in listed["tasks"]}["My Model.softmax@seq=4"] == 3
    assert "applied" in cli("explain", "My Model.ONNX", "--shape", "ids=1x4", "--task", "*matmul*").stdout
