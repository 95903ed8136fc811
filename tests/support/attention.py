"""Seeded random attention problems as TIR, each with its inputs and its result by NumPy."""

import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from tvm import te, tirx

import tunespace as ts
from tests.support.candidates import kernel_of
from tests.support.values import dtype_of
from tunespace.search.kinds import bind_family
from tunespace.workloads.sources import load_workload

LAYOUTS = ("heads first", "positions first", "fused", "cache")
MASKS = ("causal", "window", "chunks", "prefix", "lengths", "padding", "holes", "pairs", "lowest", "lowest causal")
CHANGES = ("scalar", "bias", "key bias", "alibi", "ramp", "cap", "relative", "rounded")


@dataclass
class Problem:
    batch: int = 2
    kv_heads: int = 2
    group: int = 2
    queries: int = 70
    keys: int = 150
    depth: int = 64
    columns: int = 64
    dtype: str = "bfloat16"
    out_dtype: str = "bfloat16"
    layout: str = "heads first"
    merges_heads: bool = False
    masks: tuple = ()
    changes: tuple = ()
    empty_is_zero: bool = True
    has_gate: bool = False
    spread: float = 1.0
    """The size of the queries. Large ones make the maximum of a row keep rising."""
    seed: int = 0

    def __post_init__(self):
        self.rng, self.arrays, self.tensors = np.random.default_rng(self.seed), {}, {}
        self.heads, self.reach = self.kv_heads * self.group, int(self.rng.integers(1, 200))
        self.q, self.k, self.v = self._operands()

    def given(self, name, make):
        """An input, which is made when it is first asked for. Returns its placeholder."""
        if name not in self.arrays:
            self.arrays[name] = array = make()

            self.tensors[name] = te.placeholder(array.shape, array.dtype.name, name)
        return self.tensors[name]

    def normal(self, name, *shape, dtype=None, times=1.0):
        return self.given(name, lambda: (self.rng.standard_normal(shape) * times).astype(dtype_of(dtype or self.dtype)))

    def _operands(self):
        """For Q, K and V: the name of a tensor, and where in it the element (b, h, i, d) lies."""
        sizes = [(self.heads, self.queries, self.depth), (self.kv_heads, self.keys, self.depth)]
        sizes.append((self.kv_heads, self.keys, self.columns))
        if self.layout == "fused":
            starts = np.cumsum([0, *(heads * width for heads, _, width in sizes)]).tolist()
            self.normal("qkv", self.batch, max(self.queries, self.keys), starts[-1])
            return [
                ("qkv", lambda b, h, i, d, start=start, width=width: (b, i, start + h * width + d))
                for start, (_, _, width) in zip(starts, sizes, strict=False)
            ]
        found = []
        for name, (heads, length, width) in zip("qkv", sizes, strict=True):
            times = self.spread if name == "q" else 1
            if self.layout == "positions first":
                self.normal(name, self.batch, length, heads * width, times=times)
                found.append((name, lambda b, h, i, d, width=width: (b, i, h * width + d)))
            elif self.layout == "cache" and name != "q":
                self.normal(name, 3, self.batch, heads, length + 11, width)
                found.append((name, lambda b, h, i, d: (1, b, h, i + 3, d)))
            else:
                self.normal(name, self.batch, heads, length, width, times=times)
                found.append((name, lambda *at: at))
        return found

    def function(self):
        def read(operand, *at):
            return self.tensors[operand[0]](*operand[1](*at)).astype("float32")

        rows, f32 = (self.batch, self.heads, self.queries), lambda x: tirx.const(x, "float32")
        d, j1, j2, j3 = (te.reduce_axis((0, n), "r") for n in (self.depth, *[self.keys] * 3))
        products = te.compute(
            (*rows, self.keys),
            lambda b, h, i, j: te.sum(read(self.q, b, h, i, d.var) * read(self.k, b, h // self.group, j, d.var), d),
            "products",
        )
        scores = te.compute(products.shape, lambda *at: self._score(products(*at), *at), "scores")
        peak = te.compute(rows, lambda *at: te.max(scores(*at, j1.var), j1), "peak")
        exp = te.compute(scores.shape, lambda *at: tirx.exp(scores(*at) - peak(*at[:3])), "exp")
        total = te.compute(rows, lambda *at: te.sum(exp(*at, j2.var), j2), "total")

        def weight(*at):
            below = total(*at[:3])
            below = tirx.Select(tirx.EQ(below, f32(0)), f32(1), below) if self.empty_is_zero else below
            return (exp(*at) / below).astype(self.dtype)

        weights = te.compute(scores.shape, weight, "weights")
        sums = te.compute(
            (*rows, self.columns),
            lambda b, h, i, e: te.sum(
                weights(b, h, i, j3.var).astype("float32") * read(self.v, b, h // self.group, j3.var, e), j3
            ),
            "sums",
        )

        def element(*at):
            b, h, i, e = (at[0], at[2] // self.columns, at[1], at[2] % self.columns) if self.merges_heads else at
            value = sums(b, h, i, e)
            if self.has_gate:
                value *= tirx.sigmoid(self.normal("gate", *self.out_shape)(*at).astype("float32"))
            return value.astype(self.out_dtype)

        out = te.compute(self.out_shape, element, "out")
        return te.create_prim_func([*self.tensors.values(), out])

    @property
    def out_shape(self):
        merged = (self.batch, self.queries, self.heads * self.columns)
        return merged if self.merges_heads else (self.batch, self.heads, self.queries, self.columns)

    def _score(self, x, b, h, i, j):
        at, rng, all_rows = i + (self.keys - self.queries), self.rng, (self.batch, self.queries, self.keys)
        if "rounded" in self.changes:
            x = x.astype(self.dtype).astype("float32")
        x *= tirx.const(self.depth**-0.5, "float32")
        if "scalar" in self.changes:
            self.arrays["scalar"] = -0.75
            x *= self.tensors.setdefault("scalar", te.var("scalar", "float32"))
        if "cap" in self.changes:
            x = tirx.tanh(x / 3.0) * 3.0
        if "bias" in self.changes:
            x += self.normal("bias", self.heads, self.queries, self.keys)(h, i, j).astype("float32")
        if "key bias" in self.changes:
            x += self.normal("key_bias", self.batch, self.keys, dtype="float32")(b, j)
        if "alibi" in self.changes:
            slopes = self.given("slopes", lambda: (2.0 ** -np.arange(3, 3 + self.heads)).astype("float32"))
            x -= slopes(h) * tirx.abs((at.astype("int64") - j.astype("int64")).astype("float32"))
        if "ramp" in self.changes:
            x += self.given("ramps", lambda: np.linspace(0.9, -0.1, self.heads, dtype="f4"))(h) * (j - at).astype(
                "float32"
            )
        if "relative" in self.changes:
            x += self.normal("table", self.heads, 33)(h, tirx.min(tirx.max(at - j, -16), 16) + 16).astype("float32")

        def lengths():
            drawn = self.given("lengths", lambda: rng.integers(-2, self.keys + 9, self.batch))
            return j.astype("int64") < drawn(b)

        def padding():
            ends = np.sort(rng.integers(0, self.keys + 1, (2, self.batch, 1)), axis=0)
            return (np.arange(self.keys) >= ends[0] // 3) & (np.arange(self.keys) < ends[1])

        def flags(name, shape):
            return self.given(name, lambda: (rng.random(shape) < 0.7) & (rng.random((*shape[:-1], 1)) < 0.9))

        conditions = {
            "causal": lambda: j <= at,
            "window": lambda: tirx.abs(at - j) <= self.reach,
            "chunks": lambda: tirx.EQ(j // self.reach, at // self.reach),
            "prefix": lambda: tirx.Or(j < self.reach, at - j < 40),
            "lengths": lengths,
            "padding": lambda: self.given("padding", padding)(b, j),
            "holes": lambda: flags("holes", (self.batch, self.keys))(b, j),
            "pairs": lambda: flags("pairs", all_rows)(b, i, j),
        }
        lowest = tirx.const(float(np.finfo("float32").min), "float32")
        if "lowest" in self.masks:
            x += (1 - flags("kept", all_rows)(b, i, j).astype("float32")) * lowest
        if "lowest causal" in self.masks:
            x = tirx.Select(j > at, lowest, x)
        for name in (name for name in self.masks if name in conditions):
            x = tirx.Select(conditions[name](), x, tirx.const(-np.inf, "float32"))
        return x

    def expected(self):
        """The result in float64, once `function` has made the inputs."""
        given = {name: np.asarray(array) for name, array in self.arrays.items()}
        given |= {name: x.astype("float64") for name, x in given.items() if "float" in x.dtype.name}

        def gathered(operand, heads, length, width):
            whole = given[operand[0]][operand[1](*np.ogrid[: self.batch, :heads, :length, :width])]
            return whole.repeat(self.heads // heads, axis=1)

        q = gathered(self.q, self.heads, self.queries, self.depth)
        k, v = (gathered(x, self.kv_heads, self.keys, n) for x, n in ((self.k, self.depth), (self.v, self.columns)))
        scores = self._masked(self._changed(q @ k.swapaxes(2, 3), given), given)
        with np.errstate(invalid="ignore"):
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            weights /= weights.sum(-1, keepdims=True)
        result = (np.nan_to_num(weights) if self.empty_is_zero else weights) @ v
        result = result.swapaxes(1, 2).reshape(self.out_shape) if self.merges_heads else result
        return result / (1 + np.exp(-given["gate"])) if self.has_gate else result

    def _changed(self, x, given):
        behind = np.arange(self.queries)[:, None] + self.keys - self.queries - np.arange(self.keys)
        x = x.astype(dtype_of(self.dtype)).astype("float64") if "rounded" in self.changes else x
        x = x / np.sqrt(self.depth) * given.get("scalar", 1)
        x = 3 * np.tanh(x / 3) if "cap" in self.changes else x
        x = x + given.get("bias", 0) + (given["key_bias"][:, None, None] if "key_bias" in given else 0)
        x = x - given["slopes"][:, None, None] * abs(behind) if "slopes" in given else x
        x = x - given["ramps"][:, None, None] * behind if "ramps" in given else x
        return x + given["table"][:, behind.clip(-16, 16) + 16] if "table" in given else x

    def _masked(self, x, given):
        at, j = np.arange(self.queries)[:, None] + self.keys - self.queries, np.arange(self.keys)
        lowest = float(np.finfo("float32").min)
        x = np.where(given["kept"][:, None], x, lowest) if "kept" in given else x
        x = np.where(j > at, lowest, x) if "lowest causal" in self.masks else x
        seen = {
            "causal": lambda: j <= at,
            "window": lambda: abs(at - j) <= self.reach,
            "chunks": lambda: j // self.reach == at // self.reach,
            "prefix": lambda: (j < self.reach) | (at - j < 40),
            "lengths": lambda: j < given["lengths"][:, None, None, None],
            "padding": lambda: given["padding"][:, None, None],
            "holes": lambda: given["holes"][:, None, None],
            "pairs": lambda: given["pairs"][:, None],
        }
        for name in seen.keys() & self.masks:
            x = np.where(seen[name](), x, -np.inf)
        return x


def random_problem(seed, dtypes=("float16", "bfloat16")):
    rng = random.Random(seed)

    def length():
        return rng.choice([rng.randint(1, 40), rng.randint(41, 700), rng.randint(41, 700), 64 * rng.randint(1, 8)])

    shape = rng.choice(["square", "square", "any", "decoding"])
    queries = rng.choice([1, 1, 2, 5]) if shape == "decoding" else length()
    keys = queries if shape == "square" else length() * (5 if shape == "decoding" else 1)
    depth, dtype = rng.choice([32, 40, 64, 64, 80, 96, 128, 128, 192, 256]), rng.choice(dtypes)
    changes = tuple(rng.sample(CHANGES, rng.choice([0, 0, 1, 1, 2, 3])))
    return Problem(
        batch=rng.choice([1, 2, 3, 3, 12 if queries * keys < 50_000 else 5]),
        kv_heads=rng.randint(1, 4),
        group=rng.choice([1, 1, 2, 3, 4, 8]),
        queries=queries,
        keys=keys,
        depth=depth,
        columns=depth if rng.random() < 0.8 else rng.choice([24, 64, 128, 160]),
        dtype=dtype,
        out_dtype=dtype if rng.random() < 0.85 else "float32",
        layout=rng.choice(LAYOUTS),
        merges_heads=rng.random() < 0.5,
        masks=tuple(rng.sample(MASKS, rng.choice([0, 1, 1, 1, 2, 3]))),
        changes=changes,
        empty_is_zero=rng.random() < 0.6,
        has_gate=rng.random() < 0.15,
        spread=1 if "rounded" in changes else rng.choice([1, 1, 6]),
        seed=seed,
    )


def opened(problem, rule, target):
    """The workload of a problem, the space of one rule, and that rule's family for the workload."""
    workload, space = load_workload(problem.function()), ts.resolve(target, only=[rule])
    family = bind_family(space.families[0], workload.func)
    assert family.table.ranked, family.table.verdict.reason
    return workload, space, family


def assert_right(problem, rule, target, **wanted):
    """Run a random setting that has the `wanted` knobs, and compare its result with NumPy's."""
    workload, space, family = opened(problem, rule, target)
    settings = [knobs for _, knobs in family.table.ranked if wanted.items() <= knobs.items()]
    knobs = random.Random(problem.seed).choice(settings)
    kernel = kernel_of(space, workload, family.family, family.lower(family.candidate_for(knobs).recipe))
    got = np.full(problem.out_shape, 77, dtype_of(problem.out_dtype))
    kernel(*problem.arrays.values(), got)
    want = problem.expected()
    # A rounded product may fall on the other side of a tie, which moves its weight by several steps.
    step = max(float(ml_dtypes.finfo(dtype_of(problem.dtype)).eps), 2e-5) * (4 if "rounded" in problem.changes else 1)
    scale = np.sqrt(np.mean(np.square(np.nan_to_num(want)), axis=-1, keepdims=True))
    is_right = (abs(got.astype("float64") - want) <= step * (2 * abs(want) + 4 * scale)) | (
        np.isnan(want) & (got != got)
    )
    assert is_right.all(), f"{problem} with {knobs}: {(~is_right).sum()} wrong, first {np.argwhere(~is_right)[0]}"
