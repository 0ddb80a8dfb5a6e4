"""Engines for NVIDIA GPUs, built and run with TensorRT or TensorRT-RTX."""
