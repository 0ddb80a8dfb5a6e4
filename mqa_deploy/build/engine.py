"""`build-engine` and `quantize`: checking what was asked for, and handing it to the target."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from mqa_deploy import __version__
from mqa_deploy.build.options import TensorRTOptions
from mqa_deploy.build.precision.int8.search import Calibration
from mqa_deploy.build.report import Built
from mqa_deploy.build.request import Request
from mqa_deploy.build.source import as_onnx
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike, check_output, existing_file
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.onnx_files import save_onnx as write_onnx
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.core.targets import ONNX_SUFFIXES, check_suffix, engine_targets, target_named
from mqa_deploy.datasets import Dataset, load_dataset, load_val_split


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
    chosen, options = target_named(target, engine_targets()), tensorrt or TensorRTOptions()
    _check_precision(precision, data, max_drop)
    source = _only_onnx_here() if model is None else Path(model).expanduser()
    path = Path(output).expanduser() if output else source.with_suffix(chosen.suffixes[0])
    graph_path = Path(save_onnx).expanduser() if save_onnx else None
    _check_outputs([*chosen.files_of(path), graph_path, options.timing_cache], [source, *code, data])
    check_suffix(path, chosen.suffixes)
    existing_file(source, "an ONNX file or a checkpoint")
    builder = chosen.module("build")
    builder.check_options(options)

    graph, manifest = as_onnx(source, code, progress)
    request = Request(
        model=graph,
        manifest=manifest.with_build(onnx=source.name, mqa_deploy=__version__),
        output=path,
        precision=precision,
        calibration=_calibration(manifest, data, max_drop, bits) if precision == "int8" else None,
        options=options,
        optimize=optimize,
        save_onnx=graph_path,
        progress=progress,
    )
    return builder.build(request)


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
    _check_precision("int8", data, max_drop)
    source = Path(model).expanduser()
    path = Path(output).expanduser() if output else source.with_suffix(".int8.onnx")
    _check_outputs([path], [source, *code, data])
    check_suffix(path, ONNX_SUFFIXES)

    graph, manifest = as_onnx(source, code, progress)
    manifest = manifest.with_build(onnx=source.name, mqa_deploy=__version__)
    request = Request(graph, manifest, path, "int8", _calibration(manifest, data, max_drop, bits), progress=progress)
    prepared = target_named("tensorrt").module("graph").graph_for_tensorrt(request)
    write_onnx(prepared.model, path)
    return Built(path, prepared.manifest)


def _check_precision(precision: str | None, data: PathLike | None, max_drop: float) -> None:
    if precision not in (None, "fp32", "fp16", "int8"):
        raise DeployError(f"Got the precision {precision!r}; expected 'fp32', 'fp16' or 'int8'.")
    if data is not None and precision != "int8":
        raise DeployError("--data is for calibration. Add --int8, or leave it out.")
    if not max_drop >= 0:
        raise DeployError(f"Got --max-drop {max_drop}; expected mAP points from 0 up, such as 1.0.")


def _check_outputs(outputs: list[Path | None], inputs: list[PathLike | None]) -> None:
    """No output may replace an input, or another output."""
    taken = [Path(path) for path in inputs if path]
    for output in filter(None, outputs):
        check_output(output, *taken)
        taken.append(output)


def _calibration(manifest: Manifest, data: PathLike | None, max_drop: float, bits: int | None) -> Calibration | None:
    """None for a graph that `quantize` has already calibrated."""
    if data is not None:
        images = load_dataset(data, "train", names=manifest.names, bits=bits)
        return Calibration(images, _val_split(data, bits), max_drop)
    if manifest.precision != "int8":
        raise DeployError("--int8 needs images to calibrate on. Add --data DATA.yaml or --data FOLDER.")
    return None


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
