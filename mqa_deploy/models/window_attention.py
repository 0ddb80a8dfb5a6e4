"""Swin-style multi-head attention inside windows, with a learned relative position bias."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from mqa_deploy.models.windows import pad_to_windows, partition, reassemble

# Swin's value: it silences a key, and stays far inside FP16's range.
MASKED = -100.0
TABLE, INDEX = "relative_position_bias_table", "relative_position_index"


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
        self.dim, self.num_heads, self.shift, self.residual = dim, num_heads, shift, residual
        self.scale = (dim // num_heads) ** -0.5
        self.qkv, self.proj = nn.Linear(dim, 3 * dim, qkv_bias), nn.Linear(dim, dim)
        self.attn_drop, self.proj_drop = nn.Dropout(attn_drop), nn.Dropout(proj_drop)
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
        table = nn.init.trunc_normal_(torch.empty((2 * size - 1) ** 2, self.num_heads), std=0.02, a=-0.04, b=0.04)
        self.relative_position_bias_table = nn.Parameter(table.to(self.qkv.weight))
        rows, columns = torch.cartesian_prod(torch.arange(size), torch.arange(size)).T
        index = (rows[:, None] - rows + size - 1) * (2 * size - 1) + columns[:, None] - columns + size - 1
        self.register_buffer(INDEX, index.to(self.qkv.weight.device))

    def forward(self, x: Tensor) -> Tensor:
        size, tokens, shift = self.window_size, self.window_size**2, self.window_size // 2 * self.shift
        padded = pad_to_windows(x, size)
        height, width = padded.shape[2:]
        windows = partition(padded.roll((-shift, -shift), (2, 3)) if shift else padded, size)
        packed = self.qkv(windows).reshape(-1, tokens, 3, self.num_heads, self.dim // self.num_heads)
        queries, keys, values = packed.permute(2, 0, 3, 1, 4).unbind()
        bias = self.relative_position_bias_table[self.relative_position_index].permute(2, 0, 1)
        scores = (queries * self.scale) @ keys.transpose(2, 3) + bias
        if shift:
            by_image = scores.reshape(x.shape[0], -1, self.num_heads, tokens, tokens)
            scores = (by_image + self._mask(height, width, shift, scores)).flatten(0, 1)
        attended = (self.attn_drop(scores.softmax(-1)) @ values).transpose(1, 2).reshape(-1, tokens, self.dim)
        maps = reassemble(self.proj_drop(self.proj(attended)), size, height, width)
        out = (maps.roll((shift, shift), (2, 3)) if shift else maps)[:, :, : x.shape[2], : x.shape[3]]
        return x + out if self.residual else out

    def _mask(self, height: int, width: int, shift: int, like: Tensor) -> Tensor:
        """[windows, 1, tokens, tokens]: tokens that wrapped around may not meet those that did not."""
        wrapped_row, wrapped_column = (
            torch.arange(side, device=like.device) >= side - shift for side in (height, width)
        )
        region = partition((2 * wrapped_row.to(like)[:, None] + wrapped_column.to(like))[None, None], self.window_size)
        return ((region != region.transpose(1, 2)).to(like) * MASKED)[:, None]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Ultralytics drops a table of another size before this point; plain PyTorch would fail on it."""
        table, own = state_dict.get(prefix + TABLE), self.relative_position_bias_table
        if f"{prefix}qkv.weight" in state_dict and (table is None or table.shape != own.shape):
            warnings.warn(
                f"The saved {prefix}{TABLE} is not for window {self.window_size}, so it is initialised afresh.",
                stacklevel=1,
            )
            fresh = nn.init.trunc_normal_(torch.empty_like(own), std=0.02, a=-0.04, b=0.04)
            state_dict.update({prefix + TABLE: fresh, prefix + INDEX: self.relative_position_index})
        super()._load_from_state_dict(state_dict, prefix, *args)
