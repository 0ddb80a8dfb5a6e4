"""Writing a lower precision into a graph: FP16, or INT8 from calibration images."""
