from mqa_deploy.core.manifest_json import read_record
from mqa_deploy.targets.tensorrt.engine_file import TensorRTRecord


def tensorrt_record(built):
    return read_record(TensorRTRecord, built.manifest.build.engine)
