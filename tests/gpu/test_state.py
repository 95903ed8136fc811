import pytest

import tunespace as ts
from tests.conftest import require_torch

torch = require_torch()


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.randn(6, 300, 40))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x, at):
        self.rows[:, at] = x + self.calls.add_(1)
        return self.rows[:, :2].clone()


@pytest.mark.parametrize("count", [1, 290])
def test_replayed_calls_write_a_cache_where_it_lies(gpu, db, tmp_path, count):
    module = Cache()
    calls = [(torch.randn(6, count, 40), torch.randint(0, 300, (count,))) for _ in range(5)]
    program = torch.export.export(module, (calls[0][0], torch.arange(count)))
    assert all(task.best and not task.failures for task in ts.tune_model(program, gpu, trials=12, db=db).tasks)
    model = ts.load(ts.export(program, tmp_path / "lib.so", gpu, db=db).path)
    for _ in range(2):
        want = module.rows.clone()
        for number, (x, at) in enumerate(calls, 1):
            for position, row in enumerate(at):  # of two updates of one row, the later counts
                want[:, row] = x[:, position] + number
            assert torch.equal(model(x.cuda(), at.cuda()).cpu(), want[:, :2])
        assert torch.equal(torch.from_dlpack(model.state["rows"]).cpu(), want)
        model.reset()
