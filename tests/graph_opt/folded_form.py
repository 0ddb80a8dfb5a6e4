"""A check that attention is folded, made from the tensors that ONNX Runtime computes. It uses none of our analysis."""

import numpy as np
import onnx
import onnxruntime

CHANNELS_LAST_AND_BACK = ([0, 2, 3, 1], [0, 3, 1, 2])


class Execution:
    """A graph, and every tensor that it computes from one random input."""

    def __init__(self, model, shape):
        self.nodes = list(model.graph.node)
        self.producers = {name: node for node in self.nodes for name in node.output}
        exposed = onnx.ModelProto()
        exposed.CopyFrom(model)
        del exposed.graph.output[:]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.producers)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(exposed.SerializeToString(), options)
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        self.tensors = {"x": x, **dict(zip(self.producers, session.run(None, {"x": x}), strict=True))}

    def readers(self, node):
        return [reader for reader in self.nodes if node.output[0] in reader.input]

    def data_nodes(self, *ops):
        """The nodes that work on the input's numbers, as opposed to sizes, masks and weights."""
        data = {"x"}
        for node in self.nodes:
            if node.op_type != "Shape" and data.intersection(node.input):
                data.update(node.output)
        return [node for node in self.nodes if node.op_type in ops and node.output[0] in data]

    def ancestors(self, node):
        """The names of all the tensors that a node depends on."""
        names = set(node.input)
        for earlier in reversed(self.nodes):
            if names.intersection(earlier.output):
                names.update(earlier.input)
        return names

    def elements_written(self, nodes):
        return sum(self.tensors[name].size for node in nodes for name in node.output)


def assert_folded(model, shape):
    """`model` has one attention block, which must be in the form that backends fuse and copy little data."""
    run = Execution(model, shape)
    first, second = two_products(run)
    queries, keys = (run.tensors[name] for name in first.input)
    values = run.tensors[second.input[1]]
    output = run.tensors[second.output[0]]

    assert queries.ndim == keys.ndim == values.ndim == 4, "Q, K and V are not 4-D"
    assert queries.shape[:2] == keys.shape[:2] == values.shape[:2], "the products broadcast K or V over the heads"
    for tensor in (keys, values):
        assert len(np.unique(tensor, axis=1)[0]) == tensor.shape[1], "K or V is repeated for each head"

    transposes = [node for node in run.data_nodes("Transpose") if not is_absorbed(run, node)]
    reordered = run.elements_written(transposes + run.data_nodes("Expand", "Tile", "Gather"))
    once_each = queries.size + keys.size + values.size + output.size
    assert reordered <= once_each, "Q, K, V and the output are reordered more than once each"
    on_the_way_in = run.ancestors(second)
    for node in transposes:
        if node.output[0] in on_the_way_in:
            assert perm_of(node)[-1] == len(perm_of(node)) - 1, "the partition moves single numbers, not whole rows"

    # Q, K and V may be cut out of one tensor, and the output may be cropped in height and then in width.
    cuts = [node for node in run.data_nodes("Slice", "Split") if not is_part_of_a_roll(run, node)]
    assert run.elements_written(cuts) <= once_each + output.size, "slices copy the data more often than needed"


def two_products(run):
    """The MatMuls of the pattern MatMul -> optional Add -> Softmax -> MatMul."""
    (softmax,) = run.data_nodes("Softmax")
    assert [attribute.i for attribute in softmax.attribute] in ([], [-1], [3]), "the softmax is not over the last axis"
    first = run.producers[softmax.input[0]]
    if first.op_type == "Add":
        first = run.producers[first.input[0]]
    assert first.op_type == "MatMul", "more than one bias stands between the scores and the softmax"
    (second,) = run.readers(softmax)
    assert second.op_type == "MatMul" and second.input[0] == softmax.output[0], "the weights do not go straight to V"
    return first, second


def perm_of(transpose):
    return list(transpose.attribute[0].ints)


def is_absorbed(run, transpose):
    """Backends keep maps channels-last anyway, and their matrix products read transposed operands in place."""
    return perm_of(transpose) in CHANNELS_LAST_AND_BACK or reaches(run, transpose, "MatMul")


def is_part_of_a_roll(run, node):
    return reaches(run, node, "Concat")


def reaches(run, node, op):
    """Whether only `op` reads the node's result, with at most transposes in between."""
    readers = run.readers(node)
    if len(readers) != 1:
        return False
    return readers[0].op_type == op or (readers[0].op_type == "Transpose" and reaches(run, readers[0], op))
