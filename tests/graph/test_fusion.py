"""Which kernels a program is cut into. Each cut is also run, and compared with PyTorch."""

from functools import partial

import numpy as np
import pytest

import tunespace as ts
from tests.support.converted import with_default_schedules
from tunespace.graph.lowering.stages import outputs_of
from tunespace.graph.sources import load_model

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn

GPU = "nvidia/nvidia-h100"


class Program(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


@pytest.fixture
def kernels(tmp_path):
    """Cut a program for a GPU, check its values on this machine, and return each call's name and kernel."""

    def cut(program, *inputs, dynamic_shapes=None, others=()):
        torch.manual_seed(0)
        inputs = tuple(torch.randn(x) if isinstance(x, tuple) else x for x in inputs)
        exported, space = torch.export.export(program.eval(), inputs, dynamic_shapes=dynamic_shapes), ts.resolve(GPU)
        run = with_default_schedules(model := load_model(exported, space), tmp_path)
        for case in (inputs, *others):
            results, wanted = run(*(x.numpy() for x in case)), program(*case)
            pairs = zip(results, wanted, strict=True) if isinstance(wanted, tuple) else [(results, wanted)]
            for got, want in pairs:
                np.testing.assert_allclose(got, want.detach().numpy(), atol=1e-4, rtol=1e-4)
        return model.program.calls

    return cut


def output_shapes(kernel):
    return [output.shape for output in outputs_of(kernel.attributes["result"])]


def add_and_norm(x, residual):
    total = x + residual
    return total * torch.rsqrt(total.square().mean(-1, keepdim=True) + 1e-6), total


def test_a_sum_and_its_norm_are_two_outputs_of_one_kernel(kernels):
    ((_, kernel),) = kernels(Program(add_and_norm), (300, 64), (300, 64))
    assert output_shapes(kernel) == [(300, 64), (300, 64)]


def test_reductions_over_the_same_rows_share_a_kernel_and_others_do_not(kernels):
    calls = kernels(Program(lambda x: (x.sum(1), x.amax(1), x.sum(0))), (24, 40))
    assert sorted(len(output_shapes(kernel)) for _, kernel in calls) == [1, 2]


def test_outputs_that_a_size_can_empty_one_at_a_time_do_not_share_a_kernel(kernels):
    program, columns = Program(lambda x: (x.sum(1), x - x.sum(1, keepdim=True))), torch.export.Dim("n", min=0)
    calls = kernels(program, (4, 6), dynamic_shapes=(({1: columns},),), others=[(torch.ones(4, 0),)])
    assert len(calls) == 2


def test_a_loss_never_stores_its_log_probabilities(kernels):
    calls = kernels(nn.CrossEntropyLoss(), (40, 90), torch.arange(40))
    assert len(calls) <= 2
    assert {kernel.count for _, kernel in calls} == {1}


def test_an_activation_joins_its_group_norm_through_the_reshape(kernels):
    assert len(kernels(nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU()), (2, 16, 5, 6))) == 1


@pytest.mark.parametrize("groups", [1, 2, 16])
def test_a_lone_convolution_keeps_the_programs_layout(kernels, groups):
    program = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(16, 16, 3, groups=groups), nn.ReLU())
    ((_, kernel),) = kernels(program, (2, 16, 9, 7))
    assert (kernel.inputs[0].shape, kernel.shape) == ((2, 16, 9, 7), (2, 16, 8, 6))


def test_between_convolutions_the_channels_stay_last_and_no_kernel_only_transposes(kernels):
    def block(x, first, norm, second):
        return F.max_pool2d(second(F.silu(norm(first(x)))), 2)

    program = Program(block, nn.Conv2d(3, 16, 3), nn.GroupNorm(4, 16), nn.Conv2d(16, 8, 3))
    calls = kernels(program, (2, 3, 14, 10))
    assert [kernel.shape for _, kernel in calls] == [(2, 12, 8, 16), (2, 96, 4, 4), (2, 10, 6, 8), (2, 8, 5, 3)]


def test_a_convolution_whose_readers_want_tokens_stores_them_so(kernels):
    program = Program(lambda x, patches: patches(x).flatten(2).transpose(1, 2), nn.Conv2d(3, 16, 4, 4))
    ((_, kernel),) = kernels(program, (2, 3, 8, 12))
    assert kernel.shape == (2, 2, 3, 16)


def test_convolutions_write_their_concatenation_in_place(kernels):
    def inception(x, first, second, last):
        return last(torch.cat([F.relu(first(x)), second(x)], 1))

    program = Program(inception, nn.Conv2d(8, 8, 1), nn.Conv2d(8, 16, 3, padding=1), nn.Conv2d(24, 8, 1))
    calls = [(name, kernel.shape) for name, kernel in kernels(program, (2, 8, 5, 6)) if name != "transpose"]
    assert [shape for _, shape in calls] == [(2, 5, 6, 24), (2, 5, 6, 24), (2, 8, 5, 6)]
    assert all("conv2d" in name for name, _ in calls)


def test_queries_keys_and_values_are_one_product_that_the_next_reads_in_place(kernels):
    def scores(x, query, key, value):
        q, k, v = (project(x).unflatten(-1, (2, 8)).transpose(1, 2) for project in (query, key, value))
        return (q @ k.transpose(2, 3)).relu() @ v

    calls = kernels(Program(scores, nn.Linear(12, 16), nn.Linear(12, 16, bias=False), nn.Linear(12, 16)), (3, 5, 12))
    assert [kernel.shape for _, kernel in calls] == [(3, 5, 48), (3, 2, 5, 5), (3, 2, 5, 8)]


@pytest.mark.parametrize(("rows", "widths"), [(4, [1024, 512]), (2048, [512, 512])])
def test_gate_and_up_are_one_product_unless_their_epilogues_save_more(kernels, rows, widths):
    program = Program(lambda x, gate, up: F.silu(gate(x)) * up(x), nn.Linear(8, 512), nn.Linear(8, 512))
    assert [kernel.shape[-1] for _, kernel in kernels(program, (rows, 8))] == widths


@pytest.mark.parametrize("stride", [4, 3])
def test_steps_that_differ_in_an_offset_are_one_function(kernels, stride):
    def unrolled(x, state, mix):
        for step in range(10):
            state = mix(state * x[:, stride * step : stride * step + 4]).tanh()
        return state

    calls = kernels(Program(unrolled, nn.Linear(4, 4)), (3, 40), (3, 4))
    assert (len(calls), len({name for name, _ in calls})) == (11, 3)  # the first and the last step differ


def test_a_step_of_an_lstm_is_a_product_and_one_kernel_for_both_states(kernels):
    calls = kernels(Program(lambda x, lstm: lstm(x)[0], nn.LSTM(8, 16)), (6, 3, 8))
    assert len(calls) <= 2 * 6 + 3
    assert sum(len(output_shapes(kernel)) == 2 for _, kernel in calls) == 5


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("after", [lambda y: y.amin(1), lambda y: y.argmax(1), lambda y: y.argsort(1)])
def test_a_product_stores_its_own_type_and_not_the_keys_that_put_it_in_order(dtype, after):
    program = Program(lambda x, layer: after(layer(x)), nn.Linear(16, 24)).to(getattr(torch, dtype))
    exported = torch.export.export(program, (torch.randn(8, 16, dtype=getattr(torch, dtype)),))
    (_, product), *_ = load_model(exported, ts.resolve(GPU)).program.calls
    assert product.dtype == dtype


@pytest.mark.parametrize("before", [lambda x: x.sum(1), lambda x: x.softmax(-1), lambda x: x.exp().transpose(1, 2)])
@pytest.mark.parametrize("after", [lambda y: y.argsort(-1), lambda y: y.topk(2, -1).indices])
def test_the_keys_of_a_sort_are_made_from_floats_in_memory(kernels, before, after):
    (_, first), *_ = kernels(Program(lambda x: after(before(x))), (6, 20, 12))
    assert [output.dtype for output in outputs_of(first.attributes["result"])] == ["float32"]


@pytest.mark.parametrize(("factor", "mode"), [(4, "bilinear"), (3.3, "bilinear"), (3, "nearest")])
def test_the_tables_of_a_large_resize_take_no_kernels(kernels, factor, mode):
    assert len(kernels(nn.Upsample(scale_factor=factor, mode=mode), (1, 2, 5, 100))) == 1


@pytest.mark.parametrize(("points", "is_transposed"), [(48, True), (16, False)])
def test_a_grid_sample_of_many_points_gathers_whole_pixels(kernels, points, is_transposed):
    calls = kernels(Program(partial(F.grid_sample, align_corners=False)), (1, 32, 48, 48), (1, points, points, 2))
    assert ([(1, 48, 48, 32)] in [output_shapes(kernel) for _, kernel in calls]) == is_transposed


def test_a_grid_samples_coordinates_are_computed_once_for_all_channels(kernels):
    program = Program(lambda image, grid: F.grid_sample(image, grid, align_corners=False))
    calls = kernels(program, (1, 64, 9, 7), (1, 64, 64, 2))
    assert [kernel.count > 64 * 64 for _, kernel in calls].count(True) == 1


@pytest.mark.parametrize(("count", "largest", "sorts"), [(3, True, False), (5, False, False), (12, True, True)])
def test_a_few_extremes_are_found_without_a_sort_and_ties_go_to_the_first(tmp_path, count, largest, sorts):
    x = torch.randint(-3, 4, (6, 20), generator=torch.Generator().manual_seed(0)).float()
    x[0, 4], x[1, 2], x[2, 3], x[3] = torch.nan, torch.inf, -torch.inf, 1
    model = load_model(torch.export.export(Program(lambda x: x.topk(count, 1, largest)), (x,)), ts.resolve(GPU))
    wanted = x.sort(dim=1, descending=largest, stable=True)
    for got, want in zip(with_default_schedules(model, tmp_path)(x.numpy()), wanted, strict=True):
        np.testing.assert_array_equal(got, want[:, :count].numpy())
    assert any("argsort" in name for name, _ in model.program.calls) == sorts


def test_a_scatter_computes_its_updates_and_its_start(kernels):
    def pass_messages(x, sources, targets):
        return torch.zeros_like(x).index_add(0, targets, (x[sources] - x[targets]).tanh())

    def inputs(nodes, edges):
        return torch.randn(nodes, 6), torch.randint(nodes, (edges,)), torch.randint(nodes, (edges,))

    edges, nodes = torch.export.Dim("edges"), torch.export.Dim("nodes")
    dynamic = (({0: nodes}, {0: edges}, {0: edges}),)
    assert len(kernels(Program(pass_messages), *inputs(9, 50), dynamic_shapes=dynamic, others=[inputs(4, 7)])) == 1


def test_a_scatter_reads_computed_indices_from_memory(kernels):
    calls = kernels(Program(lambda x: torch.zeros(8).index_add(0, (x.sigmoid() * 7).long(), x)), (300,))
    assert [kernel.dtype for _, kernel in calls] == ["int64", "float32"]


def test_an_expanded_index_and_a_scatter_of_one_number(kernels):
    def degrees(x, at):
        return x.scatter_add(1, at[:, :, None].expand(-1, -1, 5), torch.ones(3, 20, 5))

    assert kernels(Program(degrees), (3, 7, 5), torch.randint(7, (3, 20)))[-1][1].inputs[1].shape == (3, 20, 1)


@pytest.mark.parametrize("norm", [nn.LayerNorm(12), nn.RMSNorm(12), nn.Softmax(-1), nn.LogSoftmax(-1)], ids=str)
def test_a_norm_whose_rows_are_then_gathered_is_one_kernel(kernels, norm):
    def windows(x, norm):
        return norm(x).roll((-1, -2), (1, 2)).unflatten(2, (2, 3)).transpose(1, 2).reshape(-1, 9, 12)

    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    assert len(kernels(Program(windows, norm), (5, 3, 6, 12))) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(-1).roll(2, -1),
        lambda x: x.softmax(1).roll(1, 1),
        lambda x: x.softmax(-1)[:, torch.tensor([2, 0, 1] * 4)],
    ],
    ids=["within a row", "not the last axis", "repeated rows"],
)
def test_other_gathers_stay_after_the_norm(kernels, function):
    assert kernels(Program(function), (5, 3, 12))[0][0] == "softmax"
