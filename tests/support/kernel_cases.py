"""Random cases for each generated kernel, checked against NumPy. They need no test runner, so that .ci/arm can run
them under emulation: python -m tests.support.kernel_cases COUNT"""

import math
import sys

import numpy as np
from msgspec.structs import replace

from mqa_deploy.targets.cpu.compiler import program as steps
from mqa_deploy.targets.cpu.compiler.instruction_sets import supported_here
from mqa_deploy.targets.cpu.compiler.lowering.assembler import Assembler
from mqa_deploy.targets.cpu.compiler.program import BYTES, FLOATS, LARGEST_WIDE, Format, Pick, Strides, Window
from tests.support.guarded import guarded_executions

CHANNELS = (1, 3, 4, 7, 8, 16, 19, 32, 48, 80, 131)
WIDTHS = (1, 2, 5, 9, 20, 21, 43)
ACTIVATIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}
ACTIVATION_ERRORS = {"silu": 0.0012, "gelu": 0.0003, "relu": 0}


class Case:
    """A program of one kernel, with what it should store."""

    def __init__(self, seed):
        self.rng, self.assembler, self.expected = np.random.default_rng(seed), Assembler(), []
        self.image = self.assembler.dense(BYTES, (1,))
        self.inputs, self.threshold = [], 0.0

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def format(self):
        return self.choose([Format("uint8", 0.03, self.number(0, 255)), Format("int16", 4e-4), FLOATS])

    def buffer(self, format, stored):
        """One that the case fills. A step that never runs is said to write it."""
        tensor = self.assembler.dense(format, stored.shape)
        self.inputs.append((tensor, stored))
        return tensor.buffer

    def map(self, format, height, width, channels):
        """A random view with these sides, and its stored numbers less their zero point."""
        before, pitch = self.number(0, 5), channels + self.number(5, 9)
        if self.rng.random() < 0.5:
            before, pitch = 0, channels
        (rows, row_picks), (columns, column_picks) = self._axis(height), self._axis(width)
        shape = rows.max(initial=0) + 1, columns.max(initial=0) + 1, pitch
        if format.dtype == "float32":
            stored = self.rng.normal(size=shape).astype(np.float32)
        else:
            low, high = (0, 255) if format.dtype == "uint8" else (-LARGEST_WIDE, LARGEST_WIDE)
            stored = self.rng.integers(2 * low - high, 2 * high - low, shape).clip(low, high).astype(format.dtype)
        view = steps.MapView(
            self.buffer(format, stored), before, *map(int, shape[:2]), pitch, channels, row_picks, column_picks
        )
        values = stored[np.ix_(rows, columns)][..., before : before + channels].astype(np.float64) - format.zero
        return view, values * (rows >= 0)[:, None, None] * (columns >= 0)[:, None]

    def _axis(self, length):
        """Which stored line each one is (-1 for padding), and the picks that say so."""
        lines, kind = np.arange(length), self.choose(["plain", "plain", "padded", "rolled", "upsampled"])
        shift = self.number(0, length - 1)
        if kind == "padded":
            return np.maximum(lines - shift, -1), (Pick(((-shift, length),)),)
        if kind == "rolled":
            return np.roll(lines, -shift), (Pick(((shift, length - shift), (0, shift))),)
        if kind == "upsampled":
            return lines // 2, (Pick(((0, (length + 1) // 2),), 2), Pick(((0, length),)))
        return lines, ()

    def window(self, pooling=False):
        """With the sides of an input and of the output that it gives."""
        size, stride = (
            (self.choose([1, 3, 3, 2, 5]), self.choose([1, 3, 3, 2, 5])),
            (self.number(1, 2), self.number(1, 3)),
        )
        dilation = (1, 1) if pooling else (self.choose([1, 1, 2]), self.choose([1, 1, 3]))
        reach = [(size[axis] - 1) * dilation[axis] for axis in (0, 1)]
        window = Window(size, stride, dilation, tuple(self.number(0, one // 2) for one in reach))
        sides = self.number(1, 4), self.choose(WIDTHS)
        return window, [window.extent(axis, sides[axis]) - 2 * window.padding[axis] for axis in (0, 1)], sides

    def add(self, kind, sums, **fields):
        """The kernel, with a random finish and stores."""
        height, width, channels = sums.shape
        scale, bias = self.rng.uniform(1, 3, channels) / (sums.std() or 1), self.rng.normal(size=channels)
        scale = np.minimum(scale, 8 / (np.abs(sums).max() or 1e4))  # all of a window may lie in the padding
        finish, result, error = [self.assembler.affine(channels, scale, bias)], sums * scale + bias, 2e-4
        for operation in self.rng.permutation(["activation", "combination", "gain"])[: self.number(0, 3)]:
            if operation == "activation":
                name = self.choose(list(ACTIVATIONS))
                finish.append(steps.Activate(name))
                result, error = ACTIVATIONS[name](result), 1.2 * error + ACTIVATION_ERRORS[name]
            elif operation == "gain":
                gain = self.rng.uniform(-1, 1, channels)
                finish.append(self.assembler.affine(channels, gain))
                result = result * gain
            else:
                format, operator = self.format(), self.choose(["Add", "Mul"])
                view, other = self.map(format, height, width, channels)
                finish.append(steps.Combine(operator, view))
                other = other * format.scale
                result, error = (
                    (result + other, error) if operator == "Add" else (result * other, error * (1 + abs(other)))
                )
        stores = [self.store(self.format(), result, error) for _ in range(self.number(1, 2))]
        self.assembler.kernel(kind, height, width, channels, finish=finish, stores=stores, **fields)

    def store(self, format, result, error):
        """Into some channels of a wider map, whose others must stay as they are."""
        height, width, channels = result.shape
        before, after = self.choose([(0, 0), (2, 3)])
        untouched = np.full((height, width, before + channels + after), 77, format.dtype)
        view = self.assembler.view_of(self.buffer(format, untouched), height, width, untouched.shape[2])
        limits = {"uint8": (0, 255), "int16": (-LARGEST_WIDE, LARGEST_WIDE), "float32": (-np.inf, np.inf)}
        expected, allowed = untouched.astype(np.float64), np.zeros(untouched.shape)
        expected[..., before : before + channels] = np.clip(result / format.scale + format.zero, *limits[format.dtype])
        allowed[..., before : before + channels] = error / format.scale + (0 if format == FLOATS else 0.5)
        self.expected.append((self.inputs[-1][0], expected, allowed))
        return replace(view, start=before, channels=channels)

    def program(self):
        """With its data."""
        assembler = self.assembler
        nothing = assembler.array([], "uint8")
        filler = steps.Foreign("inputs", [], nothing, nothing, [], [tensor for tensor, _ in self.inputs])
        sizes = assembler.size_table([(1, 1)])
        program = steps.Program(assembler.buffers, [filler, *assembler.steps], self.image, {}, None, [], sizes)
        return program, bytes(assembler.data)

    def check(self, isa):
        for execution in guarded_executions(*self.program(), isa):
            for tensor, stored in self.inputs:
                execution.array(tensor)[...] = stored
            execution.run(self.threshold)
            for tensor, expected, allowed in self.expected:
                excess = np.abs(execution.array(tensor) - expected) - allowed
                assert excess.max() <= 0, f"{self.assembler.steps[0]} is off by {excess.max()} more than is allowed"


def windows_of(values, window, sides, outside=0.0):
    """[height, width, window rows, window columns, channels]."""
    padded = np.pad(values, [(one, one) for one in window.padding] + [(0, 0)], constant_values=outside)
    rows, columns = (
        np.add.outer(np.arange(sides[axis]) * window.stride[axis], np.arange(window.size[axis]) * window.dilation[axis])
        for axis in (0, 1)
    )
    return padded[rows[:, None, :, None], columns[None, :, None, :]]


def convolution(case):
    format, (window, input_sides, sides) = case.choose([case.format(), Format("uint8", 1, 9)]), case.window()
    views, values = zip(
        *(case.map(format, *input_sides, case.choose(CHANNELS)) for _ in range(case.number(1, 3))), strict=True
    )
    values = np.concatenate(values, axis=2)
    shape = case.choose(CHANNELS), *window.size, values.shape[2]
    if format.dtype == "float32":
        weights = case.rng.normal(size=shape).astype(np.float32)
    else:
        # On AVX2, each of these limits leads to another way of keeping the 16-bit sums from overflowing.
        largest = case.choose([16, 32, 64, 127]) if format.dtype == "uint8" else 2**17 // math.prod(shape[1:])
        weights = case.rng.integers(-2 * largest, 3 * largest, shape).clip(-largest, largest).clip(-30000, 30000)
        weights = weights.astype({"uint8": "int8"}.get(format.dtype, "int16"))
    sums = np.tensordot(windows_of(values, window, sides), weights.astype(np.float64), ((2, 3, 4), (1, 2, 3)))
    stored = case.assembler.array(weights, weights.dtype.name)
    case.add(steps.Conv, sums, sources=list(views), window=window, weights=stored)


def depthwise(case):
    window, input_sides, sides = case.window()
    view, values = case.map(case.format(), *input_sides, case.choose(CHANNELS))
    weights = case.rng.normal(size=(*window.size, view.channels)).astype(np.float32)
    sums = (windows_of(values, window, sides) * weights).sum(axis=(2, 3))
    case.add(steps.PerChannel, sums, source=view, window=window, weights=case.assembler.array(weights))


def max_pooling(case):
    window, input_sides, sides = case.window(pooling=True)
    view, values = case.map(case.format(), *input_sides, case.choose(CHANNELS))
    case.add(steps.PerChannel, windows_of(values, window, sides, -np.inf).max(axis=(2, 3)), source=view, window=window)


def normalisation(case):
    view, values = case.map(FLOATS, case.number(1, 3), case.choose(WIDTHS), case.choose(CHANNELS))
    centred = values - values.mean(axis=2, keepdims=True)
    case.add(steps.Normalise, centred / np.sqrt(centred.var(axis=2, keepdims=True) + 1e-3), source=view, epsilon=1e-3)


def marks(case):
    view, values = case.map(FLOATS, case.number(1, 3), case.choose(WIDTHS), case.choose(CHANNELS))
    case.threshold = np.quantile(values.max(axis=2), 0.7, method="lower")
    store = case.store(BYTES, (values >= case.threshold).any(axis=2, keepdims=True), 0)
    case.assembler.kernel(steps.Mark, *values.shape[:2], 1, source=view, stores=[store])


def attention(case):
    """In windows, with several heads that may share their keys and values."""
    down, across, side, heads = case.number(1, 2), case.number(1, 3), case.choose([1, 2, 7, 11]), case.number(1, 3)
    height, width, key_heads = down * side, across * side, case.choose([1, heads])
    key_width, value_width = case.choose(CHANNELS[:8]), case.choose(CHANNELS[:10])

    def strides(features, own_heads):
        head_stride = features * height * width if own_heads > 1 else 0
        return Strides(0, (((down, side * width), (across, side), (heads, head_stride)), ((side, width), (side, 1))))

    def tokens(features, own_heads):
        view, values = case.map(FLOATS, height, width, own_heads * features)
        tiles = values.reshape(down, side, across, side, own_heads, features).transpose(0, 2, 4, 1, 3, 5)
        return steps.Tokens(view, strides(features, own_heads)), tiles.reshape(-1, own_heads, side * side, features)

    (queries, q), (keys, k), (values, v) = (
        tokens(key_width, heads),
        *(tokens(one, key_heads) for one in (key_width, value_width)),
    )
    scale, biases, count = case.choose([0.2, 1.0, 9.0]) / math.sqrt(key_width), [], side * side
    scores = q @ k.swapaxes(2, 3) * scale
    for _ in range(case.number(0, 2)):
        bias = case.rng.normal(size=(heads, count, count)).astype(np.float32)
        bias[:, :, 1:][case.rng.random(bias[:, :, 1:].shape) < 0.2] = case.choose([-100, -np.inf])
        elements = Strides(0, (((down * across, 0), (heads, count * count)), ((count, count),), ((count, 1),)))
        biases.append(steps.ScoreBias(case.buffer(FLOATS, bias), elements, 0.7))
        scores = scores + 0.7 * bias
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    result = (weights / weights.sum(axis=3, keepdims=True)) @ v
    result = result.reshape(down, across, heads, side, side, -1).transpose(0, 3, 1, 4, 2, 5).reshape(height, width, -1)
    case.assembler.kernel(
        steps.Attend,
        *result.shape,
        stores=[case.store(case.format(), result, 1e-4) for _ in range(case.number(1, 2))],
        queries=queries,
        keys=keys,
        values=values,
        key_width=key_width,
        value_width=value_width,
        scale=scale,
        biases=biases,
        results=strides(value_width, heads),
    )


# With how many of each round's cases each gets.
KERNELS = {convolution: 4, depthwise: 1, max_pooling: 1, normalisation: 1, marks: 1, attention: 1}


def check(kernel, isa, seeds):
    for seed in seeds:
        case = Case(seed)
        kernel(case)
        case.check(isa)


if __name__ == "__main__":
    for one, share in KERNELS.items():
        check(one, supported_here()[0], range(share * int(sys.argv[1])))
    print(f"The {supported_here()[0].name} kernels match NumPy.")
