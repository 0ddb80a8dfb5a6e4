"""Finding in-place writes that the ONNX exporter loses.

In PyTorch, a write to a tensor also changes every view of the same memory. ONNX has no shared memory, and the exporter
updates only the tensor that was written, with one exception: in `y[:, :32].mul_(2)`, where the indexing and the write
are on one line, it updates `y` too. Every other view keeps its old content in the graph. We call such a view stale,
and the write is lost if the model reads a stale view afterwards.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mqa_deploy.export.origins import Origin, Origins
from mqa_deploy.export.source_lines import SourceLine, calling_line
from mqa_deploy.export.tensors import memory_of, tensors_in
from mqa_deploy.export.torch_internals import TracedValue, tracing_paused, write_count

# PyTorch counts these as writes, but they leave the memory as it is.
CHANGES_SHAPE_ONLY = {"squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_", "detach_"}
READS_NO_CONTENT = {"size", "dim", "numel", "stride", "is_contiguous", "__len__", "shape", "ndim", "dtype", "device"}


class StaleView(NamedTuple):
    tensor: Tensor
    """Kept alive here, so that no other tensor gets its id."""
    written_at: SourceLine


class LostWrites(TorchFunctionMode):
    """While a model is traced inside this context, collects the lines whose writes the graph will not have."""

    def __init__(self, origins: Origins) -> None:
        super().__init__()
        self._origins = origins
        self._views_by_memory: WeakKeyDictionary[Any, WeakValueDictionary[int, Tensor]] = WeakKeyDictionary()
        self._stale: dict[int, StaleView] = {}
        self.lines: list[SourceLine] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(function)
        kwargs = kwargs or {}
        operands = list(tensors_in([args, kwargs]))
        if name in READS_NO_CONTENT or not operands:
            return function(*args, **kwargs)
        self._note_reads(operands)
        target = next(tensors_in(kwargs.get("out")), operands[0])
        value_before, count_before = TracedValue.of(target), write_count(target)

        result = function(*args, **kwargs)

        if name == "data" and len(operands) == 2:  # `y.data = other`, which the tracer does not record at all
            self._mark_stale(target, new_content=operands[1])
        elif write_count(target) != count_before and name not in CHANGES_SHAPE_ONLY:
            updated = value_before if "out" in kwargs else _indexed_on_this_line(value_before)
            index = args[1] if name == "__setitem__" else ...
            self._note_write(target, index, updated)
        self._remember(list(tensors_in(result)))
        return result

    def _note_reads(self, tensors: list[Tensor]) -> None:
        self._remember(tensors)
        for tensor in tensors:
            if id(tensor) in self._stale:
                self.lines.append(self._stale[id(tensor)].written_at)

    def _remember(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            views = self._views_by_memory.setdefault(memory_of(tensor), WeakValueDictionary())
            views[id(tensor)] = tensor

    def _note_write(self, target: Tensor, index: Any, updated: TracedValue) -> None:
        """`target[index]` was written. The graph will know this of `target` and `updated`, and of no other view."""
        for view in list(self._views_by_memory.get(memory_of(target), {}).values()):
            is_updated = view is target or TracedValue.of(view).id == updated.id
            if not is_updated and _overlaps(view, target, index):
                self._mark_stale(view, new_content=target)

    def _mark_stale(self, tensor: Tensor, new_content: Tensor) -> None:
        # Weights are stored after the trace has run, so a write such as `weight.data *= mask` is in the file.
        if TracedValue.of(tensor).is_input and self._origins.of(new_content) is Origin.CONSTANTS:
            return
        self._stale.setdefault(id(tensor), StaleView(tensor, calling_line()))


def _name_of(function: Any) -> str:
    """For reading or setting a property, such as `x.shape`, this is the property's name."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", name)
    return name


def _indexed_on_this_line(value: TracedValue) -> TracedValue:
    """For the value of `y[:, :32]`, that of `y`, if the running line did the indexing. Otherwise the value itself."""
    while value.op in ("slice", "select") and value.is_from_current_line():
        value = value.operands[0]
    return value


def _overlaps(view: Tensor, target: Tensor, index: Any) -> bool:
    """Whether `view` and `target[index]` have an element in common. The two halves from `chunk` have none."""
    if view.layout != torch.strided or view.dtype != target.dtype:
        return True
    with tracing_paused():
        elements = memory_of(target).nbytes() // target.element_size()
        is_written = torch.zeros(elements, dtype=torch.bool)
        is_written.as_strided(target.shape, target.stride(), target.storage_offset())[index] = True
        return bool(is_written.as_strided(view.shape, view.stride(), view.storage_offset()).any())
