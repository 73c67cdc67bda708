"""Counts the instructions that a decoded token takes in real shapes, from machine code. It needs no GPU.

The count is an upper bound. It takes both sides of each branch, and gives loops generous numbers of turns.
"""

from __future__ import annotations

import argparse
import json
import math
import re
from collections import Counter
from functools import cache
from typing import Any, NamedTuple

from moeedge.backends.cuda.build import record_plan
from moeedge.backends.cuda.compiler import compile_kernel, inspect_cubin, resources
from moeedge.backends.cuda.plan import Counts, Kernel, Launch, Plan
from moeedge.measure.family_shapes import FAMILY_SHAPES
from moeedge.measure.random_model import SHAPES, manifest_for
from moeedge.store.layout import stored_matrices

POSITION = 127
ONE_TOKEN = Counts(tokens=1, decoded=1, segments=1, scored=1)
PRODUCTS = "project", "add_product", "gate_up", "down"
# The turns of a loop in a join, and of the loops over a router's panels and over the shortlist.
JOIN_TURNS, ROUTER_TURNS, RESCORE_TURNS = 32, 3, 2
# What an SM 87 multiprocessor has. Each program also takes 1 KiB of shared memory.
REGISTERS, SHARED_BYTES = 1 << 16, 164 << 10


class Code(NamedTuple):
    opcodes: list[str]
    loops: list[range]
    warps: int
    registers: int
    shared_bytes: int
    spilled_bytes: int

    @property
    def resident(self) -> int:
        """The programs that fit on a multiprocessor at once."""
        registers = -(-self.registers // 8) * 8 * 32 * self.warps
        return min(REGISTERS // registers, SHARED_BYTES // (self.shared_bytes + 1024))


@cache
def disassemble(kernel: Kernel, sm: int) -> Code:
    cubin, image = compile_kernel(kernel, sm)
    listing = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([^\s;]+)([^;]*);", inspect_cubin(image, "-sass"))
    jumps = {
        at: int(rest.split()[-1], 16) // 16 for at, (opcode, rest) in enumerate(listing) if opcode == "BRA"
    }
    usage = resources(image)
    return Code(
        [opcode for opcode, _ in listing],
        [range(to, at + 1) for at, to in jumps.items() if to < at],
        cubin.threads // 32,
        usage["REG"],
        usage["SHARED"] + cubin.shared_bytes,
        usage["STACK"] + usage["LOCAL"],
    )


def warp_instructions(kernel: Kernel, launch: Launch, sm: int, bits: int) -> float:
    code = disassemble(kernel, sm)
    constants: dict[str, Any] = dict(kernel.constants)
    grid = launch.grid(ONE_TOKEN)
    programs = math.prod(grid)
    # A join follows the atomic counter, and only the last program of those that share it runs it.
    join = next(
        (at for at, opcode in enumerate(code.opcodes) if opcode.startswith("ATOM")), len(code.opcodes)
    )
    joins = {"attend": grid[1], "down": grid[0]}.get(kernel.function, 1)
    runs = [0.0 if x == "NOP" else programs if at <= join else joins for at, x in enumerate(code.opcodes)]
    if kernel.function == "attend":  # The splits past the end of the context leave at once.
        leave = [at for at, opcode in enumerate(code.opcodes) if opcode == "EXIT"][1]
        used = grid[1] * min(grid[2], -(-(POSITION + 1) // constants["BLOCK"]))
        runs[leave + 1 : join + 1] = [used] * (join - leave)

    if kernel.function in ("project", "gate_up") and code.warps > 1:  # One warp finishes the token.
        leave = code.opcodes.index("EXIT", code.opcodes.index("BAR.SYNC.DEFER_BLOCKING"))
        runs[leave + 1 :] = [each / code.warps for each in runs[leave + 1 :]]

    def count(opcode: str, places: range) -> int:
        return sum(code.opcodes[at].startswith(opcode) for at in places)

    for loop in code.loops:
        turns = 1.0
        if inside := count("IMMA", loop):  # A warp takes eight of these for each group.
            split = constants["WARPS"] // (2 if "GLU" in constants else 1)
            outside = count("IMMA", range(len(code.opcodes))) - inside
            turns = (8 * -(-constants["GROUPS"] // split) - outside) / inside
        elif kernel.function == "attend":  # A split has one block or two, and the join takes four at once.
            turns = -(-(POSITION + 1) // (grid[2] * constants["BLOCK"])) if count("HMMA", loop) else 1
        elif loop.start > join:
            turns = JOIN_TURNS
        elif kernel.function == "add_product" and count("HMMA", loop) + count("CCTL", loop):
            turns = ROUTER_TURNS
        elif kernel.function == "rescore":
            turns = RESCORE_TURNS * (5 if bits == 2 else 1)
        for at in loop:
            runs[at] *= turns
    return sum(runs) * code.warps


def measure(shape: str, bits: int, sm: int, multiprocessors: int) -> dict[str, Any]:
    spec = (SHAPES | FAMILY_SHAPES)[shape]
    matrices = stored_matrices(spec)
    manifest = manifest_for(spec).with_widths(dict.fromkeys(matrices, bits))
    plan = record_plan(manifest, multiprocessors)
    weights = sum(math.prod(each.shape) * each.share for each in matrices.values())
    launches = [launch for name in ("decode", "head", "draw") for launch in plan.programs[name]]
    counts: Counter[str] = Counter()
    for launch in launches:
        kernel = plan.kernels[launch.kernel]
        counts[kernel.function] += 32 * warp_instructions(kernel, launch, sm, bits) / weights  # type: ignore[assignment]
    return {
        "shape": shape,
        "bits": bits,
        "instructions_per_weight": round(sum(counts.values()), 3),
        "by_kernel": {name: round(count, 3) for name, count in counts.most_common()},
        "launches": len(launches),
    } | (residency(plan, sm) if bits == 4 else {})


def residency(plan: Plan, sm: int) -> dict[str, int]:
    prefill = {plan.kernels[launch.kernel] for launch in plan.programs["prefill"]}
    return {
        "resident_prefill_products": min(
            disassemble(x, sm).resident for x in prefill if x.function in PRODUCTS
        ),
        "resident_prefill_programs": min(disassemble(x, sm).resident for x in prefill),
        "spilled_bytes": sum(disassemble(kernel, sm).spilled_bytes for kernel in plan.kernels.values()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", choices=SHAPES | FAMILY_SHAPES, action="append", help="default: whole models"
    )
    parser.add_argument("--bits", type=int, action="append", help="default: 3, 4, 5 and 6")
    parser.add_argument("--sm", type=int, default=87)
    parser.add_argument("--multiprocessors", type=int, default=16)
    arguments = parser.parse_args()
    for shape in arguments.shape or SHAPES:
        for bits in arguments.bits or (3, 4, 5, 6):
            print(json.dumps(measure(shape, bits, arguments.sm, arguments.multiprocessors)), flush=True)


if __name__ == "__main__":
    main()
