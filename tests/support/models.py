"""Small seeded models, and ways to run them that share nothing with tunespace."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def onnx_model(nodes, inputs, weights, seed=0):
    """`nodes` are (operator, inputs, output, attributes); the last one's output is the model's."""
    rng = np.random.default_rng(seed)
    constants = {k: v if isinstance(v, np.ndarray) else rng.normal(0, 0.3, v).astype("f4") for k, v in weights.items()}
    graph = helper.make_graph(
        [helper.make_node(op, given.split(), [out], **dict(*rest)) for op, given, out, *rest in nodes],
        "model",
        [helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()],
        [helper.make_tensor_value_info(nodes[-1][2], TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return onnx.shape_inference.infer_shapes(model)


def encoder(length="seq"):
    """An embedding, two equal layers whose weights are stored transposed, and a softmax."""
    nodes = [("Gather", "table ids", "x0")]
    for i in range(2):
        nodes += [
            ("Transpose", f"w{i}", f"t{i}"),
            ("MatMul", f"x{i} t{i}", f"m{i}"),
            ("Add", f"m{i} b{i}", f"a{i}"),
            ("Relu", f"a{i}", f"x{i + 1}"),
        ]
    weights = {"table": (5, 32), "w0": (32, 32), "w1": (32, 32), "b0": (32,), "b1": (32,)}
    return onnx_model([*nodes, ("Softmax", "x2", "y")], {"ids": (TensorProto.INT64, [1, length])}, weights)


def convnet():
    nodes = [
        ("Conv", "image w", "c", {"pads": [1, 1, 1, 1], "strides": [2, 2]}),
        ("BatchNormalization", "c gamma beta mean variance", "n"),
        ("Relu", "n", "r"),
        ("GlobalAveragePool", "r", "p"),
        ("Flatten", "p", "f"),
        ("Gemm", "f fc", "y", {"transB": 1}),
    ]
    weights = {"w": (16, 3, 3, 3), "fc": (10, 16), "variance": np.linspace(0.5, 2, 16, dtype="f4")}
    weights |= dict.fromkeys(("gamma", "beta", "mean"), (16,))
    return onnx_model(nodes, {"image": (TensorProto.FLOAT, ["batch", 3, 13, 13])}, weights)


def onnxruntime_result(model, *inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {x.name: value for x, value in zip(session.get_inputs(), inputs, strict=True)})[0]


_ALONE = """
import pickle, sys
sys.modules["tunespace"] = sys.modules["torch"] = None
import tvm
from tvm import relax
device = tvm.device(sys.argv[2])
machine = relax.VirtualMachine(tvm.runtime.load_module(sys.argv[1]), device)
cases = pickle.load(sys.stdin.buffer)
results = [machine["main"](*(tvm.runtime.tensor(x, device) for x in inputs)).numpy() for inputs in cases]
pickle.dump(results, sys.stdout.buffer)
"""


def flattened_attention(dtype="float"):
    """Attention whose capped scores are rows of a matrix, so that its indices are divided by the symbolic length."""
    inputs = f"{dtype}[B,4,N,16] q, {dtype}[B,4,16,N] k, {dtype}[B,4,N,16] v"
    scores = "s = MatMul(q,k) d = Shape(s) f = Flatten<axis=3>(s) c = Tanh(f)"
    body = f"{scores} p = Softmax(c) w = Reshape(p,d) y = MatMul(w,v)"
    return parsed(f"g ({inputs}) => ({dtype}[B,4,N,16] y) {{ {body} }}")


def run_alone(library, *cases, device="cpu"):
    """Each case's result, from a process in which tunespace cannot be imported."""
    command = [sys.executable, "-c", _ALONE, str(library), device]
    done = subprocess.run(command, input=pickle.dumps(cases), capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def attention_block(torch, width=32, heads=2):
    """One transformer layer, as PyTorch users write it."""
    F, nn = torch.nn.functional, torch.nn

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
            self.up, self.down, self.norm = (
                nn.Linear(width, 2 * width),
                nn.Linear(2 * width, width),
                nn.LayerNorm(width),
            )

        def forward(self, x):
            q, k, v = (f(x).unflatten(-1, (heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
            x = self.norm(x + self.out(mixed))
            return x + self.down(F.gelu(self.up(x)))

    torch.manual_seed(0)
    return Layer().eval()


def parsed(text, opset=18, **weights):
    """A model from ONNX's own text form."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")
