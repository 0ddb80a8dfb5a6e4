"""`predict` over many machines, on Ray Data."""

import io
import logging
import math
import os
import re
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mqa_deploy.core.errors import DeployError, DeviceError, brief
from mqa_deploy.core.extras import require
from mqa_deploy.core.targets import model_files, target_of
from mqa_deploy.jobs.predict.folder import OutputFolder, Saving, job_id, open_folder
from mqa_deploy.jobs.predict.growing import Record
from mqa_deploy.jobs.predict.inputs import has_changed, stamp_of
from mqa_deploy.runtime import Detections, Detector
from mqa_deploy.runtime.backends import DeviceOptions
from mqa_deploy.runtime.media.images import page_count, pages_or_errors

DEFAULT_MAX_DET = 300
# The most work that a worker's death can cost.
IMAGES_PER_BLOCK = 1024


@dataclass
class RayProgress:
    """What the folder holds so far, earlier runs' work included."""

    has_begun: bool = False
    files_wanted: int = 0
    files: int = 0
    images: int = 0
    """Rows: one for each page."""
    capped: int = 0
    """Rows that reached `max_det`."""
    errors: list[str] = field(default_factory=list)

    def add(self, part: Record) -> None:
        self.files += len(part["stamps"])
        self.images += part["rows"]
        self.capped += part["capped"]
        self.errors += part["errors"]

    @property
    def how_far(self) -> str:
        return f"{self.files} of {self.files_wanted} files"


class Worker:
    """One Detector for each Ray actor. The model travels through Ray, so only the images need shared storage."""

    def __init__(self, model_files: Any, options: dict[str, Any]) -> None:
        files: dict[str, bytes] = require("ray").get(model_files[0])
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            self._detect = Detector(Path(folder, next(iter(files))), **options)
        self._bits = options.get("bits")
        # A replacement that fails before it has finished anything shows that one more would fail too.
        self._is_worth_replacing = not require("ray").get_runtime_context().was_current_actor_reconstructed

    def __call__(self, batch: Any) -> Any:
        rows: list[Record] = []
        for path in batch["path"].to_pylist():
            try:
                rows += self._rows(path)
            except DeviceError:
                # After some CUDA errors nothing more runs in this process. Ray gives its images to a new one.
                if self._is_worth_replacing:
                    os._exit(1)
                raise
            except DeployError as error:
                rows.append({"path": path, "error": str(error)})
        self._is_worth_replacing = True
        return require("pyarrow").Table.from_pylist(rows, _schema())

    def _rows(self, path: str) -> Iterator[Record]:
        if page_count(path) == 1:
            yield _row(path, None, self._detect(path))
            return
        for page, image in enumerate(pages_or_errors(path, self._detect.manifest.channels, self._bits)):
            if isinstance(image, DeployError):
                yield {"path": path, "page": page, "error": str(image)}
            else:
                yield _row(path, page, self._detect(image))


def _row(path: str, page: int | None, found: Detections) -> Record:
    columns = {key: getattr(found, key).tolist() for key in ("xyxy", "confidence", "class_id")}
    size = dict(zip(("height", "width"), found.image_size, strict=True))
    return {"path": path, "page": page, **size, **columns, "class_name": found.class_name}


def _schema() -> Any:
    arrow = require("pyarrow")
    number, integer, text = arrow.float32(), arrow.int32(), arrow.string()
    columns = {"xyxy": arrow.list_(number), "confidence": number, "class_id": integer, "class_name": text}
    lists = [(name, arrow.list_(kind)) for name, kind in columns.items()]
    size = [("height", integer), ("width", integer)]
    return arrow.schema([("path", text), *size, *lists, ("error", text), ("page", integer)])


@contextmanager
def private_ray() -> Iterator[None]:
    """For starting Ray on this machine alone: on loopback, and without its API server.

    That server asks cloud metadata addresses where it runs, even with the dashboard and usage statistics off.
    """
    require("ray")
    with (
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def predict_on_ray(
    model: Path,
    images: Sequence[Path],
    output: Path | Saving,
    address: str | None,
    options: dict[str, Any],
    outcome: RayProgress | None = None,
) -> RayProgress:
    """Write one Parquet row for each image, in one file for each block. With no address, Ray starts here.

    `outcome` is kept up to date, for a caller that wants to know how far a stopped run got.
    """
    outcome = outcome or RayProgress()
    _check_model(model, options)
    saving = output if isinstance(output, Saving) else Saving(output, job_id(model, images, options))
    old_parts = _old_parts(saving)
    paths = [str(image.absolute()) for image in images]
    with open_folder(saving, old_parts, images, {"--format": "parquet"}) as folder:
        kept = _finished_parts(folder)
        done = {path for part in kept.values() for path in part["stamps"]}
        waiting = [path for path in paths if path not in done]
        outcome.files_wanted = len(done) + len(waiting)
        for part in kept.values():
            outcome.add(part)
        with _detecting(model, waiting, address, options) as tables:
            for name in set(old_parts) - set(kept):
                folder.remove(name)
            outcome.has_begun = True
            free_names = (name for number in count() if (name := Path(f"detections-{number:06}.parquet")) not in kept)
            for table in tables:
                outcome.add(_save_part(folder, next(free_names), table, options.get("max_det", DEFAULT_MAX_DET)))
    return outcome


def _needs_gpu(model: Path, options: dict[str, Any]) -> bool:
    return target_of(model).needs_gpu or str(options.get("device")).startswith("cuda")


def _check_model(model: Path, options: dict[str, Any]) -> None:
    if DeviceOptions(options.get("device")).gpu:
        raise DeployError(
            f"Got --device {options['device']} with --ray, which gives each worker a GPU of its own. "
            "Use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES where Ray is started."
        )
    if not _needs_gpu(model, options):
        Detector(model, **options).close()  # a bad model or option is reported here, once


def _old_parts(saving: Saving) -> list[Path]:
    """A reader takes every file in the folder for a part of the table, so the folder may hold nothing else."""
    if not saving.folder.is_dir():
        return []
    names = sorted(Path(path.name) for path in saving.folder.iterdir() if not path.name.startswith((".", "_")))
    if other := next((name for name in names if not re.fullmatch(r"detections(-\d+)?\.parquet", name.name)), None):
        raise DeployError(f"{saving.folder} is not empty, and {other} would mix with the Parquet. Choose a new folder.")
    return names


def _finished_parts(folder: OutputFolder) -> dict[Path, Record]:
    """The notes on earlier runs' files that are intact, and whose images have not changed."""
    parts = {Path(note["part"]): note for note in folder.finished}
    return {
        name: part
        for name, part in parts.items()
        if folder.owns(name) and not any(has_changed(path, stamp) for path, stamp in part["stamps"].items())
    }


@contextmanager
def _detecting(model: Path, paths: list[str], address: str | None, options: dict[str, Any]) -> Iterator[Iterable[Any]]:
    """One Arrow table for each block of `paths`, as the workers finish them."""
    if not paths:
        yield []
        return
    ray = require("ray")
    starts_ray = not ray.is_initialized()
    try:
        if starts_ray:
            with private_ray() if address is None else nullcontext(), _keeping_sigterm_handler():
                ray.init(address or "local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
        yield _map_workers(model, paths, options).iter_batches(batch_size=None, batch_format="pyarrow")
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise DeployError(f"Ray failed with {type(error).__name__}: {brief(error)}") from error
    finally:
        if starts_ray:
            ray.shutdown()


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Ray installs one that prints a native stack trace, as if an ordinary stop were a crash."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _map_workers(model: Path, paths: list[str], options: dict[str, Any]) -> Any:
    ray, arrow = require("ray"), require("pyarrow")
    on_gpu, threads, resources = _needs_gpu(model, options), options.get("threads") or 1, ray.cluster_resources()
    workers = int(resources.get("GPU", 0) if on_gpu else resources.get("CPU", 0) // threads)
    if workers < 1:
        raise DeployError(f"The Ray cluster has no {'GPU' if on_gpu else f'{threads} CPUs'} to run this model on.")
    step = min(IMAGES_PER_BLOCK, math.ceil(len(paths) / (4 * workers)))
    tables = [arrow.table({"path": paths[start : start + step]}) for start in range(0, len(paths), step)]
    files = {path.name: path.read_bytes() for path in model_files(model) if path is model or path.exists()}
    return ray.data.from_arrow(tables).map_batches(
        Worker,
        fn_constructor_args=([ray.put(files)], {**options, "threads": threads}),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=min(workers, len(tables))),
        num_cpus=threads,
        num_gpus=int(on_gpu),
    )


def _save_part(folder: OutputFolder, name: Path, table: Any, max_det: int) -> Record:
    """Written here rather than by the workers: a retried task cannot leave a row twice, and `folder` can be local."""
    part = {
        "part": name.name,
        "stamps": {path: stamp_of(path) for path in table["path"].to_pylist()},
        "rows": len(table),
        "capped": sum(len(ids) >= max_det for ids in table["class_id"].drop_null().to_pylist()),
        "errors": table["error"].drop_null().to_pylist(),
    }
    data = io.BytesIO()
    require("pyarrow.parquet").write_table(table, data)
    folder.note_progress(part)  # first, so that the name never has the note of an older file
    folder.write(name, data.getvalue())
    return part
