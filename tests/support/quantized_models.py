"""Seeded ONNX models with quantised tensors, and what ONNX Runtime makes of them."""

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import helper, numpy_helper, shape_inference

_MICROSOFT = ("MatMulNBits", "GatherBlockQuantized")


class Builder:
    """Collects nodes. A node's operands are the names of tensors, or arrays, which become initializers."""

    def __init__(self):
        self.rng, self.feed = np.random.default_rng(0), {}
        self._graph = helper.make_graph([], "quantized", [], [])

    def codes(self, dtype, *shape):
        """Integers over the whole range of their type, which may be `int4` or `uint4`."""
        limits = ml_dtypes.iinfo(dtype := np.dtype(getattr(ml_dtypes, dtype, dtype)))
        return self.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)

    def scales(self, *shape, dtype="float32"):
        return np.asarray(self.rng.uniform(0.01, 0.03, shape), dtype)

    def normal(self, *shape, dtype="float32"):
        return self.rng.standard_normal(shape).astype(dtype)

    def input(self, array, shape=None):
        self.feed[name := f"x{len(self.feed)}"] = array
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        self._graph.input.append(helper.make_tensor_value_info(name, code, shape or array.shape))
        return name

    def node(self, operator, *operands, **attributes):
        name, domain = f"n{len(self._graph.node)}", "com.microsoft" * (operator in _MICROSOFT)
        names = [operand if isinstance(operand, str) else self._initializer(operand) for operand in operands]
        self._graph.node.append(helper.make_node(operator, names, [name], domain=domain, **attributes))
        return name

    def _initializer(self, array):
        self._graph.initializer.append(numpy_helper.from_array(array, name := f"w{len(self._graph.initializer)}"))
        return name

    def model(self, *outputs):
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=10)
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        return shape_inference.infer_shapes(model)


def assert_agrees(library, model, feed, tolerance=1e-5):
    """Compare a library with ONNX Runtime's plain kernels. Integers have to be equal."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without VNNI, the quicker of its 8-bit products saturates.
    options.add_session_config_entry("session.x64quantprecision", "1")
    want, got = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed), library(**feed)
    for output, ours, theirs in zip(model.graph.output, got if isinstance(got, tuple) else [got], want, strict=True):
        allowed = tolerance * np.abs(theirs).max() if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed, strict=True, err_msg=output.name)
