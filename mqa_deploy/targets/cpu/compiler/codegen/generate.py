"""From a program to an object file, with the weights packed as its kernels read them."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from mqa_deploy.targets.cpu.compiler.codegen.attention import write_attention
from mqa_deploy.targets.cpu.compiler.codegen.conv import write_conv
from mqa_deploy.targets.cpu.compiler.codegen.kernel import KernelCode
from mqa_deploy.targets.cpu.compiler.codegen.per_channel import write_per_channel
from mqa_deploy.targets.cpu.compiler.codegen.per_pixel import write_mark, write_normalise
from mqa_deploy.targets.cpu.compiler.codegen.scheduler import write_scheduler
from mqa_deploy.targets.cpu.compiler.instruction_sets import InstructionSet
from mqa_deploy.targets.cpu.compiler.layout import aligned
from mqa_deploy.targets.cpu.compiler.machine_code import Entry, Generated, target_machine
from mqa_deploy.targets.cpu.compiler.program import Attend, Conv, Foreign, Mark, Normalise, PerChannel, Program

WRITERS: dict[type, Callable[[KernelCode, Any], None]] = {
    Conv: write_conv,
    PerChannel: write_per_channel,
    Normalise: write_normalise,
    Attend: write_attention,
    Mark: write_mark,
}


def generate(program: Program, data: bytes, isa: InstructionSet) -> Generated:
    """The program must have passed `check_program`."""
    module, entries, constants = write_module(program, data, isa)
    return Generated(target_machine(isa).emit_object(module), constants, entries)


def write_module(program: Program, data: bytes, isa: InstructionSet) -> tuple[Any, list[Entry | None], bytes]:
    names: dict[str, str] = {}
    entries: list[Entry | None] = []
    constants = bytearray()
    for step in program.steps:
        if isinstance(step, Foreign):
            entries.append(None)
            continue
        code = KernelCode(isa, program.buffers, data)
        WRITERS[type(step)](code, step)
        code.end()
        name = names.setdefault(str(code.function.module), f"kernel{len(names)}")
        arguments = [one if isinstance(one, str) else _append(constants, one) for one in code.arguments]
        entries.append(Entry(name, arguments, code.scratch_bytes))
    return link(names, isa), entries, bytes(constants)


def _append(constants: bytearray, array: np.ndarray) -> int:
    offset = len(constants)
    constants += array.tobytes().ljust(aligned(array.nbytes), b"\0")
    return offset


def link(names_by_text: dict[str, str], isa: InstructionSet) -> Any:
    """The kernels are written as they should run, so the only pass is the one that puts variables in registers."""
    scheduler = ir.Module()
    write_scheduler(scheduler, isa)
    context, machine = llvm.create_context(), target_machine(isa)
    module = llvm.parse_assembly(str(scheduler), context)
    for text, name in names_by_text.items():
        kernel = llvm.parse_assembly(text, context)
        kernel.get_function("kernel").name = name
        module.link_in(kernel)
    module.triple, module.data_layout = isa.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module
