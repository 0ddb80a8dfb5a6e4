"""Swin-style multi-head attention inside windows, with a learned relative position bias."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from mqa_deploy.models.windows import pad_to_windows, partition, reassemble

# Swin's value: it silences a key, and stays far inside FP16's range.
MASKED = -100.0
TABLE = "relative_position_bias_table"
INDEX = "relative_position_index"


class WindowAttention(nn.Module):
    """[B, dim, H, W] -> the same. The map is zero-padded first, so padded tokens carry the biases and are attended to.

    `shift` moves the window grid by half a window: the padded map is rolled, and what wraps around is masked.
    With `residual`, the block is a branch beside its input, and starts at zero so that it changes nothing.
    """

    relative_position_index: Tensor

    def __init__(
        self,
        dim: int,
        window_size: int = 7,
        num_heads: int = 8,
        qkv_bias: bool = True,
        attn_drop: float = 0,
        proj_drop: float = 0,
        *,
        shift: bool = False,
        residual: bool = False,
    ) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise ValueError(f"WindowAttention got {num_heads} heads for {dim} channels; expected a divisor of {dim}")
        self.dim = dim
        self.num_heads = num_heads
        self.shift = shift
        self.residual = residual
        self.scale = (dim // num_heads) ** -0.5
        self.qkv = nn.Linear(dim, 3 * dim, qkv_bias)
        self.proj = nn.Linear(dim, dim)
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj_drop = nn.Dropout(proj_drop)
        for projection in (self.qkv, self.proj):
            nn.init.normal_(projection.weight, std=0.02)
            if projection.bias is not None:
                nn.init.zeros_(projection.bias)
        if residual:
            nn.init.zeros_(self.proj.weight)
        self.set_window(window_size)

    @property
    def window(self) -> int:
        return self.window_size

    def set_window(self, size: int) -> None:
        """Gives the block a freshly initialised bias table: a new Parameter, which an optimiser must be told of."""
        if size < 1:
            raise ValueError(f"WindowAttention got window_size={size}; expected 1 or more")
        self.window_size = size
        table = _initialised(torch.empty((2 * size - 1) ** 2, self.num_heads))
        self.relative_position_bias_table = nn.Parameter(table.to(self.qkv.weight))
        self.register_buffer(INDEX, _table_rows(size).to(self.qkv.weight.device))

    def forward(self, x: Tensor) -> Tensor:
        size = self.window_size
        tokens = size**2
        shift = size // 2 if self.shift else 0
        padded = pad_to_windows(x, size)
        height, width = padded.shape[2:]
        if shift:
            padded = padded.roll((-shift, -shift), (2, 3))
        packed = self.qkv(partition(padded, size)).reshape(-1, tokens, 3, self.num_heads, self.dim // self.num_heads)
        queries, keys, values = packed.permute(2, 0, 3, 1, 4).unbind()  # each [windows, heads, tokens, head width]
        bias = self.relative_position_bias_table[self.relative_position_index].permute(2, 0, 1)
        scores = (queries * self.scale) @ keys.transpose(2, 3) + bias
        if shift:
            by_image = scores.reshape(x.shape[0], -1, self.num_heads, tokens, tokens)
            scores = (by_image + self._mask(height, width, shift, scores)).flatten(0, 1)
        attended = (self.attn_drop(scores.softmax(-1)) @ values).transpose(1, 2).reshape(-1, tokens, self.dim)
        maps = reassemble(self.proj_drop(self.proj(attended)), size, height, width)
        if shift:
            maps = maps.roll((shift, shift), (2, 3))
        out = maps[:, :, : x.shape[2], : x.shape[3]]
        return x + out if self.residual else out

    def _mask(self, height: int, width: int, shift: int, like: Tensor) -> Tensor:
        """[windows, 1, tokens, tokens]: tokens that wrapped around may not meet those that did not."""
        row_wrapped = torch.arange(height, device=like.device) >= height - shift
        column_wrapped = torch.arange(width, device=like.device) >= width - shift
        # Each position gets a number from 0 to 3, which says along which axes it wrapped.
        regions = 2 * row_wrapped.to(like)[:, None] + column_wrapped.to(like)
        token_regions = partition(regions[None, None], self.window_size)
        are_apart = token_regions != token_regions.transpose(1, 2)
        return (are_apart.to(like) * MASKED)[:, None]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Ultralytics drops a table of another size before this point; plain PyTorch would fail on it."""
        table, own = state_dict.get(prefix + TABLE), self.relative_position_bias_table
        if f"{prefix}qkv.weight" in state_dict and (table is None or table.shape != own.shape):
            warnings.warn(
                f"The saved {prefix}{TABLE} is not for window {self.window_size}, so it is initialised afresh.",
                stacklevel=1,
            )
            fresh = _initialised(torch.empty_like(own))
            state_dict.update({prefix + TABLE: fresh, prefix + INDEX: self.relative_position_index})
        super()._load_from_state_dict(state_dict, prefix, *args)


def _initialised(table: Tensor) -> Tensor:
    return nn.init.trunc_normal_(table, std=0.02, a=-0.04, b=0.04)


def _table_rows(size: int) -> Tensor:
    """[tokens, tokens]: for each pair of a window's tokens, the row of the bias table that their offset selects."""
    rows, columns = torch.cartesian_prod(torch.arange(size), torch.arange(size)).T
    # An offset runs from 1 - size to size - 1, and is moved here to start at 0.
    row_offsets = rows[:, None] - rows + size - 1
    column_offsets = columns[:, None] - columns + size - 1
    return row_offsets * (2 * size - 1) + column_offsets
