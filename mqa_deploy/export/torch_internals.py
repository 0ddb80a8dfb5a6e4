"""Everything that we take from PyTorch's private API, and every function of PyTorch's that we replace.

A new release of PyTorch can break this module without notice, so look here first after an upgrade.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from mqa_deploy.core.patching import replaced

_BINDINGS: Any = torch._C


class TracedValue:
    """A value in the graph that the tracer is recording. Each is the result of one operation."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def of(cls, tensor: Tensor) -> "TracedValue":
        """The value that stands for the tensor now. An in-place operation gives the tensor a new one."""
        return cls(_BINDINGS._get_value_trace(tensor))

    @property
    def id(self) -> int:
        return self._value.unique()

    @property
    def op(self) -> str:
        """The operation's name without its namespace, such as "mul_"."""
        return self._value.node().kind().partition("::")[2]

    @property
    def operands(self) -> list["TracedValue"]:
        return [TracedValue(operand) for operand in self._value.node().inputs()]

    @property
    def is_input(self) -> bool:
        """Whether it is the images, a parameter or a buffer."""
        return self.op == "Param"

    @property
    def is_boolean_tensor(self) -> bool:
        return self._value.isCompleteTensor() and self._value.type().scalarType() == "Bool"

    def results_as_first_operand(self) -> Iterator["TracedValue"]:
        """The results of the operations that were called on this value."""
        for use in self._value.uses():
            if use.offset == 0:
                yield from map(TracedValue, use.user.outputs())

    def is_from_current_line(self) -> bool:
        """Whether its operation has the same Python call stack as the one that was recorded last."""
        node = self._value.node()
        *_, latest = node.owningBlock().nodes()
        return node.sourceRange() == latest.sourceRange()


@contextmanager
def tracing_paused() -> Iterator[None]:
    """Inside, nothing is recorded, and sizes are plain numbers."""
    state = _BINDINGS._get_tracing_state()
    _BINDINGS._set_tracing_state(None)
    try:
        yield
    finally:
        _BINDINGS._set_tracing_state(state)


def write_count(tensor: Tensor) -> int:
    """Grows with each in-place operation on the tensor or on a view of it."""
    if tensor.is_inference():  # such tensors keep no count
        return 0
    return tensor._version


def reporting_hashes(report: Callable[[Tensor], None]) -> AbstractContextManager[None]:
    """Call `report` with each tensor that is hashed, which PyTorch does not tell a TorchFunctionMode."""
    original_hash = Tensor.__hash__

    def hash_and_report(tensor: Tensor) -> int:
        report(tensor)
        return original_hash(tensor)

    return replaced(Tensor, "__hash__", hash_and_report)


def replacing_unfold(unfold: Callable[..., Tensor]) -> AbstractContextManager[None]:
    return replaced(Tensor, "unfold", unfold)


def replacing_load(load: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace `torch.load`. The original stays within reach as `torch.serialization.load`."""
    return replaced(torch, "load", load)


class OperatorWatcher(TorchDispatchMode):
    """Inside this context, each low-level operator runs as usual and is then passed to `after_operator`."""

    def after_operator(self, operands: Any, result: Any, is_view: bool) -> None:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise PyTorch imports its compiler, which takes seconds

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.after_operator([args, kwargs], result, function.is_view)
        return result


def forward_hooks_of(layer: nn.Module) -> list[Any]:
    return [*layer._forward_hooks.values(), *layer._forward_pre_hooks.values()]


def keeps_running_statistics(layer: nn.Module) -> bool:
    """Whether it is a BatchNorm or an InstanceNorm of any kind."""
    return isinstance(layer, nn.modules.batchnorm._NormBase)


def saved_children(state: dict[str, Any]) -> dict[str, Any]:
    """The child layers in a layer's pickled attributes."""
    return state.get("_modules", {})


def saved_parameters(state: dict[str, Any]) -> dict[str, Any]:
    """The layer's own parameters in its pickled attributes."""
    return state.get("_parameters", {})
