"""Following one forward pass: which weights it reads, and which layers its outputs depend on."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mqa_deploy.export.tensors import memory_of, tensors_in
from mqa_deploy.export.torch_internals import OperatorWatcher

IMAGES = "the images"


class Flow(NamedTuple):
    used: set[str]
    """Weights, by name."""
    ran: set[str]
    """Layers, by name."""
    reach_output: set[str]
    """The layers and weights that an output depends on."""


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """What training learns: parameters, and a norm's running statistics. Other buffers are often only caches."""
    statistics = {name: one for name, one in model.named_buffers() if name.endswith(("running_mean", "running_var"))}
    weights: dict[str, Tensor] = {**dict(model.named_parameters()), **statistics}
    return {name: weight for name, weight in weights.items() if weight.numel()}


def follow_weights(model: nn.Module, images: Tensor) -> Flow:
    weights = weights_of(model)
    follower = _Follower({**weights, IMAGES: images})
    with ExitStack() as hooks, torch.no_grad():
        for name, layer in model.named_modules():
            hooks.enter_context(layer.register_forward_pre_hook(partial(follower.enter, name)))
            hooks.enter_context(layer.register_forward_hook(follower.leave))
        with follower:
            outputs = model(images)
    # Where the image picks among weights, as a router does among experts, one pass cannot show that any is unused.
    choosable = {name for name in weights if name.startswith(tuple(follower.choosing_layers))}
    read = follower.names(follower.read) & set(weights)
    reach_output = follower.names(follower.sources_of(outputs) | follower.became_numbers)
    return Flow(read | choosable, follower.ran, reach_output)


class _Follower(OperatorWatcher):
    """Keeps, for each block of memory, its sources: the weights and layers that went into it.

    A set of sources is one integer with a bit for each, which keeps the many unions cheap. Memory is followed and not
    tensors, so that a write through a view counts for the whole.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._bits: dict[str, int] = {}
        self._sources: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._running: list[str] = []
        self.read = 0
        """The sources that any operator has read."""
        self.became_numbers = 0
        """The sources of Python numbers, which we cannot follow further and so count as reaching an output."""
        self.ran: set[str] = set()
        self.choosing_layers: set[str] = set()
        """The layers that turn the image into a Python value, each name with a final dot."""
        for name, tensor in tensors.items():
            self._mark(tensor, self._bit(name))

    def after_operator(self, operands: Any, result: Any, is_view: bool) -> None:
        sources = self.sources_of(operands)
        self.read |= sources
        if isinstance(result, bool | int | float):
            self.became_numbers |= sources
            if sources & self._bit(IMAGES):
                self.choosing_layers.add(f"{self._running[-1]}.")
        elif not is_view:
            self.ran.update(self._running)
            for tensor in tensors_in(result):
                self._mark(tensor, sources | self._bit(self._running[-1]))

    def enter(self, name: str, *_: Any) -> None:
        self._running.append(name)

    def leave(self, *_: Any) -> None:
        self._running.pop()

    def sources_of(self, item: Any) -> int:
        sources = 0
        for tensor in tensors_in(item):
            sources |= self._sources.get(memory_of(tensor), 0)
        return sources

    def names(self, sources: int) -> set[str]:
        return {name for name, bit in self._bits.items() if sources & bit}

    def _bit(self, name: str) -> int:
        """Each new name gets the next free bit."""
        return self._bits.setdefault(name, 1 << len(self._bits))

    def _mark(self, tensor: Tensor, sources: int) -> None:
        self._sources[memory_of(tensor)] = self.sources_of(tensor) | sources
