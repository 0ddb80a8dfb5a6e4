"""Ultralytics' trainer, with the two stages, the blocks' own learning rate and the window schedule."""

import copy
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils import LOGGER, RANK
from ultralytics.utils.torch_utils import EarlyStopping, strip_optimizer, unwrap_model

from mqa_deploy.core.errors import DeployError
from mqa_deploy.datasets import load_dataset
from mqa_deploy.export.torch_internals import keeps_running_statistics
from mqa_deploy.export.ultralytics_internals import forget_averaged_tensors, no_downloads, using_dataset_class
from mqa_deploy.models.architecture import Block, rows_of, set_row_window
from mqa_deploy.models.guards import no_unpickling, reset_saved_settings
from mqa_deploy.models.parser import register
from mqa_deploy.models.training_data import LabelledImages
from mqa_deploy.models.window_attention import WindowAttention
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

    def window_at(self, epoch: int) -> int | None:
        started = [window for first_epoch, window in self.windows if first_epoch <= epoch]
        return started[-1] if started else None

    def is_frozen(self, layer: int, epoch: int) -> bool:
        return epoch < self.frozen_epochs and layer not in self.new_layers


def blocks_of(model: nn.Module) -> dict[str, Block]:
    """Our blocks, by their names in the model."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Block)}


def block_layers(model: Any) -> list[int]:
    """The indices of the layers that are or hold one of our blocks."""
    return [layer.i for layer in model.model if blocks_of(layer)]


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
        splits = {name: load_dataset(self.args.data, name) for name in ("train", self.args.split)}
        training, validation = splits["train"], splits[self.args.split]
        if training.names is None or not training.is_labelled:
            raise DeployError(f"{self.args.data} gives no class names or no labels; expected a data YAML with both.")
        if validation.names not in (None, training.names):
            raise DeployError(f"The splits of {self.args.data} have different class lists; expected the same in each.")
        for split in splits.values():
            if split.is_labelled or self.args.val:  # best.pt cannot be chosen without labels
                split.check_labels()
        names = ("item",) if self.args.single_cls and training.names else training.names
        classes = {"names": dict(enumerate(names)), "nc": len(training.names)}
        return {**splits, **classes, "channels": 3, "cache_folder": self.save_dir / "cache"}

    def build_dataset(self, img_path: Any, mode: str = "train", batch: int | None = None) -> Any:
        with using_dataset_class(LabelledImages):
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
        """The blocks' parameters move into groups of their own, which have the blocks' learning rate."""
        optimizer = super().build_optimizer(model, *args, **kwargs)
        block_ids = {id(parameter) for block in blocks_of(model).values() for parameter in block.parameters()}
        for group in list(optimizer.param_groups):
            moved = [parameter for parameter in group["params"] if id(parameter) in block_ids]
            if moved:
                group["params"] = [parameter for parameter in group["params"] if id(parameter) not in block_ids]
                optimizer.add_param_group({**group, "params": moved, "lr": group["lr"] * self.schedule.block_lr})
        return optimizer

    def final_eval(self) -> None:
        """The last epoch has been validated already; Ultralytics would read the data set its own way to repeat it."""
        is_main_process = RANK in (-1, 0)
        if not is_main_process:
            return
        for path in (self.last, self.best):
            if path.exists():
                strip_optimizer(path)

    def _model_train(self) -> None:
        """Ultralytics calls this at the start of every epoch."""
        model: Any = unwrap_model(self.model)
        window = self.schedule.window_at(self.epoch)
        if window and _blocks_to_change(model, window):
            self._change_window(window)
        super()._model_train()
        for layer in model.model:
            if self.schedule.is_frozen(layer.i, self.epoch):
                _freeze(layer)
            else:
                self._unfreeze(layer)

    def _unfreeze(self, layer: Any) -> None:
        """What the user froze with Ultralytics' own `freeze` setting stays frozen."""
        for name, parameter in layer.named_parameters(f"model.{layer.i}"):
            parameter.requires_grad = not any(part in name for part in self.freeze_layer_names)

    def _change_window(self, window: int) -> None:
        """A new bias table replaces the old in the model, the optimiser and the EMA alike."""
        model: Any = unwrap_model(self.model)
        for name, block in _blocks_to_change(model, window).items():
            self._set_block_window(name, block, window)
        for index in block_layers(model):
            set_row_window(rows_of(model.yaml)[index], window)
        if isinstance(self.model, nn.parallel.DistributedDataParallel):  # its buckets hold the old table
            wrap = type(self.model)
            self.model = wrap(model.requires_grad_(True), self.model.device_ids, find_unused_parameters=True)
        if self.ema:
            self._set_averaged_window(model, window)
        # best.pt must have the final window, so earlier scores no longer count.
        self.best_fitness = None
        self.stopper = EarlyStopping(self.args.patience)

    def _set_block_window(self, name: str, block: Block, window: int) -> None:
        if not isinstance(block, WindowAttention):  # no other block has a table
            block.set_window(window)
            return
        old_table = block.relative_position_bias_table
        block.set_window(window)
        new_table = block.relative_position_bias_table
        LOGGER.info(f"Window {window} from epoch {self.epoch + 1}: {name}'s bias table is initialised afresh")
        self.optimizer.state.pop(old_table, None)
        for group in self.optimizer.param_groups:
            group["params"] = [new_table if parameter is old_table else parameter for parameter in group["params"]]

    def _set_averaged_window(self, model: nn.Module, window: int) -> None:
        """The EMA's new tables start as copies of the model's."""
        for name, block in _blocks_to_change(self.ema.ema, window).items():
            block.set_window(window)
            for key, table in block.named_parameters(recurse=False):
                table.requires_grad_(False).copy_(model.get_parameter(f"{name}.{key}").detach())
        forget_averaged_tensors(self.ema)


def _blocks_to_change(model: nn.Module, window: int) -> dict[str, Block]:
    return {name: block for name, block in blocks_of(model).items() if block.window != window}


def _freeze(layer: nn.Module) -> None:
    """Neither its weights nor its BatchNorm statistics will change."""
    layer.requires_grad_(False)
    for module in layer.modules():
        if keeps_running_statistics(module):
            module.eval()
