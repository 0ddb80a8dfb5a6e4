"""Makes the demo's checkpoint: `python -m mqa_deploy.demo.train`. About five minutes on one core."""

from typing import Any

import numpy as np
import torch
from rich.progress import track
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.ops import xyxy2xywhn

from mqa_deploy.demo import CHECKPOINT, ONNX
from mqa_deploy.demo.shapes import NAMES, draw_scene
from mqa_deploy.export import export
from mqa_deploy.models import MobileMQA, register

IMGSZ, STEPS, BATCH = 256, 2500, 12


def build_model() -> Any:
    register()
    model: Any = DetectionModel(str(CHECKPOINT.with_suffix(".yaml")), verbose=False)
    for block in (module for module in model.modules() if isinstance(module, MobileMQA)):
        for projection in (block.q, block.k, block.v, block.proj):
            # Trained from scratch with no residual, the signal would vanish behind the usual small weights.
            torch.nn.init.kaiming_normal_(projection.weight)
    model.names = dict(enumerate(NAMES))
    model.yaml["yaml_file"] = "shapes.yaml"
    return model


def draw_batch(rng: np.random.Generator) -> dict[str, torch.Tensor]:
    # Every canvas shifts the window grid, so train on the ones that predict will use.
    height, width = rng.permutation([IMGSZ, 32 * int(rng.integers(4, IMGSZ // 32 + 1))]).tolist()
    scenes = [draw_scene(rng, height, width) for _ in range(BATCH)]
    images = torch.from_numpy(np.stack([scene.image for scene in scenes]))
    return {
        "img": images.permute(0, 3, 1, 2).flip(1) / 255,
        "cls": torch.tensor(np.concatenate([scene.class_id for scene in scenes])).float()[:, None],
        "bboxes": torch.tensor(xyxy2xywhn(np.concatenate([scene.xyxy for scene in scenes]), width, height)),
        "batch_idx": torch.cat([torch.full((len(scene.xyxy),), float(i)) for i, scene in enumerate(scenes)]),
    }


def main() -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = build_model().train()
    model.args = get_cfg()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=STEPS, pct_start=0.1)
    for _ in track(range(STEPS), "Training"):
        optimiser.zero_grad()
        model.loss(draw_batch(rng))[0].sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimiser.step()
        schedule.step()
    optimiser.zero_grad()
    del model.criterion
    model.args = {"imgsz": IMGSZ, "task": "detect"}
    torch.save({"model": model.half().eval(), "train_args": model.args}, CHECKPOINT)
    export(CHECKPOINT, ONNX, batch=2)


if __name__ == "__main__":
    main()
