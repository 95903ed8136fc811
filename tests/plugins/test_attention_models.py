"""The graph pass of the attention plugin, on the ways in which models write attention."""

import pytest

import tunespace as ts
from tunespace.graph.sources import load_model
from tunespace_attention.reading import find_attention

forms = pytest.importorskip("tests.support.attention_forms")
H100 = "nvidia/nvidia-h100"


@pytest.mark.parametrize("name", forms.FORMS)
def test_each_form_becomes_one_kernel_that_knows_its_mask(name):
    form = forms.FORMS[name]
    tasks = ts.list_tasks(form.make("float16")[0], H100).tasks
    (attention,) = [task for task in tasks if task.name == "attention"]
    assert len(tasks) <= 1 + form.other_tasks, [task.name for task in tasks]
    assert find_attention(attention.workload.func).keys_seen(0, 0) == form.keys_of_first_row


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "a stored mask")) for name in forms.FORMS]
)
def test_each_form_is_right_when_tuned(name, tmp_path):
    forms.assert_tuned_form_is_right(name, "float32", ts.resolve("host", only=["attention-cpu"]), tmp_path)


def with_weights_read_again(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights.sum(-2)[..., None]


@pytest.mark.parametrize(
    ("function", "dtype", "reason"),
    [
        (with_weights_read_again, "float16", "read elsewhere"),
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, "float16", "along the keys"),
        (forms.normalised_last, "float32", "not all float16 or all bfloat16"),
    ],
)
def test_what_it_cannot_take_stays_apart_with_a_reason(function, dtype, reason):
    model = forms.in_torch(function)(dtype)[0]
    (decision,) = [x for x in load_model(model, ts.resolve(H100)).decisions if x.graph_pass == "claim-attention"]
    assert reason in decision.reason
    assert "attention" not in [task.name for task in ts.list_tasks(model, H100).tasks]


@pytest.mark.parametrize("rotation", forms.ROTATIONS)
def test_a_decoding_step_rotates_its_queries_inside_the_kernel(rotation):
    (task,) = ts.list_tasks(forms.decoding_step(rotation, "float16", 1)[0], H100).tasks
    attention = find_attention(task.workload.func)
    assert attention.q.value is not None
    assert (attention.batches, attention.rows, attention.depth.extent) == (6, 3, 72)


@pytest.mark.parametrize(("rows", "rule"), [(40, "attention-mma"), (1, "attention-wgmma")])
def test_queries_are_rotated_beforehand_for_many_rows_or_for_a_kernel_that_only_loads_them(rows, rule):
    space = ts.resolve(H100, without={"attention-mma", "attention-wgmma"} - {rule})
    _, task = ts.list_tasks(forms.decoding_step("halves", "float16", rows)[0], space).tasks
    assert find_attention(task.workload.func).q.value is None
