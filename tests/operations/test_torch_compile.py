import pytest

from tests.support.models import attention_block
from tunespace.store.store import Store


@pytest.mark.slow
def test_torch_compile_tunes_and_agrees_with_eager_at_each_shape(torch, db, recwarn):
    layer = attention_block(torch)
    compiled = torch.compile(layer, backend="tunespace", options={"db": db, "trials": 2, "tasks": "*gelu*"})
    with torch.no_grad():
        for x in (torch.randn(2, 8, 32), torch.randn(8, 2, 32).transpose(0, 1), torch.randn(2, 5, 32)):
            torch.testing.assert_close(compiled(x), layer(x), atol=1e-5, rtol=1e-4)
        layer.up.weight.mul_(2)
        torch.testing.assert_close(compiled(x), layer(x), atol=1e-5, rtol=1e-4)
    assert not [x for x in recwarn if "PyTorch" in str(x.message)]
    with Store(db) as store:
        assert [x.records for x in store.summaries()] == [2, 2]


def test_training_and_mutation_stay_in_pytorch(torch, db):
    def bump(x):
        return x.add_(1) * 2

    weight, x = torch.ones(3, requires_grad=True), torch.zeros(3)
    with pytest.warns(UserWarning, match="computes no gradients"):
        torch.compile(lambda w: (w * 3).sum(), backend="tunespace", options={"db": db})(weight).backward()
    with pytest.warns(UserWarning, match="leaves a graph to PyTorch: the program changes"):
        assert torch.compile(bump, backend="tunespace", options={"db": db})(x).tolist() == [2, 2, 2]
    assert (weight.grad.tolist(), x.tolist()) == ([3, 3, 3], [1, 1, 1])
