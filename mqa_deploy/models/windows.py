"""Cutting a feature map into windows, and putting it back. Free of branches, so one trace serves every size."""

from torch import Tensor
from torch.nn.functional import pad


def pad_to_windows(maps: Tensor, size: int) -> Tensor:
    """Zero-pad [B, C, H, W] at the bottom and right to a whole number of windows."""
    height, width = maps.shape[2:]
    right, bottom = -width % size, -height % size  # what each side lacks of a multiple of the size
    return pad(maps, (0, right, 0, bottom))


def partition(maps: Tensor, size: int) -> Tensor:
    """[B, C, H, W] -> [B * windows, size * size, C]."""
    batch, channels, height, width = maps.shape
    tiles = maps.reshape(batch, channels, height // size, size, width // size, size)
    return tiles.permute(0, 2, 4, 3, 5, 1).reshape(-1, size * size, channels)


def reassemble(windows: Tensor, size: int, height: int, width: int) -> Tensor:
    """[B * windows, size * size, C] -> [B, C, height, width]."""
    channels = windows.shape[-1]
    tiles = windows.reshape(-1, height // size, width // size, size, size, channels)
    return tiles.permute(0, 5, 1, 3, 2, 4).reshape(-1, channels, height, width)
