"""What differs between instruction sets. The kernels are written once, on top of this."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from functools import cache, partial

import llvmlite.binding as llvm
from llvmlite import ir

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F16, F32, I8, I16, I32, VOID, Value, intrinsic, vector
from moeedge.errors import MoeEdgeError

ISA_VARIABLE = "MOEEDGE_CPU_ISA"


class Isa:
    """The portable instruction set, which runs on any processor. Subclasses override parts of it.

    A dot product sums four bytes into each 32-bit lane. Without an instruction for that, each lane
    holds two 16-bit sums, which must be widened before they can overflow.
    """

    name = "portable"
    features: tuple[str, ...] = ()
    lanes = 4  # The number of 32-bit lanes in a register.
    tile_sizes: tuple[int, ...] = (1, 2, 4)  # How many tokens can have their sums in registers at once.
    bytes_ahead = 256  # How far each stream of 4-bit codes is prefetched.
    unpacks_once = False  # Whether a long prompt is faster if its tiles share codes that were unpacked first.
    wide_sums = False  # Whether a lane holds one 32-bit sum, instead of two 16-bit sums.
    signed_codes = False  # Whether `dot` takes its codes as signed bytes.
    largest_byte = 127  # The limit for inputs that are multiplied by codes of a full byte.

    @property
    def tile(self) -> int:
        return self.tile_sizes[-1]

    def __str__(self) -> str:
        return self.name

    def dot(self, sums: Sequence[Value], codes: Sequence[Value], inputs: Value) -> list[Value]:
        """Adds each register of unsigned codes, times the signed bytes of the inputs, to its sums."""
        even, odd = (inputs.view(I16) << 8).shift_signed(8), inputs.view(I16).shift_signed(8)
        pairs = [(each.view(I16) & 0xFF) * even + (each.view(I16) >> 8) * odd for each in codes]
        return [(total.view(I16) + pair).view(I32) for total, pair in zip(sums, pairs, strict=True)]

    def dot_pairs(self, total: Value, left: Value, right: Value) -> Value:
        """Multiplies signed 16-bit numbers, and adds two neighbouring products to each 32-bit sum."""
        products = left.view(I16).to(I32) * right.view(I16).to(I32)
        return total + (
            products.pick(range(0, products.lanes, 2)) + products.pick(range(1, products.lanes, 2))
        )

    def widen(self, sums: Value, factor: int) -> Value:
        """Adds up the two 16-bit sums in each lane, and multiplies by a small factor."""
        return ((sums << 16).shift_signed(16) + sums.shift_signed(16)) * factor

    def from_half(self, halves: Value) -> Value:
        bits = halves.to(I32)
        magnitude = ((bits & 0x7FFF) << 13).view(F32) * 2.0**112
        magnitude = emit.select(magnitude > 65504.0, float("inf"), magnitude)
        return (magnitude.view(I32) | bits & -(1 << 31)).view(F32)

    def to_half(self, floats: Value) -> Value:
        bits = floats.view(I32)
        rebased = ((bits & 0x7FFFFFFF).view(F32) * 2.0**-112).view(I32)
        return (emit.minimum((rebased + 0x1000) >> 13, 0x7C00) | bits >> 16 & 0x8000).to(I16)

    def pause(self) -> None:
        """Tells the processor that this thread is only waiting."""


def _pin(value: Value, registers: str = "x") -> Value:
    """Passes a value through an empty asm, which keeps the instructions in the order written.

    Otherwise LLVM regroups a chain of additions and runs out of registers. It is also faster to issue two
    products before their two additions.
    """
    signature = ir.FunctionType(value.ir.type, [value.ir.type])
    return Value(emit.builder().asm(signature, "", f"={registers},0", [value.ir], side_effect=True))


class _NativeHalves(Isa):
    def from_half(self, halves: Value) -> Value:
        return halves.view(F16).to(F32)

    def to_half(self, floats: Value) -> Value:
        return floats.to(F16).view(I16)


class Avx2(_NativeHalves):
    name = "avx2"
    features: tuple[str, ...] = ("avx2", "fma", "f16c")
    lanes = 8
    tile_sizes: tuple[int, ...] = (1, 2, 3, 4, 5, 6)
    unpacks_once = True
    largest_byte = 63  # Two products then fit in the 16 bits that `dot` has, which saves an instruction.

    def dot(self, sums: Sequence[Value], codes: Sequence[Value], inputs: Value) -> list[Value]:
        pmaddubsw = partial(intrinsic, "llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16))
        pairs = [_pin(Value(pmaddubsw(each.view(I8).ir, inputs.view(I8).ir))) for each in codes]
        return [_pin(total.view(I16) + pair).view(I32) for total, pair in zip(sums, pairs, strict=True)]

    def dot_pairs(self, total: Value, left: Value, right: Value) -> Value:
        products = intrinsic("llvm.x86.avx2.pmadd.wd", vector(I32, 8), left.view(I16).ir, right.view(I16).ir)
        return total + Value(products)

    def widen(self, sums: Value, factor: int) -> Value:
        factors = emit.constant(factor, I16, 16)
        return _pin(Value(intrinsic("llvm.x86.avx2.pmadd.wd", vector(I32, 8), sums.view(I16).ir, factors.ir)))

    def pause(self) -> None:
        intrinsic("llvm.x86.sse2.pause", VOID)


class AvxVnni(Avx2):
    """Intel's laptops since 2021, which have no AVX-512."""

    name = "avx-vnni"
    largest_byte = 127
    features: tuple[str, ...] = (*Avx2.features, "avxvnni")
    wide_sums = True

    def dot(self, sums: Sequence[Value], codes: Sequence[Value], inputs: Value) -> list[Value]:
        vpdpbusd = partial(intrinsic, f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", vector(I32, self.lanes))
        operands = zip(sums, codes, strict=True)
        return [_pin(Value(vpdpbusd(total.ir, each.ir, inputs.ir)), "v") for total, each in operands]

    def dot_pairs(self, total: Value, left: Value, right: Value) -> Value:
        name, operands = f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", (total, left, right)
        return _pin(Value(intrinsic(name, total.ir.type, *(each.view(I32).ir for each in operands))), "v")


class Avx512Vnni(AvxVnni):
    name = "avx512-vnni"
    features = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
    lanes = 16
    tile_sizes = (1, 2, 4, 8, 12)
    bytes_ahead = 768
    unpacks_once = False  # Twelve tokens share each unpacking already.


class NeonDot(_NativeHalves):
    """Armv8.2 with `sdot`, such as Orin's Cortex-A78AE."""

    name = "neon-dot"
    features = ("neon", "dotprod", "lse")
    tile_sizes = (1, 2, 4, 6)
    wide_sums = signed_codes = unpacks_once = True

    def dot(self, sums: Sequence[Value], codes: Sequence[Value], inputs: Value) -> list[Value]:
        sdot = partial(intrinsic, "llvm.aarch64.neon.sdot.v4i32.v16i8", vector(I32, 4))
        operands = zip(sums, codes, strict=True)
        return [_pin(Value(sdot(x.ir, each.view(I8).ir, inputs.view(I8).ir)), "w") for x, each in operands]

    def pause(self) -> None:
        # A core with one thread ignores the `yield` hint, but `isb` does make it wait briefly.
        intrinsic("llvm.aarch64.isb", VOID, emit.constant(15, I32).ir)


FASTEST_FIRST: tuple[Isa, ...] = (Avx512Vnni(), AvxVnni(), Avx2(), NeonDot(), Isa())


@cache
def runs_here(isa: Isa) -> bool:
    on_arm = llvm.get_process_triple().startswith("aarch64-unknown-linux")
    host = _arm_features() if on_arm else llvm.get_host_cpu_features()
    return all(host.get(feature) for feature in isa.features)


def _arm_features() -> dict[str, bool]:
    """Reads AT_HWCAP, because LLVM does not detect the dot product."""
    capabilities = ctypes.CDLL(None).getauxval(16)
    return {name: bool(capabilities >> bit & 1) for name, bit in [("neon", 1), ("lse", 8), ("dotprod", 20)]}


def choose_isa() -> Isa:
    usable = {isa.name: isa for isa in FASTEST_FIRST if runs_here(isa)}
    name = os.environ.get(ISA_VARIABLE, "").strip().lower() or next(iter(usable))
    if name not in usable:
        raise MoeEdgeError(f"{ISA_VARIABLE} is '{name}', and this processor runs only: {', '.join(usable)}.")
    return usable[name]
