"""The command line: one small file for each command, over `tunespace.operations`.

Commands import what they need when they run, so that `--help` does not load TVM.
"""

from tunespace.cli.app import main

__all__ = ["main"]
