"""The loop that each thread runs: it takes units of a step's work until none is left, then waits for the step to end.

Each thread owns an equal share of a step's rows, so that it mostly reads what it wrote in the step before. When its
share is done, it takes from the others'. A step ends when its units are done, whoever did them. So a thread that
starts late, or has lost its core to another process, holds up nobody, unless it is in the middle of a step.
"""

from llvmlite import ir

from mqa_deploy.targets.cpu.compiler.codegen.kernel import KERNEL_PARAMETERS
from mqa_deploy.targets.cpu.compiler.codegen.values import I32, I64, POINTER, VOID, Code, Value, Variable
from mqa_deploy.targets.cpu.compiler.instruction_sets import ARM, InstructionSet
from mqa_deploy.targets.cpu.compiler.layout import CACHE_LINE

# Spinning for longer would keep a core from a thread that needs it, perhaps the very one that is being waited for.
SPINS_BEFORE_YIELDING = 500
ARM_YIELD_HINT = 1


def write_scheduler(module: ir.Module, isa: InstructionSet) -> None:
    """Each step is three 64-bit words: its kernel, its arguments and its number of units.

    Each has `threads + 1` counters, a cache line apart and all zero: the units taken of each share, and those done.
    """
    code = Code(module, "run", [POINTER, I64, POINTER, POINTER, POINTER, I64, I64])
    steps, step_count, memory, scratch, all_counters, me, threads = code.parameters
    with code.loop(step_count) as index:
        step = steps.at(index * 24)
        kernel = step.entry(0, ir.PointerType(ir.FunctionType(VOID, KERNEL_PARAMETERS)))
        arguments, units = step.entry(1, POINTER), step.entry(2)
        counters = all_counters.at(index * (threads + 1) * CACHE_LINE)
        done_here = Variable(code.integer(0))
        with code.loop(threads) as turn:
            owner = (me + turn) % threads
            first, stop = units * owner // threads, units * (owner + 1) // threads
            with code.repeat() as go_on_if:
                unit = first + _add(code, counters.at(owner * CACHE_LINE), code.integer(1), "monotonic")
                go_on_if(unit.compare("<", stop))
                code.builder.call(kernel.raw, [arguments.raw, memory.raw, scratch.raw, unit.raw])
                done_here.value = done_here.value + 1
        done = counters.at(threads * CACHE_LINE)
        _add(code, done, done_here.value, "release")
        _wait_until(code, isa, done, units)
    code.end()


def _add(code: Code, counter: Value, amount: Value, ordering: str) -> Value:
    """Returns what the counter held before."""
    return Value(code, code.builder.atomic_rmw("add", counter.raw, amount.raw, ordering))


def _wait_until(code: Code, isa: InstructionSet, counter: Value, wanted: Value) -> None:
    spins = Variable(code.integer(0))
    with code.repeat() as go_on_if:
        now = Value(code, code.builder.load_atomic(counter.raw, "acquire", align=8, typ=I64))
        go_on_if(now.compare("<", wanted))
        if isa.triple == ARM:
            code.call("llvm.aarch64.hint", VOID, code.number(I32, ARM_YIELD_HINT))
        else:
            code.call("llvm.x86.sse2.pause", VOID)
        spins.value = spins.value + 1
        with code.when(spins.value.compare(">", SPINS_BEFORE_YIELDING)):
            code.call("sched_yield", I32)
