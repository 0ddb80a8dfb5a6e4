"""Layers that passes take apart and put together again. Each may be several ONNX nodes."""
