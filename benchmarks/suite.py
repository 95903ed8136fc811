"""The workloads, by part. `dense` has its weight as N x K, and `matmul` as K x N."""

PARTS = {
    "gemm": [
        "matmul:1024x1024x1024:f16",
        "dense:2048x2048x2048:f16",
        "dense:4096x4096x4096:bf16",
        "matmul:8192x8192x8192:bf16",
        "dense:2048x14336x4096:bf16",
        "dense:2048x4096x14336:bf16",
        "dense:16x14336x4096:bf16",
        "dense:128x4096x4096:f16",
        "dense:1000x3000x2008:f16",
        "batch_matmul:32x512x512x128:f16",
        "dense:4096x4096x4096:e4m3+scale",
        "dense:4096x4096x4096:i8",
    ],
    "fused": [
        "dense:4096x3072x768:f16+bias+gelu",
        "dense:4096x768x3072:f16+bias+residual",
        "dense:2048x11008x4096:bf16+silu+mul",
        "dense:8192x1024x1024:f16+bias+relu",
    ],
    "convolution": [
        "conv2d:32x56x56x64x64x3x3:f16",
        "conv2d:32x28x28x128x128x3x3:f16",
        "conv2d:32x14x14x1024x256x1x1:f16",
        "conv2d:32x224x224x3x64x7x7:f16:stride=2",
    ],
    "memory-bound": [
        "softmax:8192x4096:f32",
        "softmax:32x128256:f32",
        "rms_norm:16384x4096:f16",
        "layer_norm:8192x768:f16",
        "gemv:14336x4096:f16",
        "sum:16384x4096:f32:axis=0",
    ],
    "float32": ["matmul:2048x2048x2048:f32", "dense:512x3072x768:f32"],
    "gradients": [
        "conv2d_transpose:32x28x28x128x64x3x3:f16:stride=2:extra=1",
        "conv2d_transpose:32x14x14x256x256x3x3:f16",
        "conv2d_wgrad:32x56x56x64x64x3x3:f16",
        "conv2d_wgrad:32x14x14x256x256x3x3:f16",
    ],
    "cpu": [
        "matmul:1024x1024x1024:f32",
        "dense:128x3072x768:f32",
        "dense:1x4096x4096:f32",
        "dense:512x512x512:u8i8",
        "conv2d:1x56x56x64x64x3x3:f32",
        "dense:128x3072x768:f32+bias+gelu",
        "conv2d:1x56x56x64x64x3x3:f32+bias+relu",
    ],
    "amx": [
        "dense:512x4096x1024:bf16",
        "dense:2048x2048x2048:bf16",
        "dense:128x4096x4096:bf16",
        "dense:512x4096x1024:i8",
        "dense:2048x2048x2048:i8",
        "dense:128x4096x4096:i8",
    ],
}

CPU_PARTS = ("cpu", "amx")
USUAL_PARTS = [part for part in PARTS if part != "amx"]  # that one needs a processor with AMX
