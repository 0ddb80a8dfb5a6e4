import zlib

import onnx

from mqa_deploy.core import onnx_files


def read_graph(path):
    return zlib.decompress(path.read_bytes())


def read_manifest(path):
    return onnx_files.read_manifest(onnx.load_from_string(read_graph(path)))
