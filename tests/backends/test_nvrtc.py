from cuda.bindings import nvrtc

from tests.conftest import lacking
from tunespace.backends.cuda.compiling import compile_cubin
from tunespace.backends.cuda.nvrtc import try_cubin

KERNEL = 'extern "C" __global__ void add_one(float* x) { x[threadIdx.x] += 1; }'


def test_a_plain_kernel_needs_no_nvcc_where_there_is_nvrtc(nvcc):
    try:
        nvrtc.nvrtcVersion()
    except RuntimeError:
        lacking("NVRTC")
    cubin = try_cubin(KERNEL, "sm_90a", [], nvcc)
    assert cubin.startswith(b"\x7fELF")
    assert b"add_one" in cubin


def test_a_kernel_with_the_hosts_headers_goes_to_nvcc(nvcc):
    source = "#include <algorithm>\n" + KERNEL
    assert try_cubin(source, "sm_90a", [], nvcc) is None
    assert b"add_one" in compile_cubin(source, "sm_90a", [])
