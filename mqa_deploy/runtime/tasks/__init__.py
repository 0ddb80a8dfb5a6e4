"""The table of tasks. A task is what a model finds, such as boxes: it decodes, compares, scores and draws them."""

import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.runtime.detections import Detections
from mqa_deploy.runtime.tasks.base import Task
from mqa_deploy.runtime.tasks.detect import DETECT
from mqa_deploy.runtime.tasks.drawing import Colour

TASKS: dict[str, Task] = {DETECT.name: DETECT}


def task_of(manifest: Manifest) -> Task:
    if manifest.task not in TASKS:
        raise DeployError(
            f"The model's task is {manifest.task!r}; this release knows {', '.join(TASKS)}. Upgrade mqa-deploy."
        )
    task = TASKS[manifest.task]
    if manifest.outputs != task.outputs(len(manifest.names)):
        raise DeployError(
            f"The manifest's outputs are not those of a {task.name} model with its classes. Export again."
        )
    return task


def draw(image: np.ndarray, found: Detections, colour: Colour | None = None) -> np.ndarray:
    """An annotated BGR copy of `image`, coloured by class unless `colour` is given."""
    return TASKS[found.task].draw(image, found, colour)
