"""Running a program one step at a time, to time its kernels or to look at the tensors between them."""

import math
import time

import numpy as np

from mqa_deploy.runtime.backends.base import LayerTime
from mqa_deploy.targets.cpu.compiler.program import ONE_PIXEL, Attend, Conv, Foreign, Kernel, Mark, PerChannel, Step
from mqa_deploy.targets.cpu.compiler.workspace import Execution


def _one_by_one(execution: Execution) -> list[range]:
    return [range(index, index + 1) for index in range(len(execution.plan.program.steps))]


def step_times(execution: Execution, runs: int, threshold: float, peak: float) -> list[LayerTime]:
    """On one core, since waking other threads would take longer than a small kernel does."""
    steps = execution.steps(threshold, None, _one_by_one(execution))
    seconds = np.zeros((runs, len(steps)))
    for run, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        steps[index]()
        seconds[run, index] = time.perf_counter() - start
    times = []
    for step, typical in zip(execution.plan.program.steps, np.median(seconds, axis=0).tolist(), strict=True):
        work = _multiply_adds(execution, step)
        times.append(LayerTime(step.name, kind_of(step), 1000 * typical, work / typical / peak if work else None))
    return times


def kind_of(step: Step) -> str:
    if isinstance(step, Foreign):
        return "OpenVINO"
    if isinstance(step, Conv):
        return f"convolution {step.weights.dtype.replace('float', 'fp')}" + (", on demand" if step.demand else "")
    if not isinstance(step, PerChannel):
        return {Attend: "attention", Mark: "threshold"}.get(type(step), "normalisation")
    if step.weights:
        return "depthwise convolution"
    if step.window != ONE_PIXEL:
        return "max pooling"
    return "pointwise" if len(step.finish) > 1 else "copy"


def _multiply_adds(execution: Execution, step: Step) -> int:
    """0 where there are none, or where they depend on the image."""
    number = execution.plan.memory.number
    if isinstance(step, Attend):
        runs = (*step.queries.first_features.axes[0], *step.queries.first_features.axes[1])
        scores = math.prod(number(size) for size, _ in (*runs, *step.keys.first_features.axes[1]))
        return scores * (step.key_width + step.value_width)
    if isinstance(step, Conv | PerChannel) and step.weights and not step.demand:
        return number(step.height) * number(step.width) * math.prod(step.weights.shape)
    return 0


def named_tensors(execution: Execution) -> dict[str, np.ndarray]:
    """Each is read straight after its step, since later ones reuse its memory."""
    memory, tensors = execution.plan.memory, {}
    runs = execution.steps(-np.inf, None, _one_by_one(execution))
    for step, run in zip(execution.plan.program.steps, runs, strict=True):
        run()
        if isinstance(step, Kernel) and step.result_name:
            view = step.stores[0]
            format, width = memory.format(view.buffer), memory.number(view.width)
            offset = memory.offsets[view.buffer] + memory.number(view.start) * format.itemsize
            shape = 1, view.channels, memory.number(view.height), width
            strides = [format.itemsize * stride for stride in (0, 1, width * view.pitch, view.pitch)]
            stored = np.ndarray(shape, format.dtype, execution.block, offset, strides)
            tensors[step.result_name] = (stored.astype(np.float32) - format.zero) * format.scale
    return tensors
