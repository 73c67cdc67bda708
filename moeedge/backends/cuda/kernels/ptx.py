"""Single PTX instructions that Triton's language lacks. tests/twins.py has a plain twin of each.

They take tensors with one value for each thread of the program, in the threads' order. The compiler checks
that Triton has laid them out in that way. Several values for each thread are a tuple of such tensors.
"""

import triton
import triton.language as tl


@triton.jit
def mma(a: tl.tuple, b: tl.tuple, c: tl.tuple) -> tl.tuple:
    """A warp multiplies 16 x 32 unsigned bytes by 32 x 8 signed ones, and adds 16 x 8 integers.

    Lane 4g + s holds rows g and g + 8 of `a` and `c`, and column g of `b`. Its words of `a` and `b` begin at
    4s and 4s + 16 along the shared axis, and its columns of `c` are 2s and 2s + 1.
    """
    PTX: tl.constexpr = (
        "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return tl.inline_asm_elementwise(PTX, "=r,=r,=r,=r" + ",r" * 10, a + b + c, (tl.int32,) * 4, False, 1)


@triton.jit
def swap_lanes(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Gives the value of the lane whose number differs in the bit DISTANCE."""
    PTX: tl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    return tl.inline_asm_elementwise(PTX, "=r,r,r", (x, DISTANCE), x.dtype, False, 1)


@triton.jit
def select_bits(mask: tl.constexpr, ones: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """Takes the bits of `ones` where the mask is set, and those of `zeros` elsewhere."""
    PTX: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xCA;"
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", (mask, ones, zeros), tl.int32, True, 1)


@triton.jit
def unpack_halves(word: tl.tensor) -> tl.tuple:
    """Gives the two FP16 numbers in a word as floats, the low one first."""
    PTX: tl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return tl.inline_asm_elementwise(PTX, "=r,=r,r", (word,), (tl.float32,) * 2, True, 1)


@triton.jit
def load_weights(at: tl.tensor) -> tl.tuple:
    """Loads four words that no kernel writes, and that this thread will not need again."""
    PTX: tl.constexpr = "ld.global.nc.L1::evict_first.v4.b32 {$0, $1, $2, $3}, [$4];"
    return tl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,l", (at,), (tl.int32,) * 4, False, 1)


@triton.jit
def load_four(at: tl.tensor) -> tl.tuple:
    PTX: tl.constexpr = "ld.global.v4.b32 {$0, $1, $2, $3}, [$4];"
    return tl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,l", (at,), (at.dtype.element_ty,) * 4, False, 1)


@triton.jit
def load_four_parts(at: tl.tensor) -> tl.tuple:
    """Loads what another program of this launch stored. It skips the L1 cache, which may be out of date."""
    PTX: tl.constexpr = "ld.global.cg.v4.b32 {$0, $1, $2, $3}, [$4];"
    return tl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,l", (at,), (at.dtype.element_ty,) * 4, False, 1)


@triton.jit
def store_four(at: tl.tensor, x: tl.tuple, mask: tl.tensor) -> None:
    PTX: tl.constexpr = "@$6 st.global.v4.b32 [$1], {$2, $3, $4, $5};"
    address = at.to(tl.int64)  # Triton 3.6 refuses a pointer beside a float.
    tl.inline_asm_elementwise(PTX, "=r,l,r,r,r,r,b", (address,) + x + (mask,), tl.int32, False, 1)


@triton.constexpr_function
def _declaration(count: int) -> str:
    return f"{{ .shared .align 16 .b32 staging[{count}]; mov.u32 $0, staging; }}"


@triton.jit
def allocate_shared(COUNT: tl.constexpr) -> tl.tensor:
    """Gives the address, in bytes, of COUNT floats in shared memory."""
    return tl.inline_asm_elementwise(_declaration(COUNT), "=r", (), tl.int32, False, 1)


@triton.jit
def store_four_shared(at: tl.tensor, x: tl.tuple) -> None:
    PTX: tl.constexpr = "st.shared.v4.b32 [$1], {$2, $3, $4, $5};"
    tl.inline_asm_elementwise(PTX, "=r,r,r,r,r,r", (at,) + x, tl.int32, False, 1)


@triton.jit
def load_four_shared(at: tl.tensor) -> tl.tuple:
    PTX: tl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return tl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,r", (at,), (tl.float32,) * 4, False, 1)


@triton.jit
def exit_warps(idle: tl.tensor) -> None:
    """Ends whole warps early. Their threads must have nothing more to store."""
    tl.inline_asm_elementwise("@$1 exit;", "=r,b", (idle,), tl.int32, False, 1)


@triton.jit
def prefetch_line(at: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", (at,), tl.int32, False, 1)


@triton.jit
def acquire_from_host(at: tl.tensor) -> tl.tensor:
    """Loads a word of host memory. What the CPU wrote before that word is then visible to this thread."""
    return tl.inline_asm_elementwise("ld.acquire.sys.global.b32 $0, [$1];", "=r,l", (at,), tl.int32, False, 1)


@triton.jit
def release_to_host(at: tl.tensor, word: tl.tensor) -> None:
    """It is a store, because many hosts have no atomic operations over PCIe."""
    PTX: tl.constexpr = "st.release.sys.global.b32 [$1], $2;"
    tl.inline_asm_elementwise(PTX, "=r,l,r", (at, word), tl.int32, False, 1)


@triton.jit
def slow_clock() -> tl.tensor:
    """It ticks once in 2 ** 32 cycles, which is about two seconds."""
    return tl.inline_asm_elementwise("mov.u32 $0, %clock_hi;", "=r", (), tl.int32, False, 1)
