"""Checking a stored program, so that a damaged one gives an error and never a stray read or write.

These checks hold for every canvas: each step's arrays and views must have the shapes that its kernel is written for.
`memory` and `tables` check the rest, which depends on the canvas.
"""

from mqa_deploy.targets.cpu.compiler.program import (
    FLOATS,
    Affine,
    Array,
    Attend,
    Combine,
    Conv,
    Kernel,
    Mark,
    Normalise,
    PerChannel,
    Program,
)

WEIGHT_TYPES = {"uint8": "int8", "int16": "int16", "float32": "float32"}


class BadProgram(ValueError):
    pass


def require(holds: object, fault: str) -> None:
    if not holds:
        raise BadProgram(fault)


def check_program(program: Program, data: bytes) -> None:
    require(program.image.buffer < len(program.buffers), "the image has no buffer")
    require(all(one.format.dtype == "uint8" or not one.format.zero for one in program.buffers), "a zero point is stray")
    require(program.sizes.dtype == "int64", "its sizes are not whole numbers")
    written = {program.image.buffer, *(index for index, one in enumerate(program.buffers) if one.content)}
    for step in program.steps:
        require(written.issuperset(step.buffers_read()), f"{step.name} reads a buffer that nothing has written")
        for index in step.buffers_written():
            require(index < len(program.buffers), f"{step.name} writes to a buffer that does not exist")
            written.add(index)
        if isinstance(step, Kernel):
            _check_kernel(program, step, data)
    results = [*program.outputs.values(), *filter(None, [program.marks])]
    require(written.issuperset(tensor.buffer for tensor in results), "an output is never written")


def _check_kernel(program: Program, step: Kernel, data: bytes) -> None:
    def check_array(array: Array, dtype: str, *shape: int) -> None:
        require((array.dtype, array.shape) == (dtype, shape), f"{step.name} has weights of the wrong type or shape")
        array.read(data)

    formats = [program.buffers[view.buffer].format for view in step.inputs()]
    same_channels = [*step.stores, *(one.other for one in step.finish if isinstance(one, Combine))]
    for affine in (one for one in step.finish if isinstance(one, Affine)):
        check_array(affine.scale, "float32", step.channels)
        check_array(affine.bias, "float32", step.channels)
    if isinstance(step, Conv):
        require(len({(one.dtype, one.zero) for one in formats}) == 1, f"{step.name} mixes formats")
        inputs = sum(view.channels for view in step.sources)
        check_array(step.weights, WEIGHT_TYPES[formats[0].dtype], step.channels, *step.window.size, inputs)
    elif not isinstance(step, PerChannel):
        require(set(formats) == {FLOATS}, f"{step.name} does not read floats")
    elif step.weights:
        check_array(step.weights, "float32", *step.window.size, step.channels)
    if isinstance(step, PerChannel | Normalise):
        same_channels.append(step.source)
    if isinstance(step, Attend | Mark):
        require(not step.finish and not step.demand, f"{step.name} has operations that its kernel lacks")
    require(step.stores, f"{step.name} stores nothing")
    require(all(view.channels == step.channels for view in same_channels), f"{step.name} has the wrong channels")
