"""Dense layers with 4-bit weights on a GPU, beside cuBLAS on 16-bit weights and PyTorch's own 4-bit product.

python -m benchmarks.quantized --time 45s --jobs 8
"""

import argparse
import json
from functools import partial
from math import ceil

import torch

from benchmarks.searches import add_search_flags, stored_best, tune_all
from benchmarks.timing import checked, interleaved

GROUP, TOLERANCE = 128, 0.01
MATRICES = (14336, 4096), (4096, 14336)


def spec_of(m, n, k):
    return f"dense:{m}x{n}x{k}:bf16:weights=i4:group={GROUP}"


def race(m, n, k, db):
    codes = torch.randint(0, 16, (n, k), dtype=torch.uint8, device="cuda")
    scales = (torch.rand(n, k // GROUP, device="cuda") / 50).bfloat16()
    weight = ((codes.unflatten(1, (-1, GROUP)).bfloat16() - 8) * scales[..., None]).flatten(1)
    x = torch.randn(m, k, device="cuda").bfloat16()
    want, best = x.float() @ weight.float().T, stored_best(spec_of(m, n, k), "cuda", db)
    # The cache could keep some copies of the weights for good, so with few rows they have to fill it many times over.
    fillings = 30 if m <= 256 else 3
    sets = range(ceil(fillings * torch.cuda.get_device_properties(0).L2_cache_size / (n * k / 2)))

    def ours():
        words, outputs = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.uint32), [x.new_empty(m, n) for _ in sets]
        calls = [partial(best.kernel.bind(codes=words, scales=scales), x.clone(), output) for output in outputs]
        calls[0]()
        return calls, outputs[0]

    def cublas():
        calls = [partial(torch.nn.functional.linear, x.clone(), weight.clone()) for _ in sets]
        return calls, calls[0]()

    def int4pack(inner_tiles):
        packed = torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], inner_tiles)
        terms = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
        calls = [partial(torch._weight_int4pack_mm, x.clone(), packed.clone(), GROUP, terms.clone()) for _ in sets]
        return calls, calls[0]()

    makers = {"tunespace": ours, "cublas": cublas, **{f"int4pack {n}": partial(int4pack, n) for n in (2, 4, 8)}}
    row = {"spec": spec_of(m, n, k), "family": best.family, "knobs": best.knobs}
    contenders = checked(makers, lambda got: ((got - want).norm() / want.norm()).item(), TOLERANCE, True, row)
    times = interleaved(contenders, 0.01, 7)
    own = times.pop("tunespace")
    ratios = {"over_fastest": round(min(times.values()) / own, 2), "over_cublas": round(times["cublas"] / own, 2)}
    microseconds = {name: round(seconds * 1e6, 1) for name, seconds in {"tunespace": own, **times}.items()}
    return {**row, "card": torch.cuda.get_device_name(), "microseconds": microseconds, **ratios}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_search_flags(parser)
    parser.add_argument("--db", default="quantized.db")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 2048])
    options = parser.parse_args()
    shapes = [(rows, *matrix) for rows in options.rows for matrix in MATRICES]
    tune_all([spec_of(*shape) for shape in shapes], "cuda", options.db, options)
    for shape in shapes:
        print(json.dumps(race(*shape, options.db)), flush=True)


if __name__ == "__main__":
    main()
