"""Running passes, and checking that the rewritten graph gives the same outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from mqa_deploy.checking.tensors import FP32_TOLERANCE, GraphRun, first_divergence, relative_error
from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.files import PathLike, check_output
from mqa_deploy.core.onnx_files import load_onnx, save_onnx
from mqa_deploy.core.targets import target_named
from mqa_deploy.graph_opt.editor import Editor, Pass, PassReport
from mqa_deploy.graph_opt.simplify import simplify
from mqa_deploy.runtime.backends.onnxruntime import run_exposed
from mqa_deploy.runtime.tasks.base import Tensors


@dataclass(frozen=True)
class Optimised:
    model: onnx.ModelProto
    reports: list[PassReport]
    error: float
    """The largest relative difference from the input graph's outputs. Its limit is FP32_TOLERANCE."""
    checked_shapes: list[tuple[int, ...]]


def rewrite(model: onnx.ModelProto, passes: Sequence[Pass]) -> tuple[onnx.ModelProto, list[PassReport]]:
    """Run passes, with no check of the result."""
    editor = Editor(ir.from_proto(model))
    reports = [editor.run(step) for step in passes]
    return ir.to_proto(editor.finish()), reports


def optimize(
    model: onnx.ModelProto, target: str, feeds: Sequence[Tensors] | None = None, skip: Sequence[Pass] = ()
) -> Optimised:
    """Rewrite for a target, keeping inputs, outputs and metadata, and compare the result with `model` on `feeds`."""
    passes = [step for step in target_named(target).module("passes").PASSES if step not in skip]
    simplified = simplify(model)
    result, reports = rewrite(simplified, passes)
    feeds = feeds or example_feeds(simplified)
    error = _check_same_outputs(model, result, feeds)
    first_input_shapes = [next(iter(feed.values())).shape for feed in feeds if feed]
    return Optimised(result, reports, error, first_input_shapes)


def _check_same_outputs(model: onnx.ModelProto, result: onnx.ModelProto, feeds: Sequence[Tensors]) -> float:
    """Returns the largest relative error, or raises DeployError if that is over the limit."""
    try:
        before = GraphRun(model)
        references = [before(feed) for feed in feeds]
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise DeployError(
            f"ONNX Runtime cannot run this model, so a rewrite of it could not be checked: {brief(error)}"
        ) from error
    after = GraphRun(result)
    worst = 0.0
    for feed, expected in zip(feeds, references, strict=True):
        found = after(feed)
        worst = max(worst, *(relative_error(found[name], expected[name]) for name in expected))
        if worst > FP32_TOLERANCE:
            where = first_divergence(run_exposed(model, feed), run_exposed(result, feed), FP32_TOLERANCE)
            raise DeployError(
                f"The optimised graph differs from its input by {worst:.2g} (allowed: {FP32_TOLERANCE:g}), first at "
                f"{where}. Nothing was written. Use --no-optimize, and please report the model."
            )
    return worst


def example_feeds(model: onnx.ModelProto, count: int = 4) -> list[Tensors]:
    """Random inputs at shapes that the graph accepts."""
    editor = Editor(ir.from_proto(model))
    shapes = editor.shapes.example_inputs(count)
    if not shapes:
        raise DeployError(
            "Found no input size at which this model runs, so a rewrite of it could not be checked. "
            "If its axes are declared variable but it takes only one size, export it again with fixed shapes."
        )
    rng = np.random.default_rng(0)
    dtypes = {value.name: value.dtype.numpy() for value in editor.graph.inputs if value.dtype}

    def random(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        # Floats lie in [0, 1) and unsigned integers are pixels. Anything else is 0 or 1, which is safe as an index.
        upper_bound = {"f": 1, "u": 256}.get(dtype.kind, 2)
        return np.asarray(rng.random(shape) * upper_bound).astype(dtype)

    return [{name: random(shape, dtypes[name]) for name, shape in example.items()} for example in shapes]


def optimize_file(source: PathLike, output: PathLike | None, target: str) -> tuple[Path, Optimised]:
    """Optimise an ONNX file. By default the result is written beside it, and named for the target."""
    source = Path(source).expanduser()
    path = Path(output).expanduser() if output else source.with_suffix(f".{target}.onnx")
    check_output(path, source)
    done = optimize(load_onnx(source), target)
    save_onnx(done.model, path)
    return path, done
