import pytest

import tunespace as ts
from tests.conftest import require_torch
from tests.support.breadth import some_in_ci
from tests.support.converted import unchecked

torch = require_torch()

from tests.support.architectures import ARCHITECTURES  # noqa: E402
from tests.support.exact import CASES, assert_agrees, randn  # noqa: E402
from tests.support.programs import PROGRAMS, Program  # noqa: E402

Dim, nn = torch.export.Dim, torch.nn


def exported(function, *inputs, dynamic=None):
    module = function if isinstance(function, Program) else Program(function)
    return torch.export.export(module.eval(), inputs, dynamic_shapes=dynamic and (dynamic,))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_program_that_is_easy_to_get_wrong_agrees_with_eager(name, tmp_path):
    assert_agrees(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", some_in_ci([*PROGRAMS, "llama"], every=2))
def test_a_program_with_dynamic_sizes_agrees_with_eager_at_others(name, tmp_path):
    case = (PROGRAMS | ARCHITECTURES)[name]
    module = case.module().eval()
    model = unchecked(torch.export.export(module, case.inputs_at(0), dynamic_shapes=case.dynamic_shapes()), tmp_path)
    with torch.no_grad():
        for inputs in map(case.inputs_at, (1, 2)):
            torch.testing.assert_close(model(*inputs), module(*inputs), rtol=1e-4, atol=1e-5)


def test_a_length_outside_its_range_or_its_guards_is_an_error(tmp_path):
    def function(x):
        return torch.diff(x, prepend=x[:1] - 1) + torch.arange(8)[: x.shape[0]] if x.shape[0] % 2 else x

    model = unchecked(exported(function, torch.arange(5), dynamic=({0: Dim.AUTO},)), tmp_path)
    assert model(torch.tensor([3, 5, 9])).tolist() == [1, 3, 6]
    with pytest.raises(ts.TunespaceError, match=r"to be at most 8; here s\d+ is 9"):
        model(torch.arange(9))
    if hasattr(exported(function, torch.arange(5)), "_guards_code"):
        with pytest.raises(ts.TunespaceError, match=r"was exported for .*% 2"):
            model(torch.arange(4))


@pytest.mark.parametrize(("extreme", "others"), [(torch.sym_min, (4, 3, 6)), (torch.sym_max, (4, 9, 6))])
def test_a_guard_on_the_least_or_greatest_of_three_sizes_is_kept(tmp_path, extreme, others):
    def function(x):
        return x + 1 if extreme(extreme(x.shape[0], x.shape[1]), x.shape[2]) == x.shape[1] else x

    example = torch.zeros(others)
    model = unchecked(exported(function, example, dynamic=(dict.fromkeys(range(3), Dim.AUTO),)), tmp_path)
    torch.testing.assert_close(model(torch.zeros(5, others[1], 7)), torch.ones(5, others[1], 7))
    if hasattr(exported(function, example), "_guards_code"):
        with pytest.raises(ts.TunespaceError, match="was exported for"):
            model(torch.zeros(4, 5, 6))


def test_an_index_outside_its_table_is_an_error_that_names_the_node(tmp_path):
    model = unchecked(exported(Program(lambda i, table: table(i), nn.Embedding(10, 4)), torch.tensor([1, 2])), tmp_path)
    for index in (10, -1):
        with pytest.raises(ts.TunespaceError, match=rf"aten.embedding\): .* axis of 10 elements; found {index}"):
            model(torch.tensor([0, index]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.digamma, r"node digamma \(aten.digamma\): tunespace has no conversion .*; rewrite that part"),
        (lambda x: x + torch.rand_like(x), r"node rand_like \(aten.rand_like\): .* draws random numbers"),
        (lambda x: x.add_(1) * 2, "changes inputs_0 in place; clone it first"),
        (lambda x: x.cfloat().abs(), "a tensor of type complex64"),
    ],
)
def test_a_refusal_names_the_node_and_gives_no_idle_advice(function, message):
    with pytest.raises(ts.TunespaceError, match=message) as caught:
        ts.list_tasks(exported(function, randn(3, 4), dynamic=({0: Dim.AUTO},)))
    assert "--shape" not in str(caught.value)


def test_the_steps_of_a_recurrent_layer_share_their_kernels():
    program = exported(Program(lambda x, f: f(x)[0], nn.LSTM(8, 16)), randn(256, 2, 8))
    assert len(ts.list_tasks(program).tasks) < 12
