"""ONNX -> ONNX rewrites, one to a file. Each has a `match` and a `rewrite`, which `editor.Pass` describes.

Each target lists the passes that it wants in its own passes.py.
"""
