"""What a target's builder is asked for, and the step that every one starts with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from mqa_deploy.build.checks import probe_feeds
from mqa_deploy.build.options import TensorRTOptions
from mqa_deploy.build.precision.int8.search import Calibration
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.onnx_files import copy_of
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.graph_opt import optimize
from mqa_deploy.graph_opt.editor import Pass
from mqa_deploy.graph_opt.report import attention_blocks


@dataclass(frozen=True)
class Request:
    model: onnx.ModelProto
    manifest: Manifest
    output: Path
    precision: str | None
    """"fp32", "fp16", "int8", or None for the target's default."""
    calibration: Calibration | None = None
    """Given if the graph is to be quantised to INT8."""
    options: TensorRTOptions = field(default_factory=TensorRTOptions)
    optimize: bool = True
    save_onnx: Path | None = None
    progress: Progress = silent

    def optimised_for(self, target: str, skip: Sequence[Pass] = ()) -> tuple[onnx.ModelProto, Manifest]:
        """The graph, and a manifest that records its attention blocks."""
        if self.optimize:
            self.progress(f"Optimising the graph for {target}")
            model = optimize(self.model, target, probe_feeds(self.manifest), skip).model
        else:
            model = copy_of(self.model)
        return model, self.manifest.with_build(attention=tuple(attention_blocks(model)))
