"""Seeded random problems for the Hopper plugin, each with a random setting of its knobs."""

import random

import numpy as np
from tvm import te, tirx, topi

import tunespace as ts
from tests.support.cases import convolve, product
from tests.support.specs import reference_for
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload

_FLOAT_STEPS = ["bias", "relu", "gelu", "silu", "residual", "mul", "scale"]
_TYPES = {  # spec, and the elements in 16 bytes
    "f16": 8,
    "bf16": 8,
    "f16:f32:f32": 8,
    "bf16:f32:f32": 8,
    "e4m3": 16,
    "e5m2:f32:f16": 16,
    "i8": 16,
    "u8i8": 16,
    "f32": 4,
}


def random_spec(seed):
    rng = random.Random(seed)
    types = rng.choice([*_TYPES, "f16", "bf16", "f16"])
    granule = _TYPES[types]

    def extent(aligned, most=700):
        size = rng.choice([rng.randint(2, 40), rng.randint(2, most), rng.randint(2, most), 64 * rng.randint(1, 8)])
        return -(-size // granule) * granule if aligned else size

    steps = rng.sample(["bias", "relu", "residual"] if types in ("i8", "u8i8") else _FLOAT_STEPS, rng.randint(0, 3))
    epilogue = "".join(f"+{x}" for x in steps)
    if granule == 8 and rng.random() < 0.3:
        side, channels = rng.choice([1, 3, 3, 5]), rng.choice([3, 8, 24, 64, 72, 128])
        channels = 8 if (side, channels) == (1, 3) else channels
        sizes = [rng.randint(1, 5), rng.randint(6, 30), rng.randint(6, 30), channels, extent(True, 200), side, side]
        options = f":stride={rng.choice([1, 1, 2, 3])}:pad={rng.randint(0, side // 2)}"
        return f"conv2d:{'x'.join(map(str, sizes))}:{types}{options}{epilogue}"
    ta, tb = (rng.random() < 0.4, rng.random() < 0.5) if granule == 8 else (False, True)
    m = extent(ta) * (12 if rng.random() < 0.15 else 1)  # some have more tiles than the card has cores
    sizes = [m, extent(not tb or rng.random() < 0.7), extent(not ta or tb)]
    batch = [rng.randint(2, 9)] if rng.random() < 0.25 and m < 1000 else []
    operator = "batch_matmul" if batch else "matmul"
    return f"{operator}:{'x'.join(map(str, batch + sizes))}:{types}:ta={ta:d}:tb={tb:d}{epilogue}"


def random_problem(seed):
    spec = random_spec(seed)
    return load_workload(spec), reference_for(spec)


def opened(workload, target="nvidia/nvidia-h100"):
    space = ts.resolve(target, only="hopper_wgmma", numerics={"tf32": True})
    return space, bind_family(space.families[0], workload.func)


def random_setting(family, seed):
    """One knob's value is drawn evenly first, so that rare kinds of setting get their turn."""
    assert family.size, family.verdicts[0].reason
    rng, settings = random.Random(seed), [x for _, x in family.table.ranked]
    for knob in rng.sample(["operands", "consumers", "cluster", "split_k", "tile_m"], 2):
        value = rng.choice(sorted({x[knob] for x in settings}))
        settings = [x for x in settings if x[knob] == value]
    return rng.choice(settings)


def _unusual_epilogue():
    """A row vector, a transposed input, a guarded load, a table, the indices themselves, and a scalar."""
    a, b, c = product(72, 88, 40, "float16", "float32", dense=True)
    row, flipped = te.placeholder((72,), "bfloat16", "row"), te.placeholder((88, 72), "float32", "flipped")
    short, gain = te.placeholder((50,), "float16", "short"), te.var("gain", "float32")

    def element(i, j):
        x = (
            c[i, j] * row[i].astype("float32")
            + flipped[j, i]
            + tirx.if_then_else(j < 50, short[j].astype("float32"), 0.0)
        )
        return tirx.Select((i - j) % 3 == 0, tirx.tanh(x) * gain, tirx.abs(x) + c[i, j])

    def reference(a, b, row, flipped, short, gain):
        x = a @ b.T * row[:, None] + flipped.T + np.pad(short, (0, 38))
        i, j = np.indices(x.shape)
        return np.where((i - j) % 3 == 0, np.tanh(x) * gain, np.abs(x) + a @ b.T)

    return te.create_prim_func([a, b, row, flipped, short, gain, te.compute(c.shape, element, "out")]), reference


def _broadcast_both_ways():
    a, b = te.placeholder((3, 1, 40, 64), "bfloat16", "A"), te.placeholder((5, 64, 72), "bfloat16", "B")
    k = te.reduce_axis((0, 64))
    c = te.compute(
        (3, 5, 40, 72), lambda x, y, i, j: te.sum(a[x, 0, i, k].astype("float32") * b[y, k, j].astype("float32"), k)
    )
    return te.create_prim_func([a, b, c]), lambda a, b: a @ b


def _transposes_around():
    a, b = te.placeholder((96, 136), "float16", "A"), te.placeholder((96, 200), "float16", "B")
    turned, k = topi.transpose(a), te.reduce_axis((0, 96))
    c = te.compute((136, 200), lambda i, j: te.sum(turned[i, k].astype("float32") * b[k, j].astype("float32"), k))
    return te.create_prim_func([a, b, topi.transpose(c)]), lambda a, b: b.T @ a


def _dilated_convolution():
    x, w = te.placeholder((2, 17, 19, 64), "float16", "X"), te.placeholder((3, 3, 64, 40), "float16", "W")

    def reference(x, w):
        spread = np.zeros((5, 5, 64, 40))
        spread[::2, ::2] = w
        return convolve(x, spread, 1, 2)

    return te.create_prim_func([x, w, topi.nn.conv2d_nhwc(x, w, 1, 2, 2, "float32")]), reference


def _requantized():
    a, b, c = product(100, 72, 64, "int8", "int32", dense=True)
    out = te.compute(c.shape, lambda i, j: tirx.max(tirx.min(c[i, j] >> 9, 127), -128).astype("int8"), "out")
    return te.create_prim_func([a, b, out]), lambda a, b: np.clip(a @ b.T >> 9, -128, 127)


WRITTEN_OUT = {
    x.__name__.lstrip("_"): x
    for x in (_unusual_epilogue, _broadcast_both_ways, _transposes_around, _dilated_convolution, _requantized)
}
"""Functions that no spec can name, each with its NumPy reference."""
