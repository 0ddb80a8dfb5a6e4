"""What the generated code and the plan must agree on."""

# Kernels work through a row in spans of this many pixels, so that a span's sums stay in the first-level cache.
SPAN = 20
# An attention works on this many queries at a time. Its tables of tokens are padded by as many.
QUERY_BLOCK = 16
# The table entry for a row or column that lies outside its map. Kernels raise any sum that includes it to the
# address of a blank pixel, and blank pixels lie ahead of all buffers.
OUTSIDE = -(1 << 60)
# The memory starts with one float: the logit that an anchor must reach to be marked.
THRESHOLD_OFFSET = 0
# Kernels read whole groups of four bytes, so up to three past a pixel's last channel.
OVERREAD = 3
CACHE_LINE = 64


def aligned(size: int) -> int:
    return size + -size % CACHE_LINE
