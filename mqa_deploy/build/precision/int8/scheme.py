"""The rules of INT8 that differ between targets. Each target states its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scheme:
    signed_activations: bool
    """Whether activations are int8 with a zero point of 0, rather than uint8 with any zero point."""
    carries_integers: bool
    """Whether the backend keeps a tensor in integers through Concat, pooling and reshapes by itself."""
    quantises_image: bool
    """Whether the first convolution reads the pixels as integers."""
    quantises_grouped_convs: bool
    weight_bits: int = 8
    """7 for a CPU that adds products in 16 bits. That limits sums of weights, and leaves each one about 7 bits."""
