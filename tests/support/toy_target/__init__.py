"""A whole target, as small as one can be. Its "engine" is the optimised ONNX graph, compressed."""
