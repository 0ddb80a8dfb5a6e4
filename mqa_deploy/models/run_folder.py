"""Where a training run is written, as settings for Ultralytics. Its own default is a machine-wide folder."""

from pathlib import Path
from typing import Any

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike
from mqa_deploy.models.guards import FOLDER_SETTINGS

RUNS = Path("runs", "detect")


def new_run_folder(output: PathLike | None, settings: dict[str, Any]) -> dict[str, str]:
    """`output` itself, or else what `project` and `name` make of ./runs/detect/train."""
    if output is None:
        project = Path(str(settings.get("project") or "")).expanduser()
        return {"project": str(Path.cwd() / RUNS / project)}  # a full path replaces what comes before it
    for key in FOLDER_SETTINGS:
        if settings.get(key):
            raise DeployError(f"Got both -o and {key}=; each names the run's folder. Leave one out.")
    folder = Path(output).expanduser().absolute()
    if folder.exists() and not _is_free(folder):
        raise DeployError(
            f"{folder} is in use; expected a new or empty folder for the run. "
            "Choose another -o, or carry on an interrupted run with --resume and its weights/last.pt."
        )
    return {"save_dir": str(folder)}


def resumed_run_folder(last: Path, output: PathLike | None, settings: dict[str, Any]) -> dict[str, str]:
    """The folder that holds weights/last.pt now, since the one recorded in it may be stale or malicious."""
    weights = last.absolute().parent
    is_elsewhere = output is not None and Path(output).expanduser().resolve() != weights.parent.resolve()
    if weights.name != "weights" or is_elsewhere or settings.get("save_dir"):
        return new_run_folder(output, settings)
    return {"save_dir": str(weights.parent)}


def _is_free(folder: Path) -> bool:
    """Empty, or left by a run that saved no weights. Ultralytics deletes the folder before training on several GPUs."""
    if not folder.is_dir():
        return False
    weights = folder / "weights"
    is_false_start = (folder / "args.yaml").is_file() and weights.is_dir() and not any(weights.iterdir())
    return is_false_start or not any(folder.iterdir())
