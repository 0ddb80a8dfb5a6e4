"""Multi-query attention inside non-overlapping windows."""

from typing import Literal

from torch import Tensor, nn

from mqa_deploy.models.windows import pad_to_windows, partition, reassemble

Merge = Literal["intended", "scrambled"]


class MobileMQA(nn.Module):
    """[B, inc, H, W] -> [B, ouc, H, W], with one query per head and one key and value shared by all heads.

    The map is zero-padded before the projections, so padded tokens carry the biases and are attended to.

    `merge="scrambled"` reproduces a widely copied listing that reads each window's [tokens, channels] result as
    [channels, tokens]. Weights trained with one merge give wrong answers with the other.

    With `residual`, the block is a branch beside its input, and starts at zero so that it changes nothing.
    """

    def __init__(
        self,
        inc: int,
        ouc: int,
        num_heads: int = 4,
        win_size: int = 7,
        qkv_bias: bool = True,
        *,
        merge: Merge = "intended",
        dw_kernel: int = 3,
        residual: bool = False,
    ) -> None:
        super().__init__()
        self.inner_dim = max(inc // 2, 16 * num_heads)
        if not 0 < num_heads <= inc or self.inner_dim % num_heads:
            raise ValueError(
                f"MobileMQA got {num_heads} heads for {inc} input channels; "
                f"choose a head count of at most {inc} that divides its inner width, {self.inner_dim}"
            )
        if win_size < 1:
            raise ValueError(f"MobileMQA got win_size={win_size}; expected 1 or more")
        if merge not in ("intended", "scrambled"):
            raise ValueError(f"MobileMQA got merge={merge!r}; expected 'intended' or 'scrambled'")
        if dw_kernel < 1 or dw_kernel % 2 == 0:
            raise ValueError(f"MobileMQA got dw_kernel={dw_kernel}; expected an odd size, such as 3, 5 or 7")
        if residual and inc != ouc:
            raise ValueError(f"MobileMQA got {inc} channels in and {ouc} out; a residual needs them equal")
        self.num_heads = num_heads
        self.win_size = win_size
        self.merge = merge
        self.residual = residual
        self.head_dim = self.inner_dim // num_heads
        self.scale = self.head_dim**-0.5
        self.q = nn.Conv2d(inc, self.inner_dim, 1, bias=qkv_bias)
        self.k = nn.Conv2d(inc, self.head_dim, 1, bias=qkv_bias)
        self.v = nn.Conv2d(inc, self.head_dim, 1, bias=qkv_bias)
        self.v_dw = nn.Conv2d(
            self.head_dim, self.head_dim, dw_kernel, padding=dw_kernel // 2, groups=self.head_dim, bias=qkv_bias
        )
        self.proj = nn.Conv2d(self.inner_dim, ouc, 1, bias=qkv_bias)
        self.act = nn.GELU()
        for projection in (self.q, self.k, self.v, self.proj):
            nn.init.normal_(projection.weight, std=0.02)
            if projection.bias is not None:
                nn.init.zeros_(projection.bias)
        if residual:
            nn.init.zeros_(self.proj.weight)

    @property
    def window(self) -> int:
        return self.win_size

    def set_window(self, size: int) -> None:
        self.win_size = size

    def forward(self, x: Tensor) -> Tensor:
        size = self.win_size
        tokens = size**2
        padded = pad_to_windows(x, size)
        # Heads share keys and values, so each head's query is one more row of the same attention.
        queries = partition(self.q(padded), size).reshape(-1, tokens * self.num_heads, self.head_dim)
        keys = partition(self.k(padded), size)
        values = partition(self.v_dw(self.v(padded)), size)
        attended = (queries @ keys.transpose(1, 2) * self.scale).softmax(-1) @ values
        if self.merge == "scrambled":
            windows = attended.reshape(-1, self.inner_dim, tokens).transpose(1, 2)
        else:
            windows = attended.reshape(-1, tokens, self.inner_dim)
        maps = reassemble(windows, size, padded.shape[2], padded.shape[3])
        out = self.act(self.proj(maps[:, :, : x.shape[2], : x.shape[3]]))
        return x + out if self.residual else out
