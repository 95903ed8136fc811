"""Tune whole models from an empty store, export them, and time each library beside its peers.

python -m benchmarks.models resnet minilm gpt2 --target host -o models.json

On a CPU the models are float32, and the peers are ONNX Runtime and PyTorch on the same threads. On a GPU they are
float16, and the peers are PyTorch eager, torch.compile and stock TVM's dlight build, all under CUDA graphs.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
import tvm
import tvm_ffi
from tvm import relax

import tunespace as ts
from benchmarks.timing import Contender, interleaved
from tunespace.errors import summary
from tunespace.model import from_torch
from tunespace.results.kernel import on_torch_stream

MODELS = {
    "resnet": ("microsoft/resnet-50", "ResNetForImageClassification", {"num_labels": 1000}),
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "BertModel",
        {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    ),
    "gpt2": ("openai-community/gpt2", "GPT2LMHeadModel", {}),
}
"""The public name, the class, and what its configuration needs beyond the defaults to be the same architecture."""


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x, return_dict=False)[0]


def load(name, arguments):
    public, kind, configuration = MODELS[name]
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    model = kind(kind.config_class(**configuration)) if arguments.seeded else kind.from_pretrained(public)
    model.config.use_cache = False
    image, tokens = torch.randn(arguments.batch, 3, 224, 224), torch.randint(30000, (arguments.batch, arguments.length))
    return FirstOutput(model).eval(), image if name == "resnet" else tokens


def under_tvm(module, device, x):
    machine, argument = relax.VirtualMachine(module, device), tvm_ffi.from_dlpack(x)

    def call():
        with on_torch_stream((int(device.dlpack_device_type()), 0)):
            return machine["main"](argument)

    return call


def under_onnxruntime(model, x, folder, threads):
    import onnxruntime

    torch.onnx.export(model, (x,), folder / "model.onnx", verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    feed = {session.get_inputs()[0].name: x.numpy()}
    return lambda: session.run(None, feed)[0]


def under_dlight(program, target, x):
    """dlight reads `sm_90a` as no version and drops tensor cores, so it is told `sm_90`."""
    plain = tvm.target.Target({**target.export(), "arch": target.arch.removesuffix("a")})
    mod = relax.transform.DecomposeOpsForInference()(from_torch.convert(program))
    return under_tvm(tvm.compile(mod, plain), tvm.cuda(), x)


def run(name, arguments, folder):
    space = ts.resolve(arguments.target)
    on_gpu, (model, x) = space.target.is_gpu, load(name, arguments)
    want = model(x).double()
    if on_gpu:
        model, x = model.half(), x.half() if x.is_floating_point() else x
    program, db = torch.export.export(model, (x,)), arguments.db or folder / "store.db"
    start = time.monotonic()
    if not arguments.no_tune:
        ts.tune_model(program, space, time=arguments.time, db=db)
    row = {"model": MODELS[name][0], "input": list(x.shape), "device": space.backend.device_name(space.target)}
    row["tuning_seconds"] = None if arguments.no_tune else time.monotonic() - start
    row["tuned_share"] = ts.export(program, folder / "model.so", space, db=db).tuned_share

    space.backend.prepare(space.target)
    library = tvm.runtime.load_module(str(folder / "model.so"))
    if on_gpu:
        x = x.cuda()
        # The program shares the model's weights, so dlight reads them before they move to the GPU.
        makers = {"dlight": partial(under_dlight, program, space.target.tvm, x)}
        makers["torch"] = lambda: partial(model.cuda().to(memory_format=torch.channels_last), x)
        makers["torch.compile"] = lambda: partial(torch.compile(model.cuda(), dynamic=False), x)
    else:
        torch.set_num_threads(space.target.cores)
        makers = {"onnxruntime": partial(under_onnxruntime, model, x, folder, space.target.cores)}
        makers["torch"] = lambda: partial(model, x)
    makers = {k: v for k, v in makers.items() if k not in arguments.skip}
    makers["tunespace"] = partial(under_tvm, library, space.backend.device(space.target), x)

    contenders, row["errors"], row["unavailable"] = {}, {}, {}
    for who, make in makers.items():
        try:
            call = make()
            row["errors"][who] = error = float((torch.from_dlpack(call()).cpu() - want).norm() / want.norm())
            if not error <= (2e-2 if on_gpu else 1e-4):
                raise ValueError(f"wrong values: relative error {error:.1e}")
            contenders[who] = Contender([call], on_gpu)
        except Exception as error:
            if who == "tunespace":
                raise
            row["unavailable"][who] = summary(error)
    row["seconds"] = interleaved(contenders, 0.05 if on_gpu else 0.5, 10)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("-o", "--output", type=Path, default=Path("models.json"))
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--time", default="450s", help="the most tuning for each model")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128, help="tokens")
    parser.add_argument("--seeded", action="store_true", help="seeded weights, with nothing downloaded")
    parser.add_argument("--db", type=Path, help="keep the store here, instead of throwing it away")
    parser.add_argument("--no-tune", action="store_true", help="time what --db holds")
    parser.add_argument("--skip", action="append", default=[], help="leave a peer out")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark, rows = True, []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            rows.append(row := run(name, arguments, Path(folder)))
        arguments.output.write_text(json.dumps({"torch": torch.__version__, "models": rows}, indent=1) + "\n")
        ours = row["seconds"]["tunespace"]
        times = ", ".join(f"{who} {x * 1e3:.2f} ms ({x / ours:.2f})" for who, x in row["seconds"].items())
        print(
            f"{row['model']}: {times}; error {row['errors']['tunespace']:.1e}", *row["unavailable"].items(), flush=True
        )


if __name__ == "__main__":
    main()
