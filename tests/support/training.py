"""The smallest real training runs, and a harmless payload."""

import io
from unittest.mock import patch

import pytest

from mqa_deploy.models.train import train
from mqa_deploy.models.trainer import AttentionTrainer

TINY = {"batch": 4, "nbs": 4, "warmup_epochs": 0, "plots": False, "imgsz": 64}


class Touch:
    """Creates an empty file when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return io.FileIO, (self.path, "w")


def interrupted_run(checkpoint, data, folder):
    """Stopped after the first of two epochs."""
    save_model = AttentionTrainer.save_model

    def save_then_stop(trainer):
        save_model(trainer)
        raise KeyboardInterrupt

    with patch.object(AttentionTrainer, "save_model", save_then_stop), pytest.raises(KeyboardInterrupt):
        train(checkpoint, data, epochs=2, project=str(folder.parent), name=folder.name, **TINY)
    return folder
