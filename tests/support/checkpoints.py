"""Checkpoints as users have them: the demo's detector, with their own blocks pickled under their own names."""

import sys
import textwrap
from types import ModuleType
from unittest.mock import patch

import torch
from ultralytics.nn.tasks import DetectionModel

from mqa_deploy.demo import CHECKPOINT
from tests.support.graphs import randomised

HEADER = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n\n"
FIRST_BLOCK = 8


def demo_model():
    return torch.load(CHECKPOINT, weights_only=False)["model"].float()


def save(model, path, **extra):
    torch.save({"model": model, "train_args": {"imgsz": 256}, **extra}, path)
    return path


def user_block(body, setup="pass"):
    """The source of a `Block`. Further lines of `body` or `setup` are indented by two spaces."""
    constructor = f" def __init__(self):\n  super().__init__()\n  {setup}"
    return f"class Block(nn.Module):\n{constructor}\n def forward(self, x):\n  {body}"


def with_user_block(folder, source, module="__main__", edit=None, file="blocks.py"):
    """Put `Block()`, defined by `source`, in place of the first attention block. Returns (checkpoint, code, model)."""
    code = folder / file
    code.write_text(HEADER + textwrap.dedent(source))
    defined = ModuleType(module)
    if module.startswith("ultralytics.") and module in sys.modules:  # pasted in among the stock classes
        vars(defined).update(vars(sys.modules[module]))
    exec(compile(code.read_text(), str(code), "exec"), vars(defined))
    model, block = demo_model(), randomised(defined.Block())
    vars(block).update(i=FIRST_BLOCK, f=-1, type="Block")
    model.model[FIRST_BLOCK] = block
    if edit:
        edit(model, defined)
    parts = module.split(".")
    packages = {".".join(parts[:end]) for end in range(1, len(parts))} - set(sys.modules)
    with patch.dict(sys.modules, {**{name: ModuleType(name) for name in packages}, module: defined}):
        return save(model, folder / "user.pt"), code, model


def untrained(yaml, path, **options):
    """With BatchNorm statistics from real activations, so that the input still matters at the output."""
    torch.manual_seed(0)
    model = DetectionModel(yaml, verbose=False, **options)
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum = None
    with torch.no_grad():
        model.train()(torch.rand(2, options.get("ch", 3), 256, 256))
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.running_var += 0.5
    return save(model.eval(), path)
