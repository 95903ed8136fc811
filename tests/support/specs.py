"""NumPy references for workload specs, written from the documentation of the specs."""

import numpy as np
from scipy.special import erf

from tests.support.cases import convolve, softmax
from tunespace.workloads.specs import parse_spec

_STEPS = {
    "bias": lambda x, rest: x + rest.pop(0),
    "residual": lambda x, rest: x + rest.pop(0),
    "mul": lambda x, rest: x * rest.pop(0),
    "scale": lambda x, rest: x * rest.pop(0),
    "relu": lambda x, rest: np.maximum(x, 0),
    "gelu": lambda x, rest: x * (1 + erf(x / np.sqrt(2))) / 2,
    "silu": lambda x, rest: x * np.exp(-np.logaddexp(0, -x)),
}


def _gradient(spec, x, y):
    """Tap by tap: each one pairs the result's pixels with a strided part of the padded image."""
    (n, h, w, _, k, r, s), stride = spec.sizes, spec.options.get("stride", 1)
    top, left = (spec.options.get("pad", taps // 2) for taps in (r, s))

    def part(image, dy, dx, rows, columns):
        return image[:, dy::stride, dx::stride][:, :rows, :columns]

    if spec.operator == "conv2d_wgrad":
        image = np.pad(x, [(0, 0), (top, top), (left, left), (0, 0)])
        taps = [np.einsum("npqc,npqk->ck", part(image, *tap, *y.shape[1:3]), y) for tap in np.ndindex(r, s)]
        return np.reshape(taps, (r, s, -1, k))
    extra = spec.options.get("extra", 0)
    image = np.zeros((n, (h - 1) * stride + r + extra, (w - 1) * stride + s + extra, k), x.dtype)
    for tap in np.ndindex(r, s):
        part(image, *tap, h, w)[...] += x @ y[tap].T
    return image[:, top : image.shape[1] - top, left : image.shape[2] - left]


def reference_for(text):
    spec = parse_spec(text)
    options = spec.options

    def operator(rest):
        x = rest.pop(0)
        if spec.operator in ("softmax", "sum"):
            axis = options.get("axis", 1)
            return softmax(x, axis) if spec.operator == "softmax" else x.sum(axis)
        if spec.operator == "transpose":
            return x.T
        y = rest.pop(0)
        if spec.operator == "rms_norm":
            return x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-5) * y
        if spec.operator == "layer_norm":
            return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * y + rest.pop(0)
        if spec.operator == "conv2d":
            return convolve(x, y, options.get("stride", 1), options.get("pad", [taps // 2 for taps in y.shape[:2]]))
        if spec.operator in ("conv2d_transpose", "conv2d_wgrad"):
            return _gradient(spec, x, y)
        x = x.swapaxes(-1, -2) if options.get("ta") else x
        return x @ (y.swapaxes(-1, -2) if options.get("tb") or spec.operator in ("dense", "gemv") else y)

    def reference(*inputs):
        rest = list(inputs)
        result = operator(rest)
        for name in spec.epilogues:
            result = _STEPS[name](result, rest)
        assert not rest
        return result

    return reference
