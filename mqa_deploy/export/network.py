"""The trained model behind the interface that we export: uint8 BGR images in, raw head outputs out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Head
from mqa_deploy.export.loading.checkpoint import Checkpoint
from mqa_deploy.export.ultralytics_internals import PREDICTION_KEYS, returning_every_anchor, without_box_decoding
from mqa_deploy.runtime.tasks.base import Tensors
from mqa_deploy.runtime.tasks.detect import BOXES, LOGITS
from mqa_deploy.runtime.tasks.selection import Candidates


class RawOutputModel(nn.Module):
    """[B, H, W, C] uint8 -> box distances [B, anchors, 4] and class logits [B, anchors, classes]."""

    bgr_to_rgb: Tensor

    def __init__(self, checkpoint: Checkpoint, head: Head) -> None:
        super().__init__()
        if head not in checkpoint.heads:
            raise DeployError(
                f"{checkpoint.path.name} has no {head} head, only {' and '.join(checkpoint.heads)}: fuse() deletes the "
                f"head that was not selected. Use --head {checkpoint.heads[0]}, or export the unfused checkpoint."
            )
        self.yolo = checkpoint.model
        self.head = head
        self.channels = checkpoint.channels
        self.register_buffer("bgr_to_rgb", torch.tensor([2, 1, 0]))
        self.eval()

    @property
    def detect(self) -> Any:
        return self.yolo.model[-1]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # The decode reaches none of our outputs. Left in, its cache of anchors would look like a branch on a size.
        with without_box_decoding(self.detect):
            _, predictions = self._run(images)
        return self._raw(predictions)

    @torch.no_grad()
    def reference(self, images: np.ndarray) -> tuple[Tensors, list[Candidates]]:
        """The raw outputs, and every anchor as the model's own code decodes it."""
        decoded, predictions = self._run(torch.from_numpy(images))
        if self.head == "nms":
            decoded = decoded.transpose(1, 2)
            if not self.detect.xyxy:
                centres, half = decoded[..., :2], decoded[..., 2:4] / 2
                decoded = torch.cat([centres - half, centres + half, decoded[..., 4:]], dim=-1)
        distances, logits = (tensor.contiguous().numpy() for tensor in self._raw(predictions))
        return {BOXES: distances, LOGITS: logits}, [Candidates(rows[:, :4], rows[:, 4:]) for rows in decoded.numpy()]

    @contextmanager
    def tapped(self) -> Iterator[dict[str, Tensor]]:
        """Collects each layer's output, by a name such as "model.11 (MobileMQA)"."""
        taps: dict[str, Tensor] = {}

        def keep(name: str, _layer: nn.Module, _inputs: Any, output: Any) -> None:
            if torch.is_tensor(output):
                taps[name] = output.clone()

        with ExitStack() as hooks:
            for index, layer in enumerate(self.yolo.model):
                name = f"model.{index} ({type(layer).__name__})"
                hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
            yield taps

    def _run(self, images: Tensor) -> tuple[Tensor, Any]:
        """The head's decoded rows, and its raw predictions."""
        maps = images.float().permute(0, 3, 1, 2)
        if self.channels == 3:
            maps = maps.index_select(1, self.bgr_to_rgb)
        with returning_every_anchor(self.detect, self.head):
            return self.yolo((maps / 255).contiguous())

    def _raw(self, predictions: Any) -> tuple[Tensor, Tensor]:
        if isinstance(predictions, dict):
            predictions = predictions.get(PREDICTION_KEYS[self.head], predictions)
        if not isinstance(predictions, dict) or not {"boxes", "scores"} <= set(predictions):
            raise DeployError(
                f"The head, {type(self.detect).__name__}, does not return YOLO26's raw 'boxes' and 'scores'. "
                "Only heads that keep Detect's outputs can be exported."
            )
        return self.detect.dfl(predictions["boxes"]).transpose(1, 2), predictions["scores"].transpose(1, 2)
