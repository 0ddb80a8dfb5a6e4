"""Engines for CPUs, built and run with OpenVINO."""
