"""Ultralytics' trainer, with the two stages, the blocks' own learning rate and the window schedule."""

import copy
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from torch import nn
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils import LOGGER, RANK
from ultralytics.utils.torch_utils import EarlyStopping, strip_optimizer, unwrap_model

from mqa_deploy.core.errors import DeployError
from mqa_deploy.datasets import Dataset, load_dataset
from mqa_deploy.models.architecture import Block, rows_of, set_row_window
from mqa_deploy.models.guards import no_downloads, no_unpickling, reset_saved_settings
from mqa_deploy.models.parser import register
from mqa_deploy.models.training_data import LabelledImages
from mqa_deploy.models.yaml_check import safe_to_build

# The schedule is kept in the model's YAML, which reaches checkpoints, resumed runs and multi-GPU workers.
SCHEDULE_KEY = "mqa_schedule"


@dataclass(frozen=True)
class Schedule:
    frozen_epochs: int = 0
    """While they last, only `new_layers` learn."""
    new_layers: list[int] = field(default_factory=list)
    block_lr: float = 1.0
    windows: list[list[int]] = field(default_factory=list)
    """[first epoch, window] pairs, in order."""


def block_layers(model: Any) -> list[int]:
    return [layer.i for layer in model.model if any(isinstance(module, Block) for module in layer.modules())]


class AttentionTrainer(DetectionTrainer):
    model: Any
    ema: Any
    optimizer: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        register()
        with no_downloads(), no_unpickling():
            super().__init__(*args, **kwargs)

    @property
    def schedule(self) -> Schedule:
        model: Any = unwrap_model(self.model)
        return Schedule(**model.yaml.get(SCHEDULE_KEY, {}))

    def train(self) -> None:
        with no_downloads(), no_unpickling():
            super().train()

    def check_resume(self, overrides: dict[str, Any]) -> None:
        """Ultralytics replaces the settings with the checkpoint's here, before it acts on any of them."""
        super().check_resume(overrides)
        if self.resume:
            reset_saved_settings(self.args, overrides)
        if getattr(self.args, "distill_model", None):
            raise DeployError("Got distill_model, which the two stages do not support. Distil with Ultralytics itself.")

    def get_dataset(self) -> dict[str, Any]:
        """Unlike Ultralytics' own, it runs no `download:` script and fetches no font."""
        splits: dict[str, Dataset] = {
            split: load_dataset(self.args.data, split) for split in ("train", self.args.split)
        }
        names = ("item",) if self.args.single_cls and splits["train"].names else splits["train"].names
        if names is None or not splits["train"].is_labelled:
            raise DeployError(f"{self.args.data} gives no class names or no labels; expected a data YAML with both.")
        if splits[self.args.split].names not in (None, splits["train"].names):
            raise DeployError(f"The splits of {self.args.data} have different class lists; expected the same in each.")
        for split in splits.values():
            if split.is_labelled or self.args.val:  # best.pt cannot be chosen without labels
                split.check_labels()
        classes = {"names": dict(enumerate(names)), "nc": len(splits["train"].names or ())}
        return {**splits, **classes, "channels": 3, "cache_folder": self.save_dir / "cache"}

    def build_dataset(self, img_path: Any, mode: str = "train", batch: int | None = None) -> Any:
        with patch("ultralytics.data.build.YOLODataset", LabelledImages):
            return super().build_dataset(img_path, mode, batch)

    def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
        """The very model that was loaded, unless the classes changed and its head must be made anew."""
        if weights is None:
            return super().get_model(cfg, None, verbose)
        if list(weights.names.values()) == list(self.data["names"].values()):
            return copy.deepcopy(weights).requires_grad_(True)
        with no_downloads(), no_unpickling():  # a fork's layer may take the name of a file
            return super().get_model(safe_to_build(cfg), weights, verbose)

    def build_optimizer(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().build_optimizer(model, *args, **kwargs)
        ours = {id(one) for block in model.modules() if isinstance(block, Block) for one in block.parameters()}
        for group in list(optimizer.param_groups):
            if moved := [one for one in group["params"] if id(one) in ours]:
                group["params"] = [one for one in group["params"] if id(one) not in ours]
                optimizer.add_param_group({**group, "params": moved, "lr": group["lr"] * self.schedule.block_lr})
        return optimizer

    def final_eval(self) -> None:
        """The last epoch has been validated already; Ultralytics would read the data set its own way to repeat it."""
        for path in (self.last, self.best) if RANK in (-1, 0) else ():
            if path.exists():
                strip_optimizer(path)

    def _model_train(self) -> None:
        """Called at the start of every epoch."""
        schedule, model = self.schedule, unwrap_model(self.model)
        window = next((size for first, size in reversed(schedule.windows) if first <= self.epoch), None)
        if window and any(block.window != window for block in model.modules() if isinstance(block, Block)):
            self._change_window(window)
        super()._model_train()
        for layer in model.model:  # type: ignore[union-attr]
            is_frozen = self.epoch < schedule.frozen_epochs and layer.i not in schedule.new_layers
            for name, parameter in layer.named_parameters(f"model.{layer.i}"):
                parameter.requires_grad = not is_frozen and not any(part in name for part in self.freeze_layer_names)
            for norm in layer.modules() if is_frozen else ():
                if isinstance(norm, nn.modules.batchnorm._NormBase):
                    norm.eval()

    def _change_window(self, window: int) -> None:
        """A new bias table replaces the old in the model, the optimiser and the EMA alike."""
        model: Any = unwrap_model(self.model)
        for name, block in model.named_modules():
            if isinstance(block, Block) and block.window != window:
                old = getattr(block, "relative_position_bias_table", None)
                block.set_window(window)
                if old is not None:
                    LOGGER.info(
                        f"Window {window} from epoch {self.epoch + 1}: {name}'s bias table is initialised afresh"
                    )
                    self.optimizer.state.pop(old, None)
                    for group in self.optimizer.param_groups:
                        group["params"] = [
                            block.relative_position_bias_table if p is old else p for p in group["params"]
                        ]
        for index in block_layers(model):
            set_row_window(rows_of(model.yaml)[index], window)
        if isinstance(self.model, nn.parallel.DistributedDataParallel):  # its buckets hold the old table
            wrap = type(self.model)
            self.model = wrap(model.requires_grad_(True), self.model.device_ids, find_unused_parameters=True)
        for name, block in self.ema.ema.named_modules() if self.ema else ():
            if isinstance(block, Block) and block.window != window:
                block.set_window(window)
                for key, table in block.named_parameters(recurse=False):
                    table.requires_grad_(False).copy_(model.get_parameter(f"{name}.{key}").detach())
                self.ema._pairs = None
        # best.pt must have the final window, so earlier scores no longer count.
        self.best_fitness, self.stopper = None, EarlyStopping(self.args.patience)
