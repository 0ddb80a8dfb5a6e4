"""Random ONNX graphs whose shapes depend on the input's size in many ways."""

import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

END = np.iinfo(np.int64).max
# Most are small, but some lie far beyond any size that the analysis samples.
NUMBERS = (0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 32, 37, 2500)


class Program:
    """A chain of operations on `x`, [batch, 2, height, width]. Every tensor on the way is an output."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.nodes = []
        self.constants = []
        self.maps = ["x"]
        self.numbers = []
        steps = [self.cut, self.cut, self.pad, self.pool, self.windows, self.join, self.add, self.turn, self.regroup]
        for _ in range(self.rng.randint(1, 4)):
            self.maps.append(self.rng.choice(steps)(self.maps[-1]))

    def model(self, every_output=True):
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 2, "height", "width"])
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4) for name in self.maps[1:]]
        numbers = [helper.make_tensor_value_info(name, TensorProto.INT64, [1]) for name in self.numbers]
        outputs = outputs + numbers if every_output else outputs[-1:]
        graph = helper.make_graph(self.nodes, "program", [x], outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def concats_fit(self, tensors):
        """ONNX Runtime lets an empty tensor of the wrong shape into a Concat, and then returns stale memory."""
        for node in (node for node in self.nodes if node.op_type == "Concat" and node.name in self.maps):
            if len({tuple(np.delete(tensors[name].shape, node.attribute[0].i)) for name in node.input}) > 1:
                return False
        return True

    def op(self, op, *inputs, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def const(self, *numbers, dtype=np.int64):
        self.constants.append(numpy_helper.from_array(np.array(numbers, dtype), f"const{len(self.constants)}"))
        return self.constants[-1].name

    def vector(self, *items):
        return self.op("Concat", *(self.const(item) if isinstance(item, int) else item for item in items), axis=0)

    def side(self, maps, axis):
        return self.op("Gather", self.op("Shape", maps), self.const(axis))

    def number(self, depth=2):
        """A random expression of sizes."""
        rng = self.rng
        if depth == 0 or rng.random() < 0.25:
            if rng.random() < 0.4:
                return self.const(rng.choice(NUMBERS) * rng.choice([1, 1, -1]))
            return self.side(rng.choice(self.maps), rng.choice([0, 2, 3, 3]))
        kind = rng.choice(["Add", "Sub", "Min", "Max", "Div", "Mod", "Where", "Float"])
        a = self.number(depth - 1)
        if kind in ("Div", "Mod"):
            result = self.op(kind, a, self.const(rng.choice([2, 3, 4, 7, 4096, -2])))
        elif kind == "Where":
            test = self.op(rng.choice(["Equal", "Less", "GreaterOrEqual"]), a, self.const(rng.choice(NUMBERS)))
            result = self.op("Where", test, self.number(0), self.number(0))
        elif kind == "Float":
            scaled = self.op("Mul", self.op("Cast", a, to=TensorProto.FLOAT), self.const(0.7, dtype=np.float32))
            result = self.op("Cast", self.op("Ceil", scaled), to=TensorProto.INT64)
        else:
            result = self.op(kind, a, self.number(depth - 1))
        self.numbers.append(result)
        return result

    def cut(self, maps):
        start, end = self.rng.choice([(self.const(0), self.number()), (self.number(), self.const(END))])
        if self.rng.random() < 0.2:
            start, end = self.number(1), self.number(1)
        axis, step = self.rng.choice([0, 2, 3, 3]), self.rng.choice([1, 1, 2])
        return self.op("Slice", maps, start, end, self.const(axis), self.const(step))

    def pad(self, maps):
        amount = self.op("Mod", self.number(), self.const(self.rng.choice([2, 4, 7])))
        return self.op("Pad", maps, self.vector(0, 0, self.rng.choice([0, 1]), 0, 0, 0, 0, amount))

    def pool(self, maps):
        """A strided convolution, at times followed by an upsampling."""
        kernel, stride = self.rng.choice([1, 2, 3]), self.rng.choice([1, 2, 2, 3])
        weight = self.op("Expand", self.const(0.1, dtype=np.float32), self.const(2, 2, kernel, kernel))
        maps = self.op("Conv", maps, weight, strides=[stride] * 2, pads=[self.rng.choice([0, kernel // 2])] * 4)
        scales = self.const(1, 1, stride, stride, dtype=np.float32)
        return self.op("Resize", maps, "", scales) if self.rng.random() < 0.5 else maps

    def windows(self, maps):
        """Transposes each window, with or without padding first."""
        size = self.rng.choice([2, 3, 4])
        window = self.const(size)
        if self.rng.random() < 0.6:
            lacking = [self.op("Mod", self.op("Neg", self.side(maps, axis)), window) for axis in (2, 3)]
            maps = self.op("Pad", maps, self.vector(0, 0, 0, 0, 0, 0, *lacking))
        rows, columns = (self.op("Div", self.side(maps, axis), window) for axis in (2, 3))
        batch = self.rng.choice([-1, self.side(maps, 0)])
        tiles = self.op("Reshape", maps, self.vector(batch, 2, rows, size, columns, size))
        return self.op("Reshape", self.op("Transpose", tiles, perm=[0, 1, 2, 5, 4, 3]), self.op("Shape", maps))

    def join(self, maps):
        return self.op("Concat", maps, self.rng.choice(self.maps), axis=self.rng.choice([0, 2, 3]))

    def add(self, maps):
        return self.op("Add", maps, self.rng.choice(self.maps))

    def turn(self, maps):
        return self.op("Transpose", maps, perm=self.rng.choice([[0, 1, 3, 2], [2, 1, 0, 3]]))

    def regroup(self, maps):
        """The computed size may be 0 or -1, which Reshape takes for instructions."""
        rest = self.rng.choice([-1, self.side(maps, 3)])
        return self.op("Reshape", maps, self.vector(0, 2, self.number(1), rest))
