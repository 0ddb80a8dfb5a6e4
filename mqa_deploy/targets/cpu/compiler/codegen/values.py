"""A thin layer over llvmlite, so that kernels read like the loops and arithmetic that they are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()
TYPES = {"uint8": I8, "int16": I16, "float32": FLOAT}


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes)


def _operator(on_integers: str, on_floats: str = "", is_reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        operands = [self.raw, self.like(other).raw]
        instruction = getattr(self.code.builder, on_floats if self.is_float else on_integers)
        return Value(self.code, instruction(*(reversed(operands) if is_reflected else operands)))

    return apply


class Value:
    """A number, vector or pointer in the generated code. A Python number that meets one takes its type."""

    def __init__(self, code: "Code", raw: ir.Value) -> None:
        self.code, self.raw, self.type = code, raw, raw.type
        self.lanes: int = getattr(self.type, "count", 0)
        self.is_float = (self.type.element if self.lanes else self.type) == FLOAT

    def like(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else self.code.number(self.type, other)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", is_reflected=True)
    __rtruediv__ = _operator("", "fdiv", is_reflected=True)
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __or__, __xor__, __lshift__ = _operator("or_"), _operator("xor"), _operator("shl")

    def __neg__(self) -> "Value":
        return Value(self.code, self.code.builder.fneg(self.raw))

    def compare(self, relation: str, other: Any) -> "Value":
        """With a NaN, every relation holds."""
        builder = self.code.builder
        instruction = builder.fcmp_unordered if self.is_float else builder.icmp_signed
        return Value(self.code, instruction(relation, self.raw, self.like(other).raw))

    def choose(self, if_true: "Value", if_false: Any) -> "Value":
        return Value(self.code, self.code.builder.select(self.raw, if_true.raw, if_true.like(if_false).raw))

    def max(self, other: Any) -> "Value":
        return self.compare(">", other).choose(self, other)

    def min(self, other: Any) -> "Value":
        return self.compare("<", other).choose(self, other)

    def times_plus(self, factor: Any, addend: Any) -> "Value":
        """self * factor + addend, rounded once."""
        return self.overloaded("llvm.fma", self.like(factor), self.like(addend))

    def overloaded(self, intrinsic: str, *others: "Value") -> "Value":
        """A float intrinsic whose result has this value's type."""
        return self.code.call(f"{intrinsic}.v{self.lanes}f32", self.type, self, *others)

    def rounded(self) -> "Value":
        """To the nearest 32-bit integers."""
        return self.code.call(f"llvm.lrint.v{self.lanes}i32.v{self.lanes}f32", vector(I32, self.lanes), self)

    def convert(self, instruction: str, element: ir.Type) -> "Value":
        """Lane by lane, with one of LLVM's casts."""
        wanted = vector(element, self.lanes) if self.lanes else element
        return Value(self.code, getattr(self.code.builder, instruction)(self.raw, wanted))

    def bits_as(self, wanted: ir.Type) -> "Value":
        return Value(self.code, self.code.builder.bitcast(self.raw, wanted))

    def take(self, lanes: Sequence[int], second: "Value | None" = None) -> "Value":
        """A vector of the given lanes. Those of `second` are numbered on from this vector's."""
        mask = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, (second or self).raw, mask))

    def splat(self, lanes: int) -> "Value":
        """A scalar in every lane."""
        return self.bits_as(vector(self.type, 1)).take([0] * lanes)

    def pinned(self) -> "Value":
        """The same x86 vector, computed here. LLVM would otherwise regroup sums, and run out of registers."""
        signature = ir.FunctionType(self.type, [self.type])
        return Value(self.code, self.code.builder.asm(signature, "", "=x,0", [self.raw], side_effect=True))

    def at(self, offset: "Value | int") -> "Value":
        """This pointer, moved on by so many bytes."""
        index = offset.raw if isinstance(offset, Value) else I64(offset)
        return Value(self.code, self.code.builder.gep(self.raw, [index], source_etype=I8))

    def load(self, type: ir.Type) -> "Value":
        return Value(self.code, self.code.builder.load(self.raw, typ=type, align=1))

    def entry(self, index: "Value | int", type: ir.Type = I64) -> "Value":
        """One entry of a table of 64-bit integers or pointers."""
        return self.at(index * 8).load(type)

    def store(self, value: "Value") -> None:
        self.code.builder.store(value.raw, self.raw, align=1)


def joined(vectors: Sequence[Value]) -> Value:
    """A power of two of equally long vectors, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first, second = joined(vectors[:half]), joined(vectors[half:])
    return first.take(range(2 * first.lanes), second)


class Variable:
    """LLVM keeps it in a register where it can."""

    def __init__(self, first: Value, place: Value | None = None) -> None:
        """With a `place`, it stays in memory there."""
        self._place = place or Value(first.code, first.code.entry.alloca(first.type))
        self._type = first.type
        self.value = first

    @property
    def value(self) -> Value:
        return self._place.load(self._type)

    @value.setter
    def value(self, new: Value) -> None:
        self._place.store(new)


class Code:
    """One function, as it is being written."""

    def __init__(self, module: ir.Module, name: str, parameters: Sequence[ir.Type]) -> None:
        self.function = ir.Function(module, ir.FunctionType(VOID, parameters), name)
        self.function.attributes.add("nounwind")
        self.parameters = [Value(self, one) for one in self.function.args]
        self.entry = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.entry.position_before(self.entry.branch(self.builder.block))

    def end(self) -> None:
        self.builder.ret_void()

    def number(self, type: ir.Type, number: float) -> Value:
        element = getattr(type, "element", type)
        scalar = ir.Constant(element, float(number) if element == FLOAT else number)
        return Value(self, scalar if element is type else ir.Constant(type, [scalar] * type.count))

    def integer(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.number(I64, number)

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        module = self.function.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [one.type for one in arguments]), name)
        return Value(self, self.builder.call(module.globals[name], [one.raw for one in arguments]))

    @contextmanager
    def loop(self, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """`for index in range(0, stop, step)`, where `stop` is at least 1."""
        if isinstance(stop, int) and stop <= step:
            yield self.integer(0)
            return
        index = Variable(self.integer(0))
        with self.repeat() as go_on_if:
            now = index.value
            yield now
            index.value = now + step
            go_on_if(index.value.compare("<", stop))

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Runs the block until the function that it gives, which may be called anywhere in it, gets False."""
        body, after = self.function.append_basic_block(), self.function.append_basic_block()

        def go_on_if(condition: Value) -> None:
            rest = self.function.append_basic_block()
            self.builder.cbranch(condition.raw, rest, after)
            self.builder.position_at_end(rest)

        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield go_on_if
        self.builder.branch(body)
        self.builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def chunks(self, total: int, size: int) -> Iterator[tuple[Value, int]]:
        """Gives (start, length). A `for` body is written once for the whole chunks, and once for any shorter one."""
        whole = total - total % size
        if whole:
            with self.loop(whole, size) as start:
                yield start, size
        if whole < total:
            yield self.integer(whole), total - whole
