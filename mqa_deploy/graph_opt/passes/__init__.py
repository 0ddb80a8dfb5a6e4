"""ONNX -> ONNX rewrites, one to a file. targets.py says which of them each target gets."""
