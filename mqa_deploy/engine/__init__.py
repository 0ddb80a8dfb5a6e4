"""ONNX -> an engine for one target, checked against the ONNX. Never imports torch."""
