"""`tunespace profile`"""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tunespace.cli import flags
from tunespace.cli.output import emit, say, some_of, table
from tunespace.store.store import DEFAULT_PATH
from tunespace.units import duration, rate

_OPERATORS_SHOWN = 6


def profile(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An exported library (.so), or a model to export first.")
    ],
    target: flags.Target = None,
    lock: flags.Lock = None,
    db: flags.Db = DEFAULT_PATH,
    jobs: flags.Jobs = None,
    rule_set: flags.RuleSet = None,
    space: flags.SpaceFile = None,
    only: flags.Only = None,
    without: flags.Without = None,
    settings: flags.Set = None,
    shape: flags.Shape = None,
    dim: flags.Dim = None,
    inputs: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Run the model on these inputs.")] = None,
    json: flags.Json = False,
) -> None:
    """Time each kernel of a model.

    It shows the kernel's share of one run, the operators that it came from, and how near it is to the device's peak.
    """
    from tunespace.measure.fork_server import fork_server

    fork_server()
    flags.load_tvm()
    from tunespace.operations import export as exporting
    from tunespace.operations import profile as operation
    from tunespace.operations.best import Lookup
    from tunespace.operations.given_inputs import read_arrays

    arrays, dims = read_arrays(inputs), flags.pairs(dim, "--dim", "seq=128")
    with tempfile.TemporaryDirectory(prefix="tunespace-") as folder:
        library = Path(model).expanduser()
        if library.suffix.lower() != ".so":
            found, library = (
                flags.resolved(target, lock, rule_set, space, only, without, settings),
                Path(folder, "model.so"),
            )
            exporting.require_exportable(lookup := Lookup.of(found, db, None, None), library)
            options = exporting.ExportOptions(jobs=jobs, check=False, is_timed=False)
            exporting.Exporter(flags.models([model], found, shape, dim)[0], lookup, options).write(library)
        answer = operation.profile(library, dims=dims, inputs=arrays)
    if json:
        emit(asdict(answer))
        return
    rows = [
        (
            f"{kernel.share:.1%}",
            duration(kernel.seconds),
            kernel.calls,
            "?" if kernel.peak_share is None else f"{kernel.peak_share:.0%} {kernel.bound}",
            kernel.schedule,
            kernel.name,
            some_of(kernel.operators, _OPERATORS_SHOWN),
        )
        for kernel in answer.kernels
    ]
    table(("share", "time", "calls", "of peak", "schedule", "kernel", "operators"), rows)
    peaks = [f"{rate(peak.operations, 'FLOP')} in {dtype}" for dtype, peak in answer.peaks.items() if "float" in dtype]
    peaks += [rate(peak.bandwidth, "B") for peak in list(answer.peaks.values())[:1]]
    say(
        f"\nThe kernels take {duration(answer.seconds)} on {answer.device}"
        + (f", whose peak is {', '.join(peaks)}" if peaks else "")
    )
