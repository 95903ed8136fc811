"""Kernels and libraries that need scratch memory, used on several streams, in several threads and in graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import tvm
import tvm_ffi
from tvm import relax

import tunespace as ts
from tests.support.candidates import kernel_of
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload

ROUNDS = 30


def column_sum_kernel(rows, columns):
    """A kernel that keeps partial sums in scratch memory."""
    space, workload = ts.resolve("cuda", only="strided-reduce"), load_workload(f"sum:{rows}x{columns}:f32:axis=0")
    family = bind_family(space.families[0], workload.func)
    knobs = next(knobs for _, knobs in family.table.ranked if knobs["slices"] > 1)
    return kernel_of(space, workload, family.family, family.lower(family.candidate_for(knobs).recipe))


def column_sum(torch, rows=65536, columns=256):
    kernel = column_sum_kernel(rows, columns)

    def run(matrix):
        kernel(matrix, out := torch.empty(columns, device="cuda"))
        return out

    return run


def two_sums(matrix):
    return (matrix - matrix.sum(0, keepdim=True)).sum(1)


def exported_model(torch, path):
    """A library whose intermediate tensors are scratch memory. It is called through TVM alone."""

    class Model(torch.nn.Module):
        def forward(self, matrix):
            return two_sums(matrix)

    ts.export(torch.export.export(Model(), (torch.zeros(4096, 256),)), path, "cuda", jobs=2)

    def new_machine():
        main = relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cuda())["main"]

        def run(matrix):
            with tvm_ffi.use_raw_stream(tvm.cuda(), torch.cuda.current_stream().cuda_stream):
                return torch.from_dlpack(main(tvm_ffi.from_dlpack(matrix))).clone()

        return run

    return new_machine


@pytest.fixture(params=["kernel", "library"])
def subject(request, gpu, torch, tmp_path):
    """What makes a caller, four different inputs, and the right result for each."""
    if request.param == "kernel":
        run = column_sum(torch)
        make, rows, reference = lambda: run, 65536, lambda matrix: matrix.sum(0)
    else:
        make, rows, reference = exported_model(torch, tmp_path / "lib.so"), 4096, two_sums
    inputs = [torch.randint(0, 4 + index, (rows, 256), device="cuda").float() for index in range(4)]
    wanted = [reference(matrix) for matrix in inputs]  # sums of small whole numbers are exact in any order
    torch.cuda.synchronize()
    return make, inputs, wanted


def test_streams_that_run_at_once_do_not_share_scratch(torch, subject):
    make, inputs, wanted = subject
    run, streams, results = make(), [torch.cuda.Stream() for _ in inputs], []
    for stream in streams:  # the work piles up behind these, and then all the streams start together
        with torch.cuda.stream(stream):
            run(inputs[0])
            torch.cuda._sleep(100_000_000)
    for _ in range(ROUNDS):
        for stream, matrix in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                results.append(run(matrix))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, wanted * ROUNDS))


@pytest.mark.parametrize("has_own_stream", [True, False])
def test_threads_do_not_share_scratch(torch, subject, has_own_stream):
    make, inputs, wanted = subject

    def work(matrix):
        run = make()  # TVM's virtual machine is for one thread at a time
        with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
            return torch.stack([run(matrix) for _ in range(ROUNDS)]).cpu()

    with ThreadPoolExecutor(len(inputs)) as threads:
        for got, want in zip(threads.map(work, inputs), wanted, strict=True):
            assert (got == want.cpu()).all()


def test_graphs_keep_their_scratch_while_other_work_runs(torch, subject):
    make, inputs, wanted = subject
    run, graphs, outputs = make(), [torch.cuda.CUDAGraph() for _ in range(2)], []
    run(inputs[0])
    for graph, matrix in zip(graphs, inputs, strict=False):
        with torch.cuda.graph(graph):
            outputs.append(run(matrix))
    wide = torch.ones(8192, 16384, device="cuda")
    assert (column_sum(torch, *wide.shape)(wide) == 8192).all()  # it needs far more scratch than there is
    streams, results = [torch.cuda.Stream() for _ in graphs], []
    for _ in range(ROUNDS):
        for stream, graph, output in zip(streams, graphs, outputs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                results.append(output.clone())
        results.append(run(inputs[2]))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, wanted[:3] * ROUNDS))


def test_scratch_is_reused_and_a_destroyed_graph_gives_it_back(gpu, torch, tmp_path):
    """The library's result lies in scratch memory, so its address shows which block a call was given."""
    matrix = torch.ones(4096, 256, device="cuda")
    exported_model(torch, tmp_path / "lib.so")
    main = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "lib.so")), tvm.cuda())["main"]

    def address():
        with tvm_ffi.use_raw_stream(tvm.cuda(), torch.cuda.current_stream().cuda_stream):
            return main(tvm_ffi.from_dlpack(matrix)).data_ptr()

    def captured_address():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = address()
        graph.replay()
        torch.cuda.synchronize()
        return found

    assert len({address() for _ in range(ROUNDS)}) <= 4
    # CUDA reports a graph's end on a thread of its own, so a block may come back a few captures late.
    assert len({captured_address() for _ in range(ROUNDS)}) < ROUNDS / 2


def test_a_call_leaves_the_current_device_as_it_found_it(gpu, torch):
    """A thread that has not chosen a device has no context, so one card is enough to see a change."""
    from cuda.bindings import driver

    kernel, matrix, out = column_sum_kernel(4096, 256), *(torch.ones(x, device="cuda") for x in [(4096, 256), 256])

    def contexts_around_a_call():
        before = int(driver.cuCtxGetCurrent()[1])
        kernel(matrix, out)
        return before, int(driver.cuCtxGetCurrent()[1])

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(contexts_around_a_call).result() == (0, 0)
    before, after = contexts_around_a_call()
    assert before == after != 0
    assert (out == 4096).all()
