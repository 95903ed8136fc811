"""The importer of PyTorch programs, which PyTorch's eager mode checks."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunespace.api import Declare, Imported, Importer, hookimpl
from tunespace.kit import optional

TUNESPACE_API = 1


@dataclass(frozen=True)
class TorchImporter(Importer):
    """Read a `.pt2` file, an ExportedProgram, or a graph of ATen operators from `torch.compile`."""

    name: str = "torch"

    suffixes = (".pt2",)

    def accepts(self, model: object) -> bool:
        if isinstance(model, getattr(sys.modules.get("torch.fx"), "GraphModule", ())):
            return "example_inputs" in model.meta  # type: ignore[attr-defined]
        return isinstance(model, getattr(sys.modules.get("torch.export"), "ExportedProgram", ()))

    def read(self, model: Any, declare: Declare) -> Imported:
        return self.read_entries({"main": model}, {"main": declare})["main"]

    def read_entries(self, models: Mapping[str, Any], declare: Mapping[str, Declare]) -> dict[str, Imported]:
        optional("torch", "reading a PyTorch program")
        from tunespace.importers.torch.reading import read_programs

        return read_programs(models, declare)


@hookimpl
def tunespace_importers() -> list[Importer]:
    return [TorchImporter()]
