"""Counts the instructions in the decoding kernels of two real shapes. It needs no GPU."""

from __future__ import annotations

import argparse
import json
import re
from typing import Any

from moeedge.backends.cuda.build import record_plan
from moeedge.backends.cuda.compiler import compile_kernel, inspect_cubin
from moeedge.backends.cuda.plan import Kernel
from moeedge.measure.random_model import SHAPES, manifest_for


def _weight_loads(opcodes: list[str]) -> list[str]:
    """Only the weights are loaded with "evict first"."""
    return [opcode for opcode in opcodes if opcode.startswith("LDG") and ".EF" in opcode]


def count(kernel: Kernel, sm: int) -> dict[str, Any]:
    image = compile_kernel(kernel, sm)[1]
    constants = dict(kernel.constants)
    chunks = 4 * int(constants["DEPTH"])  # A thread loads these in one pass. Each has 32 weights.
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+)([^;]*);", inspect_cubin(image, "-sass"))
    code = {int(address, 16): (opcode, operands) for address, opcode, operands in listing if opcode != "NOP"}
    jumps = [
        (int(operands.split()[-1], 16), at)
        for at, (opcode, operands) in code.items()
        if opcode.startswith("BRA")
    ]
    # A loop that runs at most once, for a second plane, is compiled as a jump over its body.
    bodies = [[code[at][0] for at in code if min(jump) <= at <= max(jump)] for jump in jumps]
    loop = min((body for body in bodies if _weight_loads(body)), key=len)
    loads = _weight_loads(loop)
    assert len(loads) == chunks, "this is not the loop over the weights"
    passes = -(
        -int(constants["INPUTS"])
        * 8
        * int(constants["PANELS"])
        // (8 * int(constants["WARPS"]) * 32 * chunks)
    )
    executed = len(code) + (passes - 2) * len(loop)  # The first pass comes before the loop.
    usage = dict(re.findall(r"(\w+):(\d+)", inspect_cubin(image, "-res-usage")))
    return {
        "inputs": constants["INPUTS"],
        "loop_instructions_per_weight": round(len(loop) / (32 * chunks), 2),
        "all_instructions_per_weight": round(executed / (32 * chunks * passes), 2),
        "weight_load_bytes": sorted(
            {16 if ".128" in opcode else 8 if ".64" in opcode else 4 for opcode in loads}
        ),
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, default=87)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    rows = []
    for name, spec in SHAPES.items():
        kernels = record_plan(manifest_for(spec)).kernels.values()
        products = zip(
            ("query, key, value", "output", "gate, up", "down", "head"),
            (each for each in kernels if each.function == "matvec"),
            strict=True,
        )
        rows += [
            {"shape": name, "product": product, **count(kernel, arguments.sm)} for product, kernel in products
        ]
    lines = (" | ".join(map(str, row)) for row in [rows[0], *(row.values() for row in rows)])
    print(json.dumps(rows) if arguments.json else "\n".join(lines))


if __name__ == "__main__":
    main()
