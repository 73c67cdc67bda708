"""Adding the CPU back end's files to a bundle."""

from __future__ import annotations

from moeedge.backends.cpu.compiler import load_kernels
from moeedge.backends.cpu.isa import choose_isa
from moeedge.backends.cpu.layout import LAYOUT
from moeedge.store.folder import Folder
from moeedge.store.output import Output


def build_cpu(model: Folder, output: Output) -> None:
    LAYOUT.write(model, output)
    load_kernels(choose_isa())  # So that the first run need not wait for the compiler.
