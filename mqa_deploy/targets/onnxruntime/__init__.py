"""ONNX files, run as they are by ONNX Runtime."""
