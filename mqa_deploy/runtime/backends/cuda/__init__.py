"""Everything around a network on an NVIDIA GPU. It knows nothing of TensorRT."""
