"""Models that change their buffers in place, and entry points that share them."""

import copy

import numpy as np
import pytest
from safetensors import safe_open

import tunespace as ts
from tests.conftest import require_torch

torch = require_torch()

from tests.support.stateful import Stateful  # noqa: E402


def write_rows(self, x, rows):
    self.cache.index_copy_(1, rows, x * 2)
    return self.cache.sum(1)


def read_then_write(self, x, rows):
    before = self.cache * 1
    self.cache[:, rows] = x
    return before + self.cache


def write_twice(self, x, rows):
    self.cache[:, rows] = x
    self.cache[:, (rows + 1) % 6] = -x
    return self.cache


def write_a_slice(self, x, rows):
    self.cache[:, 1:3] = x
    return self.cache[:, rows]


def swap(self, x, rows):
    first = self.cache.clone()
    self.cache.copy_(self.other + x.sum())
    self.other.copy_(first)
    return self.count.add_(rows.sum()) * 2


@pytest.mark.parametrize(
    ("step", "overwrites"), [(write_rows, 1), (read_then_write, 0), (write_twice, 2), (write_a_slice, 1), (swap, 0)]
)
def test_calls_change_the_state_as_they_change_eager_buffers(step, overwrites, tmp_path, db):
    torch.manual_seed(0)
    module = Stateful(step, cache=torch.randn(3, 6, 4), other=torch.zeros(3, 6, 4), count=torch.tensor(7))
    calls = [(torch.randn(3, 2, 4), torch.tensor(rows)) for rows in ([0, 4], [5, 1], [2, 3])]
    program, first = torch.export.export(module, calls[0]), module.cache.clone()
    assert sum(task.weight for task in ts.list_tasks(program).tasks if "overwrite" in task.name) == overwrites
    assert ts.export(program, tmp_path / "lib.so", db=db).check.is_checked
    assert torch.equal(module.cache, first)

    model = ts.load(tmp_path / "lib.so")
    for _ in range(2):
        eager = copy.deepcopy(module)
        results = [(model(*inputs), eager(*inputs).clone()) for inputs in calls]  # a later call must not change one
        torch.testing.assert_close(*zip(*results, strict=True))
        for name, tensor in model.state.items():
            torch.testing.assert_close(torch.from_dlpack(tensor), getattr(eager, name))
        model.reset()


@pytest.fixture
def entries():
    """`add` changes a buffer that is small enough to be folded away in `look`, which only reads it."""
    buffers = {"total": torch.ones(2), "weight": torch.randn(64, 2)}

    def add(self, x):
        self.total.add_((x @ self.weight).sum(0))

    rows = {"inputs": ({0: torch.export.Dim("rows")},)}
    return buffers, {
        "add": torch.export.export(Stateful(add, **buffers), (torch.randn(3, 64),), dynamic_shapes=rows),
        "look": torch.export.export(
            Stateful(lambda self, x: x @ self.weight + self.total, **buffers), (torch.ones(1, 64),)
        ),
    }


def test_entry_points_share_their_state_and_their_weights(entries, tmp_path, db):
    (buffers, programs), x = entries, torch.randn(5, 64)
    done = ts.export(programs, tmp_path / "lib.so", db=db, weights_beside=True)
    assert done.check.is_checked
    with safe_open(done.weights, "np") as file:
        assert sorted(file.keys()) == ["total", "weight"]
    model, other = ts.load(done.path), ts.load(done.path)
    assert (model.entries, model["add"](x)) == (("add", "look"), ())
    torch.testing.assert_close(model["look"](0 * x[:1])[0], 1 + (x @ buffers["weight"]).sum(0))
    np.testing.assert_array_equal(other["look"](np.zeros((1, 64), "float32")), [[1, 1]])
    with pytest.raises(ts.TunespaceError, match=r'call one, as in model\["add"\]'):
        model(x)
    with pytest.raises(ts.TunespaceError, match='unknown entry point "lok"; did you mean "look"'):
        model["lok"]


def test_what_cannot_be_shared_is_refused(entries):
    _, programs = entries
    stranger = torch.export.export(Stateful(lambda self, x: x + self.total, total=torch.zeros(2)), (torch.ones(2),))
    whole = torch.zeros(4)
    aliased = Stateful(lambda self, x: self.front.add_(x) + self.whole[:2], front=whole[:2], whole=whole)
    for model, message in [
        ({**programs, "stranger": stranger}, "total has another shape, type or first value in stranger"),
        ({"a b": stranger}, "'a b' cannot name an entry point"),
        ({"one": stranger, "two": "sum:4x4:f32"}, "must be programs of one format"),
        ({}, "must be programs of one format"),
        (torch.export.export(aliased, (torch.ones(2),)), "shares its memory with whole|cannot remove"),
    ]:
        with pytest.raises(ts.TunespaceError, match=message):
            ts.list_tasks(model)
    with pytest.raises(ts.TunespaceError, match=r"say which entry point has the input inputs_0, as in add\.inputs_0"):
        ts.list_tasks(programs, shapes={"inputs_0": "4x64"})
    assert not ts.list_tasks(programs, shapes={"add.inputs_0": "4x64"}).not_tuned


@pytest.mark.slow
def test_a_cache_is_written_by_one_kernel_for_a_range_of_rows(tmp_path, db):
    def write(self, x, rows):
        self.cache.index_copy_(1, rows, x * 2)

    module, count = Stateful(write, cache=torch.zeros(2, 40, 64)), torch.export.Dim("count")
    example = torch.ones(2, 3, 64), torch.arange(3)
    program = torch.export.export(module, example, dynamic_shapes={"inputs": ({1: count}, {0: count})})
    done = ts.export(program, tmp_path / "lib.so", db=db, dims={"inputs_1.0": "17..32"})
    assert not [fallback for fallback in done.fallbacks if "at run time" in fallback.reason]
    model, x, rows = ts.load(done.path), torch.randn(2, 21, 64), torch.randperm(40)[:21]
    model(x, rows), module(x, rows)
    torch.testing.assert_close(torch.from_dlpack(model.state["cache"]), module.cache)
