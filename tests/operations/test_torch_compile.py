import pytest

import tunespace as ts
from tests.support.models import attention_block
from tunespace.store.store import Store

pytestmark = pytest.mark.filterwarnings("error:tunespace leaves")


@pytest.fixture
def compiled(torch, db, tmp_path, monkeypatch):
    """Compiles without tuning, into a cache of the test's own."""
    monkeypatch.setenv("TUNESPACE_CACHE", str(tmp_path / "cache"))
    torch._dynamo.reset()
    with torch.no_grad():
        yield lambda function, dynamic=None, **options: torch.compile(
            function, backend="tunespace", dynamic=dynamic, options={"db": db, "trials": 0, **options}
        )


def libraries(tmp_path):
    return {path: path.stat().st_ino for path in tmp_path.glob("cache/torch_compile/*.so")}


@pytest.mark.slow
def test_torch_compile_tunes_and_agrees_with_eager_at_each_shape(torch, compiled, db):
    layer = attention_block(torch, width=8)
    run = compiled(layer, dynamic=False, trials=2, tasks="*gelu*")
    for x in (torch.randn(2, 4, 8), torch.randn(3, 2, 8).transpose(0, 1)):
        torch.testing.assert_close(run(x), layer(x), atol=1e-5, rtol=1e-4)
    with Store(db) as store:
        assert [x.records for x in store.summaries()] == [2, 2]


@pytest.mark.slow
def test_parameters_are_constants_until_one_is_written_in_any_way(torch, compiled, tmp_path):
    layers = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.ReLU(True)).eval()
    run, x = compiled(layers), torch.randn(1, 2, 3, 3)
    torch.testing.assert_close(run(x), layers(x))
    assert [len(ts.load(path).inputs) for path in libraries(tmp_path)] == [1]
    layers[0].weight.numpy()  # reading is no change
    torch.testing.assert_close(run(x), layers(x))
    assert len(libraries(tmp_path)) == 1
    for change in (lambda: layers[0].weight.data.mul_(-2), lambda: layers[1].running_mean.sub_(1)) * 2:
        change()
        torch.testing.assert_close(run(x), layers(x))
    assert len(libraries(tmp_path)) == 3


def test_the_next_start_reuses_the_library(torch, compiled, tmp_path, monkeypatch):
    image = torch.arange(200, 248).byte().reshape(4, 12)
    torch.testing.assert_close(compiled(lambda x: x / 255)(image), image / 255)
    first = libraries(tmp_path)
    torch._dynamo.reset()
    monkeypatch.setattr("tunespace.operations.torch_compile.libraries.load_model", None)
    torch.testing.assert_close(compiled(lambda x: x / 255)(image), image / 255)
    assert libraries(tmp_path) == first != {}


@pytest.mark.slow
def test_strides_aliases_and_changes_of_inputs_are_eagers(torch, compiled, tmp_path):
    def function(x, counter):
        y = x * 2
        top, same = y[:2], (x + 1).clone()
        counter.add_(1)
        torch._dynamo.graph_break()
        top.zero_()
        z = y + 1
        z[0].mul_(3)
        return z, z.T, x.T.relu(), x[1], same, x + 1, y

    x, counters = torch.arange(32.0).reshape(8, 4).T, torch.zeros(2)
    got, want = compiled(function)(x, counters[0]), function(x, counters[1])
    torch.testing.assert_close(got, want, check_stride=True)
    ours, theirs = (
        [[a.untyped_storage()._cdata == b.untyped_storage()._cdata for a in (*r, x)] for b in r] for r in (got, want)
    )
    assert (ours, counters.tolist()) == (theirs, [1, 1])
    assert len(libraries(tmp_path)) >= 3


def test_an_operator_that_we_lack_runs_in_pytorch_and_the_rest_is_compiled(torch, compiled, tmp_path):
    def function(x):
        return torch.linalg.qr(x.exp() + 1)[1].abs().digamma() * 2

    x = torch.randn(4, 4)
    with pytest.warns(UserWarning, match=r"leaves part of a graph to PyTorch: cannot convert node linalg_qr.*1 more"):
        torch.testing.assert_close(compiled(function)(x), function(x), atol=1e-3, rtol=1e-3)
    assert len(libraries(tmp_path)) == 3


def test_a_library_that_differs_from_eager_is_not_used(torch, compiled, tmp_path, monkeypatch):
    from tunespace.importers.torch.reading import CONVERTERS

    monkeypatch.setitem(CONVERTERS, "cos", CONVERTERS["sin"])
    with pytest.warns(UserWarning, match=r"the first node that differs is cos \(aten.cos\)"):
        assert compiled(torch.cos)(torch.zeros(2)).tolist() == [1, 1]
    assert not libraries(tmp_path)


def test_training_stays_in_pytorch_and_a_bad_index_raises_as_it_does_there(torch, compiled):
    weight = torch.ones(3, requires_grad=True)
    with pytest.warns(UserWarning, match="computes no gradients"), torch.enable_grad():
        compiled(lambda w: (w * 3).sum())(weight).backward()
    assert weight.grad.tolist() == [3, 3, 3]
    pick = compiled(lambda x, i: x[i] + 1)
    assert pick(torch.arange(3), torch.tensor([-1])).tolist() == [3]
    with pytest.raises(IndexError, match="out of bounds"):
        pick(torch.arange(3), torch.tensor([3]))


def test_autocast_is_compiled_with_its_conversions(torch, compiled, tmp_path):
    def function(x):
        with torch.autocast("cpu"):
            return (x @ x).relu(), torch.fft.rfft(x).abs() + 1

    x = torch.randn(4, 4)
    torch.testing.assert_close(compiled(function)(x), function(x))
    assert len(libraries(tmp_path)) == 2


def test_symbolic_sizes_are_compiled_once_for_their_range(torch, compiled, tmp_path):
    def function(x):
        return (x.T * torch.arange(len(x)) / len(x)).relu()

    run = compiled(function, dynamic=True)
    for rows, count in ((5, 1), (16, 1), (2, 1), (17, 2)):
        torch.testing.assert_close(run(x := torch.randn(rows, 3)), function(x), check_stride=True)
        assert len(libraries(tmp_path)) == count


def test_floats_that_pytorch_makes_symbolic_are_constants_of_a_library(torch, compiled, tmp_path):
    norm = torch.nn.LayerNorm(3)

    def function(x, temperature):
        return norm(x) / temperature

    run = compiled(function, dynamic=True)
    for rows, temperature, count in ((5, 0.5, 1), (9, 0.5, 1), (9, 3.0, 2), (4, 0.5, 2)):
        torch.testing.assert_close(run(x := torch.randn(rows, 3), temperature), function(x, temperature))
        assert len(libraries(tmp_path)) == count


@pytest.mark.slow
def test_a_float_that_keeps_changing_is_not_compiled_for_ever(torch, compiled, tmp_path):
    run, x = compiled(lambda x, factor: x * factor, dynamic=True), torch.randn(1)
    for factor in (0.5, 1.5, 2.5, 3.5):
        torch.testing.assert_close(run(x, factor), x * factor)
    with pytest.warns(UserWarning, match="keeps changing"):
        torch.testing.assert_close(run(x, 4.5), x * 4.5)
    assert len(libraries(tmp_path)) == 4


@pytest.mark.slow
def test_a_marked_range_is_one_library_with_kernels_for_it(torch, compiled, tmp_path):
    layer, x = torch.nn.Linear(32, 32), torch.randn(50, 32)
    torch._dynamo.mark_dynamic(x, 0, min=40, max=70)
    run = compiled(layer)
    for rows in (x, torch.randn(41, 32), torch.randn(70, 32)):
        torch.testing.assert_close(run(rows), layer(rows), atol=1e-5, rtol=1e-4)
    assert [b"tunespace_range_" in path.read_bytes() for path in libraries(tmp_path)] == [True]


@pytest.mark.slow
def test_sizes_that_a_library_cannot_follow_are_fixed_and_stretches_are_told_the_others(torch, compiled, tmp_path):
    def function(x):
        columns = (x.sum(1) * len(x) ** 0.5).digamma()
        return columns[:, None] * torch.arange(x.shape[1])

    run = compiled(function, dynamic=True)
    with pytest.warns(UserWarning, match="cannot convert node digamma"):
        for shape, count in (((3, 5), 2), ((3, 9), 2), ((4, 9), 4)):
            torch.testing.assert_close(run(x := torch.rand(shape) + 1), function(x))
            assert len(libraries(tmp_path)) == count
