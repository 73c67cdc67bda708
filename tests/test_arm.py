"""What only an Arm processor, real or emulated, can check: `tools/test-arm`."""

import re
import tarfile
from pathlib import Path

import pytest

from moeedge.backends import Segment
from moeedge.backends.cpu import compiler
from moeedge.backends.cpu.backend import CpuBackend
from moeedge.backends.cpu.isa import NeonDot, runs_here
from moeedge.backends.experts.budget import MemoryLimits
from moeedge.store.migration import open_folder
from moeedge.store.weights import WIDTHS

pytestmark = pytest.mark.skipif(not runs_here(NeonDot()), reason="needs Arm's dot product")


def test_products_use_sdot_and_keep_their_sums_in_registers():
    machine = compiler.target_machine(NeonDot())
    assembly = machine.emit_assembly(compiler.optimise(compiler.emit_kernels(NeonDot()), machine))
    products = [function for function in assembly.split(".Lfunc_end") if "sdot" in function]
    # One more is for unpacked codes, and one for attention's keys.
    assert len(products) == len(WIDTHS) * len(NeonDot.tile_sizes) + 2
    assert not any(re.search(r"str\s+q\d+, \[sp", function) for function in products)
    assert not re.search(r"\b(usdot|smmla|z\d+\.)", assembly)  # Orin has neither i8mm nor SVE.


def test_a_bundle_built_on_x86_gives_its_logits(tmp_path):
    with tarfile.open(Path(__file__).parent / "released/0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path)
    bundle = open_folder(tmp_path / "cpu")
    check, backend = (
        bundle.read_tensors("self-check.safetensors"),
        CpuBackend(bundle, MemoryLimits(64), threads=2),
    )
    logits = backend.forward(
        [Segment(backend.new_state(), 0, tokens := check["tokens"].tolist(), len(tokens))]
    )[0].logits
    assert "neon-dot" in backend.description
    assert (logits - check["logits"]).std() < 0.05 * check["logits"].std()
