"""Tune quantised ONNX models for this CPU, check them, and time them in turns with ONNX Runtime.

python -m benchmarks.quantized_cpu --db quantized.db
python -m benchmarks.quantized_cpu minilm 16x14336x4096 --db quantized.db --no-tune

`minilm` is the published 8-bit all-MiniLM-L6-v2 on 128 tokens. `MxNxK` is `MatMulNBits` with seeded weights. Its model
has several products with weights of their own, so that the weights come from main memory, as a language model's do.
"""

import argparse
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import tunespace as ts
from benchmarks.timing import Contender, interleaved

ROWS = ("minilm", *(f"{m}x{sizes}" for m in (1, 64) for sizes in ("14336x4096", "4096x14336")))

_TOKENS = 128
_WEIGHT_BYTES = 100 << 20  # of all the products together, which is more than most caches hold
_MOST_PRODUCTS = 8
_QUANTISATION_MARGIN = 2  # times the difference between ONNX Runtime with and without its optimisations


@dataclass
class Row:
    model: onnx.ModelProto
    inputs: dict
    exact: np.ndarray
    """The first output."""
    tolerance: float
    peers: dict
    """ONNX Runtime's sessions with the same numerics as ours, by name."""
    coarser_peers: dict = field(default_factory=dict)
    dims: dict = field(default_factory=dict)
    products: int = 1


def session_of(model, cores, dims=(), level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = cores, level
    for name, size in dict(dims).items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def relative_error(got, want):
    return float(np.linalg.norm(got.astype("float64") - want) / np.linalg.norm(want))


def minilm(cores):
    """The model rounds its activations to 8 bits, so a last bit that differs grows into a whole step.

    The tolerance therefore follows from how far ONNX Runtime's own optimisations move its result.
    """
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    ids, dims = (
        np.random.default_rng(0).integers(1000, 30000, (1, _TOKENS)),
        {"batch_size": 1, "sequence_length": _TOKENS},
    )
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    (exact,) = session_of(model, cores, level=onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL).run(None, inputs)
    peers = {"any size": session_of(model, cores), "fixed size": session_of(model, cores, dims)}
    own_error = max(relative_error(session.run(None, inputs)[0], exact) for session in peers.values())
    return Row(model, inputs, exact, max(1e-4, _QUANTISATION_MARGIN * own_error), peers, dims=dims)


def packed_products(sizes, bits, group, cores):
    (m, n, k), rng = map(int, sizes.split("x")), np.random.default_rng(0)
    count = min(_MOST_PRODUCTS, -(-_WEIGHT_BYTES // (n * k * bits // 8)))
    x = rng.standard_normal((m, k), "float32")
    codes = rng.integers(0, 256, (count, n, k // group, group * bits // 8), "uint8")
    scales = rng.uniform(0.005, 0.02, (count, n, k // group)).astype("float32")

    def model_at(level):
        attributes = {"K": k, "N": n, "bits": bits, "block_size": group, "accuracy_level": level}
        graph = helper.make_graph([], "products", [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)], [])
        for i in range(count):
            operands = ["x", f"codes{i}", f"scales{i}"]
            graph.node.append(
                helper.make_node("MatMulNBits", operands, [f"y{i}"], domain="com.microsoft", **attributes)
            )
            graph.initializer.extend(map(numpy_helper.from_array, (codes[i], scales[i]), operands[1:]))
            graph.output.append(helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, (m, n)))
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    apart = (codes[0, ..., None] >> np.arange(0, 8, bits, "uint8")) & (2**bits - 1)
    weight = (apart.reshape(n, -1, group) - np.float32(2 ** (bits - 1))) * scales[0, ..., None]
    exact = x.astype("float64") @ weight.reshape(n, k).T
    peers = {f"level {level}": session_of(model_at(level), cores) for level in (0, 1)}
    coarser = {"level 4": session_of(model_at(4), cores)}
    return Row(model_at(0), {"x": x}, exact, 1e-5, peers, coarser, products=count)


def contest(name, row, library, turns):
    """Check our library, time it beside the peers, and describe the outcome."""
    ours = ts.load(library)
    calls = {"tunespace": partial(ours, **row.inputs)}
    calls |= {peer: partial(session.run, None, row.inputs) for peer, session in (row.peers | row.coarser_peers).items()}
    results = {who: call() for who, call in calls.items()}
    errors = {who: relative_error(y if isinstance(y, np.ndarray) else y[0], row.exact) for who, y in results.items()}
    if not errors["tunespace"] <= row.tolerance:
        raise ValueError(f"{name} has wrong values: relative error {errors['tunespace']:.1e}")
    seconds = interleaved({who: Contender([call], on_gpu=False) for who, call in calls.items()}, 0.2, turns)
    ratios = [f"{min(map(seconds.get, row.peers)) / seconds['tunespace']:.2f} of ONNX Runtime"]
    ratios += [f"{seconds[peer] / seconds['tunespace']:.2f} of its {peer}" for peer in row.coarser_peers]
    times = (f"  {who}: {seconds[who] / row.products * 1e3:.2f} ms, error {errors[who]:.1e}" for who in calls)
    return "\n".join([f"{name}: {', '.join(ratios)}", *times])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=ROWS, help=f"by default {', '.join(ROWS)}")
    parser.add_argument("--target", default="host")
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4)
    parser.add_argument("--group", type=int, default=128)
    parser.add_argument("--time", default="60s", help="the most tuning for each row")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--db", type=Path, help="keep the store here, instead of throwing it away")
    parser.add_argument("--no-tune", action="store_true", help="time what --db holds")
    arguments = parser.parse_args()
    space = ts.resolve(arguments.target)
    cores = space.target.cores
    with tempfile.TemporaryDirectory() as folder:
        db = arguments.db or Path(folder, "store.db")
        for name in arguments.rows:
            row = minilm(cores) if name == "minilm" else packed_products(name, arguments.bits, arguments.group, cores)
            if not arguments.no_tune:
                ts.tune_model(row.model, space, dims=row.dims, time=arguments.time, db=db)
            done = ts.export(row.model, Path(folder, f"{name}.so"), space, dims=row.dims, db=db, inputs=row.inputs)
            print(contest(name, row, done.path, arguments.turns), f"\n  the library {done.check}", flush=True)


if __name__ == "__main__":
    main()
