"""What a build is asked for, and the steps that every target starts with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from mqa_deploy.build.checks import probe_feeds
from mqa_deploy.build.precision.int8.quantiser import Scheme
from mqa_deploy.build.precision.int8.search import Quantised, quantise_within
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.onnx_files import copy_of
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.datasets import Dataset
from mqa_deploy.graph_opt import Target, optimize
from mqa_deploy.graph_opt.editor import Pass
from mqa_deploy.graph_opt.report import attention_blocks
from mqa_deploy.runtime.backends import Backend


@dataclass(frozen=True)
class Request:
    model: onnx.ModelProto
    manifest: Manifest
    output: Path
    precision: str | None
    """"fp32", "fp16", "int8", or None for the target's default."""
    dataset: Dataset | None = None
    max_drop: float = 1.0
    optimize: bool = True
    save_onnx: Path | None = None
    progress: Progress = silent
    validation: Dataset | None = None
    """Images that the INT8 gate also judges by."""

    def quantised(
        self, model: onnx.ModelProto, scheme: Scheme, open_candidate: Callable[[onnx.ModelProto], Backend]
    ) -> Quantised:
        assert self.dataset is not None
        return quantise_within(
            self.max_drop, model, self.manifest, self.dataset, scheme, open_candidate, self.progress, self.validation
        )

    def optimised_for(self, target: Target, skip: Sequence[Pass] = ()) -> tuple[onnx.ModelProto, Manifest]:
        """The graph, and a manifest that records its attention blocks."""
        self.progress(f"Optimising the graph for {target}")
        model = (
            optimize(self.model, target, probe_feeds(self.manifest), skip).model
            if self.optimize
            else copy_of(self.model)
        )
        return model, replace(self.manifest, build={**self.manifest.build, "attention": attention_blocks(model)})
