"""Dense layers with quantised weights, in the layouts that people keep them in."""

import numpy as np
import torch

from tests.support.values import arguments_for

NF4 = [-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407]
NF4 += [0.5626, 0.723, 1.0]
FP4 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


def integers(dtype, *shape):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape).to(dtype)


class Layer(torch.nn.Module):
    """A subclass gives its tensors in `tensors`, and the N x K weight in `decoded`."""

    def __init__(self, n, k, group, dtype):
        super().__init__()
        self.n, self.k, self.group, self.dtype = n, k, group, dtype
        for name, tensor in self.tensors(n, k, k // group).items():
            self.register_buffer(name, tensor.to(dtype) if tensor.is_floating_point() else tensor)
        self.register_buffer("bias", torch.randn(n).to(dtype))

    def forward(self, x):
        return torch.nn.functional.linear(x, self.decoded(), self.bias)


class Gptq(Layer):
    def tensors(self, n, k, groups):
        words = {"qweight": integers(torch.int32, k // 8, n), "qzeros": integers(torch.int32, groups, n // 8)}
        return {**words, "scales": torch.rand(groups, n) / 50, "shifts": torch.arange(0, 32, 4, dtype=torch.int32)}

    def decoded(self):
        zeros = ((self.qzeros[:, :, None] >> self.shifts).to(torch.int8) & 15).reshape(-1, 1, self.n) + 1
        codes = ((self.qweight[:, None, :] >> self.shifts[:, None]).to(torch.int8) & 15).reshape(-1, self.group, self.n)
        return (self.scales[:, None] * (codes - zeros)).reshape(self.k, self.n).T


class Awq(Layer):
    def tensors(self, n, k, groups):
        words = {"qweight": integers(torch.int32, k, n // 8), "qzeros": integers(torch.int32, groups, n // 8)}
        order = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], dtype=torch.int32)
        return {**words, "scales": torch.rand(groups, n) / 50, "shifts": 4 * order}

    def decoded(self):
        codes, zeros = ((x[:, :, None] >> self.shifts).flatten(1) & 15 for x in (self.qweight, self.qzeros))
        zeros, scales = (x.repeat_interleave(self.group, 0) for x in (zeros, self.scales))
        return ((codes - zeros) * scales).T


class Nibbles(Layer):
    """Bytes in order along K, with a scale and an offset."""

    def tensors(self, n, k, groups):
        terms = {"scales": torch.rand(n, groups, 1) / 50, "offsets": torch.randn(n, groups, 1) / 50}
        return {"packed": integers(torch.uint8, n, k // 2), **terms}

    def decoded(self):
        codes = torch.stack([self.packed & 15, self.packed >> 4], -1).reshape(self.n, -1, self.group)
        return ((codes.to(self.dtype) - 8) * self.scales + self.offsets).flatten(1)


class Nf4(Layer):
    """One flat run of bytes, with the first code in the high half."""

    def tensors(self, n, k, groups):
        return {
            "packed": integers(torch.uint8, n * k // 2),
            "peaks": torch.rand(n * groups, 1) / 8,
            "table": torch.tensor(NF4),
        }

    def decoded(self):
        codes = torch.stack([self.packed >> 4, self.packed & 15], -1).reshape(-1, self.group)
        return (self.table[codes.long()] * self.peaks).reshape(self.n, self.k)


class Mxfp4(Layer):
    """Both halves of a byte are looked up before they are interleaved, and a scale is an exponent."""

    def tensors(self, n, k, groups):
        exponents = torch.randint(119, 124, (n, groups, 1), dtype=torch.uint8)
        blocks = integers(torch.uint8, n, groups, self.group // 2)
        return {"blocks": blocks, "exponents": exponents, "table": torch.tensor(FP4)}

    def decoded(self):
        halves = [self.table[half.long()] for half in (self.blocks & 15, self.blocks >> 4)]
        scales = torch.exp2(self.exponents.float() - 127).to(self.dtype)
        return (torch.stack(halves, -1).flatten(2) * scales).flatten(1)


class Bytes(Layer):
    """Signed bytes with one scale for each column."""

    def tensors(self, n, k, groups):
        return {"codes": integers(torch.int8, n, k), "scales": torch.rand(n, 1) / 500}

    def decoded(self):
        return self.codes.to(self.dtype) * self.scales


LAYERS = {layer.__name__.lower(): layer for layer in (Gptq, Awq, Nibbles, Nf4, Mxfp4, Bytes)}


def exported_layer(name, rows, n, k, group, dtype):
    """The layer, an input for it, and the program."""
    torch.manual_seed(0)
    layer, x = LAYERS[name](n, k, group, dtype), torch.randn(1, rows, k).to(dtype)
    return layer, x, torch.export.export(layer, (x,))


def spec_arguments(workload, bits, seed=0):
    """Arguments for a `dense` spec with quantised weights, and the products' sums in float64."""
    arguments, rng = arguments_for(workload, seed), np.random.default_rng(seed)
    x, words, scales = arguments[:3]
    words[...], scales[...] = rng.integers(0, 2**32, words.shape), rng.normal(0, 0.05, scales.shape)
    codes = (words[..., None] >> np.arange(0, 32, bits, dtype="uint32") & (2**bits - 1)).astype("int32")
    zeros = arguments[3][..., None] & (2**bits - 1) if arguments[3].dtype == "uint8" else 2 ** (bits - 1)
    weight = (codes.reshape(*scales.shape, -1) - zeros) * scales.astype("float64")[..., None]
    return arguments, x.astype("float64") @ weight.astype(x.dtype).astype("float64").reshape(len(words), -1).T


def normalised_block(name, dtype, width=256):
    """A norm, a gated layer and a residual, as in a language model: two products and nothing else."""

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            shapes = (3 * width, width), (width, 3 * width // 2)
            self.up, self.down = (
                LAYERS[name](n, k, 64, dtype) if name else torch.nn.Linear(k, n, dtype=dtype) for n, k in shapes
            )
            self.gain = torch.nn.Parameter(torch.rand(width).to(dtype))

        def forward(self, x):
            wide = x.float()
            normal = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(dtype) * self.gain
            gate, value = self.up(normal).chunk(2, -1)
            return x + self.down(torch.nn.functional.silu(gate) * value)

    torch.manual_seed(0)
    return Block()
