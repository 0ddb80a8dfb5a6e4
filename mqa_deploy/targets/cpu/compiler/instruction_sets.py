"""The instruction sets that kernels are generated for. Each kernel is written once, over this description."""

import ctypes
import platform
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20


@dataclass(frozen=True)
class InstructionSet:
    name: str
    triple: str
    cpu: str
    features: tuple[str, ...]
    """What it needs, by LLVM's names. With `cpu`, they are all that the generated code may use."""
    lanes: int
    """The 32-bit numbers in a vector."""
    accumulators: int
    """How many vectors of sums stay in registers."""
    weight_vectors: int
    """The most vectors of output channels that a convolution works on at once."""
    depth: int
    """How many groups of four bytes a convolution takes from a pixel at once."""
    byte_dot: str | None
    """The intrinsic that adds four products of bytes to each lane. Without one, products are summed in 16 bits."""
    short_dot: str | None
    """The intrinsic that gives the sum of two products of 16-bit numbers in each lane."""
    has_signed_bytes: bool = False
    """Whether `byte_dot` takes signed activations, so that 128 must be taken off them."""


_AVX2 = ("avx2", "fma", "bmi", "bmi2", "lzcnt", "movbe", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

AVX512_VNNI = InstructionSet(
    "AVX-512 VNNI",
    X86,
    "x86-64-v4",
    (*_AVX512, "avx512vnni"),
    lanes=16,
    accumulators=20,
    weight_vectors=5,
    depth=1,
    byte_dot="llvm.x86.avx512.vpdpbusd.512",
    short_dot="llvm.x86.avx512.pmaddw.d.512",
)
AVX_VNNI = InstructionSet(
    "AVX-VNNI",
    X86,
    "x86-64-v3",
    (*_AVX2, "avxvnni"),
    lanes=8,
    accumulators=10,
    weight_vectors=2,
    depth=1,
    byte_dot="llvm.x86.avx512.vpdpbusd.256",
    short_dot="llvm.x86.avx2.pmadd.wd",
)
AVX2 = InstructionSet(
    "AVX2",
    X86,
    "x86-64-v3",
    _AVX2,
    lanes=8,
    accumulators=10,
    weight_vectors=2,
    depth=4,
    byte_dot=None,
    short_dot="llvm.x86.avx2.pmadd.wd",
)
NEON_DOT = InstructionSet(
    "Arm dot product",
    ARM,
    "cortex-a76",
    ("dotprod",),
    lanes=4,
    accumulators=20,
    weight_vectors=4,
    depth=4,
    byte_dot="llvm.aarch64.neon.sdot.v4i32.v16i8",
    short_dot=None,
    has_signed_bytes=True,
)
# Fastest first.
INSTRUCTION_SETS = (AVX512_VNNI, AVX_VNNI, AVX2, NEON_DOT)


@cache
def supported_here() -> list[InstructionSet]:
    if platform.machine() == "aarch64":
        has_dot = ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP
        return [NEON_DOT] if has_dot else []
    present = llvm.get_host_cpu_features()
    return [one for one in INSTRUCTION_SETS if one.triple == X86 and all(map(present.get, one.features))]
