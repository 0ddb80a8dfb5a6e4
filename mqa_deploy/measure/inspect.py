"""What a checkpoint, an ONNX file or an engine holds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mqa_deploy.core.files import PathLike
from mqa_deploy.core.manifest import Manifest, canvas_text
from mqa_deploy.core.targets import is_checkpoint, target_of
from mqa_deploy.measure.reports import check_report, optional_path, write_json


def inspect(path: PathLike, code: Sequence[PathLike] = (), json_file: PathLike | None = None) -> dict[str, Any]:
    """The facts, as plain values. Nothing is run on a GPU, so an engine for another machine can be inspected too."""
    path = Path(path).expanduser()
    json_file = optional_path(json_file)
    check_report(json_file, [path])
    facts = _facts(path, code)
    if json_file:
        write_json(json_file, facts)
    return facts


def _facts(path: Path, code: Sequence[PathLike]) -> dict[str, Any]:
    if is_checkpoint(path):
        return _checkpoint(path, code)
    target = target_of(path)
    if not target.has_engines:
        return _onnx(path)
    return {"kind": f"{target.name} engine", **_from_manifest(target.module("engine_file").read_manifest(path))}


def _from_manifest(manifest: Manifest) -> dict[str, Any]:
    build = {key: value for key, value in asdict(manifest.build).items() if value}
    attention = list(build.pop("attention", ()))
    return {
        "task": manifest.task,
        "head": manifest.head,
        "precision": manifest.precision,
        "canvas": ("fixed, " if manifest.fixed_canvas else "up to ") + canvas_text(manifest.imgsz),
        "max_batch": manifest.max_batch,
        "strides": list(manifest.strides),
        "names": list(manifest.names),
        "source": manifest.source,
        "attention": attention,
        "build": build,
    }


def _checkpoint(path: Path, code: Sequence[PathLike]) -> dict[str, Any]:
    from mqa_deploy.export.exporter import describe
    from mqa_deploy.export.loading.checkpoint import load_checkpoint
    from mqa_deploy.export.network import RawOutputModel
    from mqa_deploy.export.trace import trace
    from mqa_deploy.graph_opt.report import attention_blocks
    from mqa_deploy.graph_opt.simplify import simplify

    checkpoint = load_checkpoint(path, code)
    manifest, _ = describe(checkpoint, imgsz=checkpoint.imgsz)
    graph = simplify(trace(RawOutputModel(checkpoint, manifest.head), manifest, manifest.imgsz).model)
    return {
        "kind": "checkpoint",
        **_from_manifest(manifest),
        "head": " and ".join(checkpoint.heads),
        "canvas": f"trained at {canvas_text(manifest.imgsz)}",
        "parameters": sum(parameter.numel() for parameter in checkpoint.model.parameters()),
        "layers": [type(layer).__name__ for layer in checkpoint.model.model],
        "attention": [asdict(block) for block in attention_blocks(graph)],
    }


def _onnx(path: Path) -> dict[str, Any]:
    import onnx

    from mqa_deploy.core.onnx_files import load_onnx, metadata_of, opset_of, read_manifest
    from mqa_deploy.graph_opt.report import attention_blocks

    model = load_onnx(path)
    manifest = read_manifest(model, path)
    stated = _from_manifest(manifest) if manifest else {"metadata": metadata_of(model)}
    return {
        "kind": "onnx",
        **stated,
        "opset": opset_of(model),
        "inputs": [onnx.helper.printable_value_info(value).lstrip("%") for value in model.graph.input],
        "outputs": [onnx.helper.printable_value_info(value).lstrip("%") for value in model.graph.output],
        "operators": dict(Counter(node.op_type for node in model.graph.node).most_common()),
        "attention": [asdict(block) for block in attention_blocks(model)],
    }
