"""Each kernel against NumPy, on each instruction set."""

import platform
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mqa_deploy.targets.cpu.compiler import instruction_sets as sets
from mqa_deploy.targets.cpu.compiler import program as steps
from mqa_deploy.targets.cpu.compiler.codegen import products
from mqa_deploy.targets.cpu.compiler.codegen.generate import write_module
from mqa_deploy.targets.cpu.compiler.codegen.values import I32, Code
from mqa_deploy.targets.cpu.compiler.machine_code import target_machine
from tests.support import kernel_cases
from tests.support.kernel_cases import KERNELS, Case

pytestmark = pytest.mark.skipif(not sets.supported_here(), reason="kernels cannot be generated for this CPU")


def sum_of_products(first, second, casts, count):
    products = first.convert(casts[0], I32) * second.convert(casts[1], I32)
    return sum(products.take(range(start, products.lanes, count)) for start in range(count))


SPELT_OUT = {
    "vpdpbusd": lambda total, *pair: total + sum_of_products(*pair, ("zext", "sext"), 4),
    "sdot": lambda total, *pair: total + sum_of_products(*pair, ("sext", "sext"), 4),
    "pmaddw.d.512": lambda *pair: sum_of_products(*pair, ("sext", "sext"), 2),
}


@pytest.fixture(params=sets.INSTRUCTION_SETS, ids=lambda isa: isa.name)
def isa(request, monkeypatch):
    """One that this CPU lacks keeps its tiles and packing, with its special instructions spelt out in plain ones."""
    if request.param in sets.supported_here():
        return request.param
    if platform.machine() != "x86_64":
        pytest.skip("other instruction sets are imitated on x86 only")
    real_call = Code.call

    def call(code, name, result, *arguments):
        spelt_out = next((function for part, function in SPELT_OUT.items() if part in name), None)
        return spelt_out(*arguments) if spelt_out else real_call(code, name, result, *arguments)

    monkeypatch.setattr(Code, "call", call)
    return replace(request.param, triple=sets.X86, cpu=sets.AVX2.cpu, features=sets.AVX2.features)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_few_random_cases(kernel, isa):
    kernel_cases.check(kernel, isa, range(2 * KERNELS[kernel]))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
def test_many_random_cases(kernel, isa):
    kernel_cases.check(kernel, isa, range(100, 100 + 10 * KERNELS[kernel]))


def brightest_input(weights):
    """A convolution whose every input is 255, which is when 16-bit sums are largest."""
    case, channels = Case(0), weights.shape[3]
    buffer = case.buffer(steps.BYTES, np.full((1, 5, channels), 255, np.uint8))
    sums = np.tile(255.0 * weights.sum(axis=(1, 2, 3)), (1, 5, 1))
    case.assembler.kernel(
        steps.Conv,
        *sums.shape,
        sources=[case.assembler.view_of(buffer, 1, 5, channels)],
        window=steps.ONE_PIXEL,
        weights=case.assembler.array(weights, "int8"),
        stores=[case.store(steps.FLOATS, sums, 0)],
    )
    return case


@pytest.mark.parametrize("weight", [16, 17, -17, 32, 33, 64, 65, 127, -128])
def test_sums_are_exact_at_each_limit_of_the_weights(isa, weight):
    brightest_input(np.full((16, 1, 1, 32), weight)).check(isa)


@pytest.mark.skipif(sets.AVX2 not in sets.supported_here(), reason="needs AVX2")
def test_that_check_sees_an_overflow(monkeypatch):
    monkeypatch.setattr(products, "LARGEST_WEIGHT_SUM", 136)
    with pytest.raises(AssertionError, match="is off by"):
        brightest_input(np.full((16, 1, 1, 32), 17)).check(sets.AVX2)


def test_the_guard_pages_see_a_read_of_three_bytes_too_many():
    script = (
        "from tests.support import guarded, kernel_cases as cases\n"
        "guarded.OVERREAD = 0\n"
        "cases.check(cases.convolution, cases.supported_here()[0], range(40))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True)
    assert done.returncode == -signal.SIGSEGV


def assembly_of(case, target):
    return target_machine(target).emit_assembly(write_module(*case.program(), target)[0])


@pytest.mark.slow
@pytest.mark.parametrize("target", sets.INSTRUCTION_SETS, ids=lambda isa: isa.name)
def test_every_kernel_compiles_for_the_real_instruction_set_with_no_library_call(target):
    for kernel, share in KERNELS.items():
        for seed in range(3 * share):
            case = Case(seed)
            kernel(case)
            called = re.findall(r"\t(?:callq|bl)\t(\w+)", assembly_of(case, target))
            assert called == ["sched_yield"]


@pytest.mark.parametrize(
    ("target", "instruction"), [(sets.AVX512_VNNI, "vpdpbusd"), (sets.AVX_VNNI, "vpdpbusd"), (sets.NEON_DOT, "sdot")]
)
def test_the_real_instruction_sets_compile_to_an_inner_loop_that_stays_in_registers(target, instruction):
    text = assembly_of(brightest_input(np.full((64, 1, 1, 256), 127)), target)
    inner_loop = text[text.index(instruction) : text.rindex(instruction) + len(instruction)]
    assert inner_loop.count(instruction) == target.accumulators * target.depth
    assert not re.search(r"%rsp|\[sp", inner_loop)
