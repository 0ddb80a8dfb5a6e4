import zlib

from mqa_deploy.build import Built
from mqa_deploy.build.checks import outputs_of, require_match
from mqa_deploy.build.options import refuse_tensorrt_options
from mqa_deploy.core.files import write_files
from mqa_deploy.core.onnx_files import write_manifest


def check_options(options):
    refuse_tensorrt_options(options)


def build(request):
    graph, manifest = request.optimised_for("toy")
    manifest = manifest.with_build(target="toy", library="the toy library")
    error = require_match(outputs_of(graph), request.model, manifest, "fp32", "The toy engine")
    write_manifest(graph, manifest)
    write_files({request.output: zlib.compress(graph.SerializeToString())})
    return Built(request.output, manifest, was_run=True, error=error, details=["It is only a toy."])
