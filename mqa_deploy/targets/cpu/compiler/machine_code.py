"""Getting a program's machine code, from the cache or the generator, and loading it into this process."""

import ctypes
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import msgspec
import numpy as np

from mqa_deploy.core.files import sha256
from mqa_deploy.runtime.backends import disk_cache
from mqa_deploy.targets.cpu.compiler.instruction_sets import InstructionSet
from mqa_deploy.targets.cpu.compiler.layout import CACHE_LINE
from mqa_deploy.targets.cpu.compiler.program import Program

# The scheduler's parameters are all pointers or 64-bit integers. Calling it gives up the GIL.
RUN = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)
_serial = count()


class Entry(msgspec.Struct, array_like=True):
    """How to call the kernel of one step."""

    function: str
    arguments: list[str | int]
    """Each is the name of something that the plan supplies, or an offset into the constants."""
    scratch_bytes: int


class Generated(msgspec.Struct):
    object_file: bytes
    constants: bytes
    entries: list[Entry | None]
    """One for each step. Those that OpenVINO runs have none."""


def target_machine(isa: InstructionSet) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in isa.features)
    target = llvm.Target.from_triple(isa.triple)
    return target.create_target_machine(isa.cpu, features, opt=2, reloc="pic", codemodel="small")


def generated_for(program: Program, data: bytes, isa: InstructionSet) -> Generated:
    identity = (sha256(msgspec.json.encode(program)), sha256(data), isa, llvmlite.__version__, _generator_version())
    key = sha256(repr(identity).encode())
    if cached := disk_cache.fetch(key):
        return msgspec.msgpack.decode(cached, type=Generated)
    from mqa_deploy.targets.cpu.compiler.codegen.generate import generate  # a start from the cache is quicker without

    generated = generate(program, data, isa)
    disk_cache.store(key, msgspec.msgpack.encode(generated))
    return generated


@cache
def _generator_version() -> str:
    """Any change to the compiler makes cached code stale."""
    return sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


def aligned_bytes(size: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    block = np.zeros(size + CACHE_LINE, np.uint8)
    start = -block.ctypes.data % CACHE_LINE
    return block[start : start + size]


class MachineCode:
    """The code is unloaded with this object, so whatever may still run it must hold on to it."""

    def __init__(self, generated: Generated) -> None:
        self.entries = generated.entries
        self.constants = aligned_bytes(len(generated.constants))
        self.constants[:] = np.frombuffer(generated.constants, np.uint8)
        functions = {"run", *(entry.function for entry in self.entries if entry)}
        library = llvm.JITLibraryBuilder().add_object_img(generated.object_file).add_current_process()
        for name in functions:
            library.export_symbol(name)
        self._library = library.link(_linker(), f"program{next(_serial)}")
        self.addresses: dict[str, int] = {name: self._library[name] for name in functions}
        self.run = RUN(self.addresses["run"])


@cache
def _linker() -> Any:
    """JITLink keeps code and data close together, as the small code model needs. LLVM's older linker may not."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)
