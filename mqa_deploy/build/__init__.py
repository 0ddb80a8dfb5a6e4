"""`build-engine` and `quantize` as functions: from a model file to an engine file."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mqa_deploy import __version__
from mqa_deploy.build.options import TensorRTOptions
from mqa_deploy.build.report import Built
from mqa_deploy.build.request import Request
from mqa_deploy.build.source import as_onnx
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike, check_output
from mqa_deploy.core.onnx_files import save_onnx as write_onnx
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.datasets import Dataset, load_dataset, load_val_split
from mqa_deploy.runtime.artefacts import check_suffix, sidecar_of
from mqa_deploy.targets.tensorrt.graph import graph_for_tensorrt

__all__ = ["Built", "TensorRTOptions", "build_engine", "quantize"]

SUFFIXES = {"tensorrt": ".engine", "cpu": ".cpu"}


def build_engine(
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    target: str = "tensorrt",
    precision: str | None = None,
    data: PathLike | None = None,
    max_drop: float = 1.0,
    bits: int | None = None,
    tensorrt: TensorRTOptions | None = None,
    code: Sequence[PathLike] = (),
    optimize: bool = True,
    save_onnx: PathLike | None = None,
    progress: Progress = silent,
) -> Built:
    """`model` is an .onnx or a checkpoint; by default the only .onnx in the working folder."""
    options = tensorrt or TensorRTOptions()
    if target not in SUFFIXES:
        raise DeployError(f"Got the target {target!r}; expected 'tensorrt' or 'cpu'.")
    if precision not in (None, "fp32", "fp16", "int8"):
        raise DeployError(f"Got the precision {precision!r}; expected 'fp32', 'fp16' or 'int8'.")
    if target == "cpu" and options != TensorRTOptions():
        raise DeployError("--sm, --profile, --workspace, --timing-cache and --dla are for TensorRT, not --target cpu.")
    source = _only_onnx_here() if model is None else Path(model).expanduser()
    path = Path(output).expanduser() if output else source.with_suffix(SUFFIXES[target])
    graph_path = Path(save_onnx).expanduser() if save_onnx else None
    taken = [source, *map(Path, code), *([Path(data)] if data else [])]
    for written in filter(None, (path, sidecar_of(path), graph_path, options.timing_cache)):
        check_output(written, *taken)
        taken.append(written)
    check_suffix(path, "cpu" if target == "cpu" else "tensorrt")
    request = _request(source, path, precision, data, max_drop, bits, code, progress)
    request = replace(request, optimize=optimize, save_onnx=graph_path)
    # Each target's libraries are imported only when it is asked for.
    if target == "tensorrt":
        from mqa_deploy.targets.tensorrt.build import build_for_tensorrt

        return build_for_tensorrt(request, options)
    from mqa_deploy.targets.cpu.build import build_for_cpu

    return build_for_cpu(request)


def quantize(
    model: PathLike,
    data: PathLike,
    output: PathLike | None = None,
    *,
    max_drop: float = 1.0,
    bits: int | None = None,
    code: Sequence[PathLike] = (),
    progress: Progress = silent,
) -> Built:
    """The gated INT8 graph for TensorRT, made where there is no TensorRT, to be built on the device."""
    source = Path(model).expanduser()
    path = Path(output).expanduser() if output else source.with_suffix(".int8.onnx")
    check_output(path, source, Path(data))
    check_suffix(path, "onnx")
    graph, manifest, _ = graph_for_tensorrt(_request(source, path, "int8", data, max_drop, bits, code, progress))
    write_onnx(graph, path)
    return Built(path, manifest)


def _request(
    source: Path,
    output: Path,
    precision: str | None,
    data: PathLike | None,
    max_drop: float,
    bits: int | None,
    code: Sequence[PathLike],
    progress: Progress,
) -> Request:
    if data is not None and precision != "int8":
        raise DeployError("--data is for calibration. Add --int8, or leave it out.")
    if not max_drop >= 0:
        raise DeployError(f"Got --max-drop {max_drop}; expected mAP points from 0 up, such as 1.0.")
    graph, manifest = as_onnx(source, code, progress)
    if precision == "int8" and data is None and manifest.precision != "int8":
        raise DeployError("--int8 needs images to calibrate on. Add --data DATA.yaml or --data FOLDER.")
    dataset = None if data is None else load_dataset(data, "train", names=manifest.names, bits=bits)
    validation = None if data is None else _val_split(data, bits)
    manifest = replace(manifest, build={**manifest.build, "onnx": source.name, "mqa-deploy": __version__})
    return Request(graph, manifest, output, precision, dataset, max_drop, progress=progress, validation=validation)


def _val_split(data: PathLike, bits: int | None) -> Dataset | None:
    try:
        return load_val_split(data, bits)
    except DeployError as error:  # often only the calibration images are copied to the device
        warnings.warn(f"INT8 is not judged on the val split, which cannot be read: {error}", stacklevel=3)
        return None


def _only_onnx_here() -> Path:
    found = sorted(path for path in Path().iterdir() if path.suffix.lower() == ".onnx" and path.name[0] != ".")
    if len(found) != 1:
        listing = f": {', '.join(path.name for path in found)}" if found else ""
        raise DeployError(
            f"Found {len(found)} .onnx files here{listing}. Name the model: mqa-deploy build-engine MODEL.onnx"
        )
    return found[0]
