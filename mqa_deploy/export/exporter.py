"""The export, step by step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
import torch
import ultralytics

from mqa_deploy import __version__
from mqa_deploy.checking.probes import probe_images
from mqa_deploy.checking.tensors import FP32_TOLERANCE, first_divergence
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike, check_output, sha256
from mqa_deploy.core.manifest import INPUT, MAX_BATCH, MAX_SIDE, Canvas, Head, Manifest, canvas_text
from mqa_deploy.core.onnx_files import save_onnx, write_manifest
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.core.targets import ONNX_SUFFIXES, check_suffix
from mqa_deploy.export.check import CheckedShapes, Mismatch, Reference, images_to_check
from mqa_deploy.export.coverage import InputShape, shapes_to_check
from mqa_deploy.export.loading.checkpoint import Checkpoint, load_checkpoint, rounded_up
from mqa_deploy.export.loading.unused_weights import check_weights_are_used
from mqa_deploy.export.network import RawOutputModel
from mqa_deploy.export.trace import Trace, trace, traced_batch
from mqa_deploy.graph_opt import rewrite
from mqa_deploy.graph_opt.common_passes import NORMALISE, PORTABLE
from mqa_deploy.graph_opt.editor import PassReport
from mqa_deploy.graph_opt.layouts.to_ultralytics import to_ultralytics
from mqa_deploy.graph_opt.simplify import simplify
from mqa_deploy.runtime.backends.onnxruntime import run_exposed
from mqa_deploy.runtime.tasks.detect import DETECT

# Ultralytics runs every file with varying shapes at this size.
ULTRALYTICS_SIZE = (640, 640)


@dataclass(frozen=True)
class Exported:
    model: onnx.ModelProto
    manifest: Manifest
    error: float
    """The largest relative difference from PyTorch."""
    checked_shapes: list[InputShape]
    reports: list[PassReport]
    notes: list[str]
    path: Path | None = None


def export(
    checkpoint: PathLike,
    output: PathLike | None = None,
    *,
    code: Sequence[PathLike] = (),
    head: Head | None = None,
    imgsz: int | Canvas | None = None,
    batch: int = 1,
    layout: str = "native",
    optimize: bool = True,
    allow_unused_weights: bool = False,
    progress: Progress = silent,
) -> Exported:
    """Write `output`, by default beside the checkpoint. `imgsz` is a longest side, or one (height, width) canvas."""
    path = Path(output).expanduser() if output else Path(checkpoint).expanduser().with_suffix(".onnx")
    check_output(path, Path(checkpoint), *map(Path, code))
    check_suffix(path, ONNX_SUFFIXES)
    if layout not in ("native", "ultralytics"):
        raise DeployError(f"Got the layout {layout!r}; expected 'native' or 'ultralytics'.")
    progress("Loading the checkpoint")
    loaded = load_checkpoint(checkpoint, code)
    convert = to_onnx if layout == "native" else _to_ultralytics_onnx
    exported = convert(loaded, head, imgsz, batch, optimize, progress, allow_unused_weights=allow_unused_weights)
    save_onnx(exported.model, path)
    return replace(exported, path=path)


def _to_ultralytics_onnx(
    checkpoint: Checkpoint,
    head: Head | None,
    imgsz: int | Canvas | None,
    batch: int,
    optimize: bool,
    progress: Progress,
    *,
    allow_unused_weights: bool,
) -> Exported:
    """Our export, with Ultralytics' input and output around it."""
    manifest, _ = describe(checkpoint, head, imgsz, batch)
    notes = []
    if not isinstance(imgsz, tuple) and manifest.imgsz != ULTRALYTICS_SIZE:
        imgsz = manifest.imgsz
        notes.append("The canvas is fixed: Ultralytics runs a file with varying shapes at 640, whatever its size.")
    canvas_varies = not isinstance(imgsz, tuple)
    # Ultralytics varies the canvas only for a file whose batch varies too.
    largest_batch = max(batch, 3) if canvas_varies else batch
    exported = to_onnx(
        checkpoint,
        head,
        imgsz,
        largest_batch,
        optimize,
        progress,
        allow_unused_weights=allow_unused_weights,
        any_shape=canvas_varies,
    )
    model = to_ultralytics(exported.model, exported.manifest, batch)
    return replace(exported, model=model, notes=exported.notes + notes)


def describe(
    checkpoint: Checkpoint, head: Head | None = None, imgsz: int | Canvas | None = None, batch: int = 1
) -> tuple[Manifest, list[str]]:
    """The manifest that an export of the checkpoint gets, and what the user should know of it."""
    if head not in (None, "nms", "nms-free"):
        raise DeployError(f"Got the head {head!r}; expected 'nms' or 'nms-free'.")
    notes = list(checkpoint.notes)
    if head is None and checkpoint.heads[0] != "nms":
        notes.append("The checkpoint was fused with only its nms-free head left, so that head is used.")
    asked = _asked_size(checkpoint, imgsz)
    if not 0 < batch <= MAX_BATCH:
        raise DeployError(f"Got --batch {batch}; expected 1 to {MAX_BATCH}.")
    if checkpoint.channels not in (1, 3):
        raise DeployError(f"The model takes {checkpoint.channels} input channels; expected 3 (colour) or 1 (grey).")
    manifest = DETECT.manifest(
        names=checkpoint.names,
        strides=tuple(int(stride) for stride in checkpoint.detect.stride),
        imgsz=asked,
        fixed_canvas=isinstance(imgsz, tuple | list),
        head=head or checkpoint.heads[0],
        channels=checkpoint.channels,
        max_batch=batch,
        source=_provenance(checkpoint),
    )
    size = rounded_up(asked, manifest.step)
    if size != tuple(asked):
        notes.append(f"{canvas_text(asked)} was rounded up to {canvas_text(size)}, a multiple of the stride.")
    return replace(manifest, imgsz=size), notes


def _asked_size(checkpoint: Checkpoint, imgsz: int | Canvas | None) -> Canvas:
    if imgsz is None:
        size = checkpoint.imgsz
    elif isinstance(imgsz, int):
        size = (imgsz, imgsz)
    else:
        size = imgsz
    if not all(0 < side <= MAX_SIDE for side in size):
        raise DeployError(f"Got the size {canvas_text(size)}; expected sides from 1 to {MAX_SIDE}.")
    return size


def _provenance(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "checkpoint": checkpoint.path.name,
        "sha256": sha256(checkpoint.path.read_bytes()),
        "classes_from_code": list(checkpoint.classes_from_code),
        "mqa-deploy": __version__,
        "torch": str(torch.__version__),
        "ultralytics": ultralytics.__version__,
        "onnxsim": version("onnxsim"),
    }


def to_onnx(
    checkpoint: Checkpoint,
    head: Head | None = None,
    imgsz: int | Canvas | None = None,
    batch: int = 1,
    optimize: bool = True,
    progress: Progress = silent,
    *,
    allow_unused_weights: bool = False,
    any_shape: bool = False,
) -> Exported:
    """With `any_shape`, the optimiser may not rely on the manifest's valid shapes: the file will be given others."""
    manifest, notes = describe(checkpoint, head, imgsz, batch)
    network = RawOutputModel(checkpoint, manifest.head)
    notes += check_weights_are_used(checkpoint, allow_unused_weights)
    reference = Reference(network, manifest)
    failed_traces = []
    for canvas in _canvases_to_trace(network, manifest):
        progress("Tracing the model")
        traced = trace(network, manifest, canvas)
        _refuse_frozen_data(traced)
        _refuse_lost_writes(traced)

        progress("Simplifying and folding the graph")
        simplified = simplify(traced.model)
        if not any_shape:
            write_manifest(simplified, manifest)  # the optimiser reads the valid shapes from it
        model, reports = rewrite(simplified, PORTABLE if optimize else NORMALISE)

        shapes = shapes_to_check(manifest, traced)
        progress(f"Comparing with PyTorch at {len(shapes)} shapes")
        checked = reference.compare(model, images_to_check(shapes))
        if checked.mismatch is None:
            write_manifest(model, manifest)
            notes += _unanswered_note(checked)
            return Exported(model, manifest, checked.worst_error, checked.shapes, reports, notes)

        # Either the optimiser broke a sound trace, or the trace is wrong and one at another canvas may be right.
        trace_mismatch = reference.compare(traced.model, [checked.mismatch.images]).mismatch
        if trace_mismatch is None:
            raise _blame_optimiser(traced.model, model, checked.mismatch)
        failed_traces.append((canvas, trace_mismatch))
    traced_at, mismatch = failed_traces[-1]
    raise _blame_code(reference, manifest, traced_at, mismatch)


def _refuse_frozen_data(traced: Trace) -> None:
    """No check could clear such a model: the other branch may be taken on one image in a million."""
    if traced.froze_data:
        raise DeployError(
            f"The model turns a value that depends on the image, or on chance, into a Python value: in "
            f"{traced.froze_data[0]}. An export would keep one outcome for every image. Nothing was written. "
            "Write it with tensor operations, such as torch.where, or remove it if it only logs."
        )


def _refuse_lost_writes(traced: Trace) -> None:
    """The check may miss such a write, since it may change nothing on most images."""
    if traced.lost_writes:
        raise DeployError(
            f"The model writes to a tensor in place, and then reads the result through another view of it: in "
            f"{traced.lost_writes[0]}. ONNX has no shared memory, so an export would lose the write. Nothing was "
            "written. Compute a new tensor, as in y = y * c, or assign to a slice, as in y[:, :32] = ..."
        )


def _unanswered_note(found: CheckedShapes) -> list[str]:
    if not found.unanswered:
        return []
    canvases = list(dict.fromkeys(found.unanswered))
    return [
        f"PyTorch itself fails at {len(canvases)} small canvas(es), such as {canvas_text(canvases[0])}, so the export "
        "is not checked there. No image gets such a canvas unless you ask for it."
    ]


def _canvases_to_trace(network: RawOutputModel, manifest: Manifest) -> list[Canvas]:
    """The first has sides that no usual window divides, so that padding behind an `if` is part of its trace."""
    if manifest.fixed_canvas:
        return [manifest.imgsz]
    awkward = (19 * manifest.step, 17 * manifest.step)
    try:
        network.reference(probe_images(manifest.input_shape(awkward)))
    except Exception:  # code written for some sizes only; the check says what that means for the user
        return [manifest.imgsz]
    return [awkward, manifest.imgsz]


def _blame_optimiser(traced: onnx.ModelProto, optimised: onnx.ModelProto, mismatch: Mismatch) -> DeployError:
    symptom = mismatch.symptom
    if mismatch.both_ran:
        feed = {INPUT: mismatch.images}
        where = first_divergence(run_exposed(traced, feed), run_exposed(optimised, feed), FP32_TOLERANCE)
        symptom += f", first at {where}"
    return DeployError(
        f"The trace matches PyTorch but its optimised form does not: {symptom}. Nothing was written. "
        "Export with --no-optimize, and please report the model."
    )


def _blame_code(reference: Reference, manifest: Manifest, traced_at: Canvas, mismatch: Mismatch) -> DeployError:
    batch = len(mismatch.images)
    canvas = mismatch.images.shape[1:3]
    finding = f"at {canvas_text(canvas)} and batch {batch}, {mismatch.symptom}"
    if layer := reference.first_diverging_layer(traced_at, mismatch.images):
        finding += f", first at {layer}"
    if canvas == traced_at and batch == traced_batch(manifest):
        advice = "Tracing misses something that the code does there, such as randomness or a branch on its input."
    elif batch > 1 or (canvas == traced_at and manifest.max_batch > 1):
        advice = (
            "The code fixes the batch size when traced, as int(...) on a size does. Use --batch 1, or drop the int()."
        )
    else:
        advice = (
            "This code cannot be exported for varying shapes: it branches on a size, or turns one into a Python int. "
            f"Fix one canvas with --imgsz HxW, such as --imgsz {canvas_text(manifest.imgsz)}."
        )
    return DeployError(f"The export does not match PyTorch: {finding}. Nothing was written. {advice}")
