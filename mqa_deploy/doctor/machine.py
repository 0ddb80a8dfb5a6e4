"""The facts about a machine that a bug report needs. None of them names its user or its folders."""

import os
import platform
from contextlib import suppress
from importlib import metadata

from mqa_deploy import __version__
from mqa_deploy.core.cores import usable_cores
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.extras import JETSON_RELEASE
from mqa_deploy.runtime.backends.cuda.driver import call, find_gpu

PACKAGES = ("numpy", "cuda-bindings", "polygraphy", "onnx", "onnxruntime", "onnxruntime-gpu", "openvino")


def describe_machine() -> dict[str, str]:
    facts = {
        "mqa-deploy": __version__,
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "CPU cores": f"{usable_cores()} usable of {os.cpu_count()}",
    }
    with suppress(OSError):
        facts["Jetson Linux"] = JETSON_RELEASE.read_text().partition("\n")[0].strip("# ")
    with suppress(DeployError):
        if find_gpu()[0]:
            major, minor = divmod(int(call("cuDriverGetVersion")) // 10, 100)
            facts["CUDA driver"] = f"{major}.{minor}"
    versions = []
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return {**facts, "Packages": ", ".join(versions)}
