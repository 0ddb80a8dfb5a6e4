"""Finding the tensors in a call's arguments, and the memory that they share."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def tensors_in(item: Any) -> Iterator[Tensor]:
    """Looks inside lists, tuples and dictionaries."""
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, dict):
        yield from tensors_in(list(item.values()))
    elif isinstance(item, list | tuple):
        for part in item:
            yield from tensors_in(part)


def memory_of(tensor: Tensor) -> Any:
    """A key that a tensor shares with all of its views."""
    if tensor.layout != torch.strided:
        return Tensor  # sparse tensors have no single block of memory, so all of them share one key
    return tensor.untyped_storage()
