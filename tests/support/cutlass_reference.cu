// The plugin's two C functions, computed on the CPU by CUTLASS's own reference code. It fixes what each size means.
// The caller defines GEMM_ARGUMENTS and CONVOLUTION_ARGUMENTS, and sets how the next call is to behave.
#include <cutlass/util/reference/host/convolution.h>

static int a_by_rows, b_by_rows, conv_operator;
static float (*finish)(float, float);
extern "C" void behave(int a, int b, int op, float (*epilogue)(float, float)) {
  a_by_rows = a, b_by_rows = b, conv_operator = op, finish = epilogue;
}

GEMM_ARGUMENTS {
  using Rows = cutlass::layout::RowMajor;
  using Columns = cutlass::layout::ColumnMajor;
  for (int z = 0; z < batch; ++z)
    for (int i = 0; i < m; ++i)
      for (int j = 0; j < n; ++j) {
        float total = 0;
        for (int x = 0; x < k; ++x)
          total += ((float*)a)[z * a_batch + (a_by_rows ? Rows(a_leading)({i, x}) : Columns(a_leading)({i, x}))] *
                   ((float*)b)[z * b_batch + (b_by_rows ? Rows(b_leading)({x, j}) : Columns(b_leading)({x, j}))];
        float other = ((float*)source)[z * source_batch + Rows(source_leading)({i, j})];
        ((float*)out)[z * out_batch + Rows(out_leading)({i, j})] = finish(total, other);
      }
  return 0;
}

CONVOLUTION_ARGUMENTS {
  namespace conv = cutlass::conv;
  using Layout = cutlass::layout::TensorNHWC;
  auto op = conv::Operator(conv_operator);
  conv::Conv2dProblemSize size(n, h, w, c, k, r, s, p, q, pad_h, pad_w, stride_h, stride_w, dilation_h, dilation_w,
                               conv::Mode::kCrossCorrelation);
  auto extent = conv::implicit_gemm_tensor_c_extent(op, size);
  int count = extent.product();
  std::vector<float> sums(count);
  cutlass::TensorRef<float, Layout> result(sums.data(), Layout::packed(extent));
  cutlass::reference::host::Conv2d<float, Layout, float, Layout, float, Layout, float>(
      op, size, {(float*)a, Layout(a_pixel, a_row, a_image)},
      {(float*)b, Layout::packed(conv::implicit_gemm_tensor_b_extent(op, size))}, result, result, 1.f, 0.f);
  for (int slice = 0; slice < slices; ++slice)
    for (int i = 0; i < count; ++i)
      ((float*)out)[slice * count + i] = finish(sums[i] / slices, ((float*)source)[source_is_row ? i % extent.c() : i]);
  return 0;
}
