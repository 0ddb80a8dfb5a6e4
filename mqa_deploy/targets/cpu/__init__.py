"""Engines for CPUs, which run on generated kernels or on OpenVINO."""
