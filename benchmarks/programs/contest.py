"""The timing of a row: the peers and our libraries, on the same inputs, checked and then timed in turns."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import tunespace as ts
from benchmarks.programs.catalog import CPU_MODELS, converted, make
from benchmarks.timing import checked, copy_bandwidth, interleaved
from tunespace.errors import summary
from tunespace.measure.timing import buffer_sets

PEERS = ("torch", "torch-channels-last", "torch.compile", "torch.compile-frozen", "onnxruntime")

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_MOST_INPUT_SETS = 8  # what would need more is a whole model, whose own tensors push its inputs out of the cache


class ChannelsLast(nn.Module):
    """A copy of a module whose convolutions run channels last. Its inputs and outputs keep their layouts."""

    def __init__(self, module):
        super().__init__()
        self.module = copy.deepcopy(module)
        for weight in (weight for weight in self.module.parameters() if weight.dim() in _CHANNELS_LAST):
            weight.data = weight.data.to(memory_format=_CHANNELS_LAST[weight.dim()])

    def forward(self, *inputs):
        moved = [
            x.contiguous(memory_format=_CHANNELS_LAST[x.dim()]) if x.dim() in _CHANNELS_LAST else x for x in inputs
        ]
        return tree_map_only(torch.Tensor, lambda result: result.contiguous(), self.module(*moved))


class Contest:
    """Making one compiles the peers, which other work on the machine does not disturb. `hold` needs it quiet."""

    def __init__(self, name, arguments, folder):
        self.space = space = ts.resolve(arguments.target)
        self.on_gpu, self.folder, self.max_autotune = space.target.is_gpu, folder, arguments.max_autotune
        device, dtype = ("cuda", torch.float16) if self.on_gpu else ("cpu", torch.float32)
        module, inputs = make(name, self.on_gpu)
        self.module, self.inputs = module.to(device), converted(inputs, device, dtype)
        self.peers, self.unavailable, self.turns = {}, {}, arguments.turns
        # PyTorch keeps cuDNN's choices for each thread. Those made here, on a busy card, are thus not used later.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._prepare, name, arguments.skip).result()
        tensors = [*self.inputs, *self.exact, *self.module.parameters()]
        count = buffer_sets(sum(x.numel() for x in tensors) * dtype.itemsize, space.backend, space.target)
        self.sets = [converted(self.inputs, device, dtype) for _ in range(min(count, _MOST_INPUT_SETS))]

    @torch.no_grad()
    def _prepare(self, name, skipped):
        """Compute the exact result, and run each peer once."""
        device, wide = self.inputs[0].device, torch.float32 if self.on_gpu else torch.float64
        torch.backends.cudnn.allow_tf32 = False
        self.exact = tree_leaves(copy.deepcopy(self.module).to(wide)(*converted(self.inputs, device, wide)))
        for peer, make_peer in self._peer_makers(name).items():
            try:
                if peer not in skipped:
                    (function := make_peer())(*self.inputs)
                    self.peers[peer] = function
            except Exception as error:
                self.unavailable[peer] = summary(error)
        if self.on_gpu:
            torch.cuda.empty_cache()

    def _peer_makers(self, name):
        module = self.module
        has_convolutions = any(weight.dim() in _CHANNELS_LAST for weight in module.parameters())
        best_layout = ChannelsLast(module) if has_convolutions else module
        makers = {"torch": lambda: module, "torch.compile": partial(self._compiled, module, freezing=False)}
        if has_convolutions:
            makers["torch-channels-last"] = lambda: best_layout
        if list(module.parameters()):
            makers["torch.compile-frozen"] = partial(self._compiled, best_layout, freezing=True)
        if name in CPU_MODELS and not self.on_gpu:
            makers["onnxruntime"] = self._under_onnxruntime
        return makers

    def _compiled(self, module, freezing):
        """With `freezing` the weights are constants, as they are for us, so that they can be folded and packed."""
        options = {"freezing": freezing, "max_autotune": self.max_autotune}
        compiled = torch.compile(module, dynamic=False, options=options)
        with torch._inductor.config.patch(freezing=freezing):  # the tracer reads it too, and does not see `options`
            compiled(*self.inputs)
        return compiled

    def _under_onnxruntime(self):
        import onnxruntime

        torch.onnx.export(self.module, self.inputs, self.folder / "model.onnx", verbose=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.space.target.cores
        session = onnxruntime.InferenceSession(self.folder / "model.onnx", options)
        names = [each.name for each in session.get_inputs()]
        return lambda *inputs: session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})

    def _calls(self, function):
        return [partial(function, *inputs) for inputs in self.sets], function(*self.sets[0])

    def _error_of(self, result):
        """The largest relative error of any output. A NaN counts as infinite."""
        errors = []
        for got, want in zip(map(torch.as_tensor, tree_leaves(result)), self.exact, strict=True):
            if got.shape != want.shape:
                raise ValueError(f"an output has the shape {tuple(got.shape)}, and not {tuple(want.shape)}")
            errors.append((got.double() - want.double()).norm() / want.double().norm())
        return float(torch.stack(errors).nan_to_num(nan=torch.inf).max())

    @torch.no_grad()
    def hold(self, libraries):
        """Check and time the peers and `libraries`, and return the row's figures."""
        started, row = time.monotonic(), {"device": self.space.backend.device_name(self.space.target)}
        torch.backends.cudnn.benchmark = True
        ours = {contender: ts.load(path) for contender, path in libraries.items()}
        makers = {contender: partial(self._calls, function) for contender, function in (self.peers | ours).items()}
        contenders = checked(makers, self._error_of, 1e-2 if self.on_gpu else 1e-4, self.on_gpu, row)
        row["unavailable"] |= self.unavailable
        row["seconds"] = seconds = interleaved(contenders, 0.01 if self.on_gpu else 0.2, self.turns)
        if peers := [seconds[peer] for peer in self.peers if peer in seconds]:
            row["ratios"] = {contender: min(peers) / seconds[contender] for contender in ours if contender in seconds}
            row["ratio"] = row["ratios"]["tunespace"]
        if self.on_gpu:
            tensors = [*self.inputs, *tree_leaves(ours["tunespace"](*self.inputs))]
            row["bandwidth"] = sum(tensor.nbytes for tensor in tensors) / seconds["tunespace"]
            row["copy_bandwidth"] = copy_bandwidth()
        return row | {"timing_seconds": time.monotonic() - started}
