/* Lets PyTorch's matrix products run at full speed on an AMD processor, so that they are a fair peer.
 *
 * PyTorch multiplies with Intel's MKL, which asks this function whether the processor is Intel's. If it is not, MKL
 * takes kernels that reach about a third of a Zen 5's peak. Preload this file's library to answer in MKL's place:
 *
 *     cc -shared -fPIC -o mkl_on_amd.so benchmarks/mkl_on_amd.c
 *     export LD_PRELOAD=$PWD/mkl_on_amd.so
 */
int mkl_serv_intel_cpu_true(void) { return 1; }
