"""Window attention as different people write it. All take and return NCHW maps."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn


def padded(x, window):
    return F.pad(x, (0, -x.shape[3] % window[1], 0, -x.shape[2] % window[0]))


def cut(x, window, style):
    """[B, C, H, W] -> [B * windows, tokens, C]."""
    b, c, h, w = x.shape
    wh, ww = window
    if style == "nchw":
        return x.view(b, c, h // wh, wh, w // ww, ww).permute(0, 2, 4, 1, 3, 5).reshape(-1, c, wh * ww).transpose(1, 2)
    if style == "nhwc":
        tiles = x.permute(0, 2, 3, 1).reshape(b, h // wh, wh, w // ww, ww, c)
        return tiles.permute(0, 1, 3, 2, 4, 5).reshape(-1, wh * ww, c)
    if style == "transpose":
        return x.permute(0, 2, 3, 1).reshape(-1, wh, w // ww, ww * c).transpose(1, 2).reshape(-1, wh * ww, c)
    if style == "einops":
        return rearrange(x, "b c (y i) (x j) -> (b y x) (i j) c", i=wh, j=ww)
    if style == "unfold":
        return x.unfold(2, wh, wh).unfold(3, ww, ww).permute(0, 2, 3, 4, 5, 1).reshape(-1, wh * ww, c)
    assert style == "grid"  # a look-alike: the two factors swapped
    return x.view(b, c, wh, h // wh, ww, w // ww).permute(0, 3, 5, 2, 4, 1).reshape(-1, wh * ww, c)


def join(tokens, window, h, w, style):
    """The reverse of `cut`."""
    wh, ww = window
    c = tokens.shape[-1]
    tiles = tokens.reshape(-1, h // wh, w // ww, wh, ww, c)
    order = (0, 5, 3, 1, 4, 2) if style == "grid" else (0, 5, 1, 3, 2, 4)
    return tiles.permute(order).reshape(-1, c, h, w)


def attend(q, k, v, style, bias=None):
    """[windows, heads, tokens, width]; K and V may have one head."""
    scale = int(q.shape[-1]) ** -0.5
    if style == "sdpa":
        return F.scaled_dot_product_attention(q, k.expand_as(q), v.expand_as(q), bias)
    if style == "expanded":
        k, v = k.expand_as(q), v.expand_as(q)
    if style == "repeated":
        k, v = (t.repeat(1, int(q.shape[1]) // int(t.shape[1]), 1, 1) for t in (k, v))
    if style == "einsum" and k.shape[1] == 1:
        return torch.einsum("bhij,bjd->bhid", (torch.einsum("bhid,bjd->bhij", q, k[:, 0]) * scale).softmax(-1), v[:, 0])
    if style == "einsum":
        scores = torch.einsum("...id,...jd->...ij", q, k) / scale**-1
    elif style == "scale_on_q":
        scores = (q * scale) @ k.transpose(-2, -1)
    elif style == "transposed":
        weights = (k @ q.transpose(-2, -1) * scale + (0 if bias is None else bias.transpose(-2, -1))).softmax(-2)
        return (v.transpose(-2, -1) @ weights).transpose(-2, -1)
    else:
        scores = q @ k.transpose(-2, -1) * scale
    return (scores if bias is None else scores + bias).softmax(-1) @ v


class MultiQuery(nn.Module):
    def __init__(
        self, channels=32, window=(4, 4), partition="nchw", attention="matmul", scrambled=False, heads=2, pads=True
    ):
        super().__init__()
        self.window = window
        self.partition = partition
        self.attention = attention
        self.scrambled = scrambled
        self.heads = heads
        self.pads = pads
        self.q, self.k, self.v = (nn.Conv2d(channels, width, 1) for width in (16 * heads, 16, 16))
        self.v_dw = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.proj = nn.Conv2d(16 * heads, channels, 1)

    def forward(self, x):
        full = padded(x, self.window) if self.pads else x
        tokens = self.window[0] * self.window[1]
        q, k, v = (cut(t, self.window, self.partition) for t in (self.q(full), self.k(full), self.v_dw(self.v(full))))
        q = q.reshape(-1, tokens, self.heads, 16).transpose(1, 2)
        out = attend(q, k[:, None], v[:, None], self.attention).transpose(1, 2)
        if self.scrambled:
            out = out.reshape(-1, 16 * self.heads, tokens).transpose(1, 2)
        maps = join(out.reshape(-1, tokens, 16 * self.heads), self.window, *full.shape[2:], self.partition)
        return F.gelu(self.proj(maps[:, :, : x.shape[2], : x.shape[3]]))


class Swin(nn.Module):
    def __init__(
        self, channels=32, window=(4, 4), partition="nhwc", attention="scale_on_q", shift=0, mask=-100.0, **options
    ):
        super().__init__()
        self.window = window
        self.partition = partition
        self.attention = attention
        self.shift = shift
        self.mask = mask
        self.roll_first = options.get("roll_first", False)
        self.norm = nn.LayerNorm(channels) if options.get("norm") else nn.Identity()
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)
        self.heads = 2
        self.table = nn.Parameter(torch.zeros((2 * window[0] - 1) * (2 * window[1] - 1), self.heads))
        y, x = torch.cartesian_prod(torch.arange(window[0]), torch.arange(window[1])).T
        index = (y[:, None] - y + window[0] - 1) * (2 * window[1] - 1) + x[:, None] - x + window[1] - 1
        self.register_buffer("index", index)

    def rebuild_mask(self, h, w):
        regions = torch.zeros(1, 1, h, w)
        count = 0
        for rows in (slice(0, -self.window[0]), slice(-self.window[0], -self.shift), slice(-self.shift, None)):
            for columns in (slice(0, -self.window[1]), slice(-self.window[1], -self.shift), slice(-self.shift, None)):
                regions[:, :, rows, columns] = count
                count += 1
        regions = cut(regions, self.window, "nchw")
        difference = regions - regions.transpose(1, 2)
        return difference.masked_fill(difference != 0, self.mask)

    def forward(self, x):
        def roll(t, by):
            return t.roll((by, by), (2, 3)) if by else t

        tokens = self.window[0] * self.window[1]
        channels = int(x.shape[1])
        full = (
            padded(roll(x, -self.shift), self.window) if self.roll_first else roll(padded(x, self.window), -self.shift)
        )
        packed = self.qkv(self.norm(cut(full, self.window, self.partition)))
        q, k, v = packed.reshape(-1, tokens, 3, self.heads, channels // self.heads).permute(2, 0, 3, 1, 4)
        bias = self.table[self.index].permute(2, 0, 1)[None]
        if self.shift:
            scores = q @ k.transpose(-2, -1) * (channels // self.heads) ** -0.5 + bias
            by_image = scores.view(x.shape[0], -1, self.heads, tokens, tokens)
            scores = by_image + self.rebuild_mask(*full.shape[2:])[None, :, None]
            out = scores.view(-1, self.heads, tokens, tokens).softmax(-1) @ v
        else:
            out = attend(q, k, v, self.attention, bias)
        out = self.proj(out.transpose(1, 2).reshape(-1, tokens, channels))
        maps = join(out, self.window, *full.shape[2:], self.partition)
        if self.roll_first:
            return roll(maps[:, :, : x.shape[2], : x.shape[3]], self.shift)
        return roll(maps, self.shift)[:, :, : x.shape[2], : x.shape[3]]


class Overlapping(nn.Module):
    """A look-alike: each pixel attends to its own 3x3 neighbourhood."""

    def __init__(self, channels=32):
        super().__init__()
        self.q, self.kv = nn.Conv2d(channels, channels, 1), nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        b, c, h, w = x.shape
        around = F.unfold(self.kv(x), 3, padding=1).view(b, c, 9, h * w).permute(0, 3, 2, 1)
        q = self.q(x).flatten(2).transpose(1, 2)[:, :, None]
        return ((q @ around.transpose(2, 3)).softmax(-1) @ around)[:, :, 0].transpose(1, 2).reshape(b, c, h, w)


def between_convs(block, channels=32):
    """As it stands in a network."""
    before, after = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
    return nn.Sequential(before, nn.SiLU(), block, after)
