"""Adding the CPU back end's files to a bundle."""

from __future__ import annotations

from tqdm import tqdm

from moeedge.backends.cpu.compiler import load_kernels
from moeedge.backends.cpu.isa import choose_isa
from moeedge.backends.cpu.layout import file_name
from moeedge.backends.cpu.pack import pack_file
from moeedge.store.folder import Folder
from moeedge.store.output import Output


def build_cpu(model: Folder, output: Output) -> None:
    read = model.weight_reader()
    for layer in tqdm([None, *range(len(model.manifest.spec.layers))], "Packing", unit="file"):
        output.write(file_name(layer), pack_file(model.manifest, layer, read).data)
    load_kernels(choose_isa())  # So that the first run need not wait for the compiler.
