"""`predict` over many machines, on Ray Data."""

import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mqa_deploy.errors import DeployError, DeviceError, brief
from mqa_deploy.extras import require
from mqa_deploy.runtime import Detector
from mqa_deploy.runtime.artefacts import kind_of, sidecar_of
from mqa_deploy.runtime.backends import Placing

# The most work that a worker's death can cost.
PICTURES_PER_BLOCK = 1024


@dataclass(frozen=True)
class Outcome:
    pictures: int
    errors: list[str]


class Worker:
    """One Detector for each Ray actor. The model travels through Ray, so only the pictures need shared storage."""

    def __init__(self, model_files: Any, options: dict[str, Any]) -> None:
        files: dict[str, bytes] = require("ray").get(model_files[0])
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            self._detect = Detector(Path(folder, next(iter(files))), **options)
        # A replacement that fails before it has finished anything shows that one more would fail too.
        self._is_worth_replacing = not require("ray").get_runtime_context().was_current_actor_reconstructed

    def __call__(self, batch: Any) -> Any:
        rows = []
        for path in batch["path"].to_pylist():
            try:
                found = self._detect(path)
                columns = {key: getattr(found, key).tolist() for key in ("xyxy", "confidence", "class_id")}
                size = dict(zip(("height", "width"), found.image_size, strict=True))
                rows.append({"path": path, **size, **columns, "class_name": found.class_name})
            except DeviceError:
                # After some CUDA errors nothing more runs in this process. Ray gives its images to a new one.
                if self._is_worth_replacing:
                    os._exit(1)
                raise
            except DeployError as error:
                rows.append({"path": path, "error": str(error)})
        self._is_worth_replacing = True
        return require("pyarrow").Table.from_pylist(rows, _schema())


def _schema() -> Any:
    arrow = require("pyarrow")
    number, integer, text = arrow.float32(), arrow.int32(), arrow.string()
    columns = {"xyxy": arrow.list_(number), "confidence": number, "class_id": integer, "class_name": text}
    lists = [(name, arrow.list_(kind)) for name, kind in columns.items()]
    return arrow.schema([("path", text), ("height", integer), ("width", integer), *lists, ("error", text)])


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
    model: Path, pictures: Sequence[Path], output: Path, address: str | None, options: dict[str, Any]
) -> Outcome:
    """Write one Parquet row for each picture into the new folder `output`. With no address, Ray starts here."""
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise DeployError(f"{output} is not empty, and old Parquet files would mix with the new. Choose a new folder.")
    ray, arrow = require("ray"), require("pyarrow")
    on_gpu = kind_of(model) == "tensorrt" or str(options.get("device")).startswith("cuda")
    if Placing(options.get("device")).gpu:
        raise DeployError(
            f"Got --device {options['device']} with --ray, which gives each worker a GPU of its own. "
            "Use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES where Ray is started."
        )
    if not on_gpu:
        Detector(model, **options).close()  # a bad model or option is reported here, once
    files = {path.name: path.read_bytes() for path in (model, sidecar_of(model)) if path is model or path.exists()}
    scratch = output.absolute().with_name(f".partial-{uuid.uuid4().hex[:12]}")
    starts_ray = not ray.is_initialized()
    try:
        if starts_ray:
            with private_ray() if address is None else nullcontext():
                ray.init(address or "local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
        resources = ray.cluster_resources()
        threads = options.get("threads") or 1
        workers = int(resources.get("GPU", 0) if on_gpu else resources.get("CPU", 0) // threads)
        if workers < 1:
            raise DeployError(f"The Ray cluster has no {'GPU' if on_gpu else f'{threads} CPUs'} to run this model on.")
        blocks = max(-(-len(pictures) // PICTURES_PER_BLOCK), min(4 * workers, len(pictures)))
        paths = [str(picture.absolute()) for picture in pictures]
        step = -(-len(paths) // blocks)
        tables = [arrow.table({"path": paths[start : start + step]}) for start in range(0, len(paths), step)]
        results = ray.data.from_arrow(tables).map_batches(
            Worker,
            fn_constructor_args=([ray.put(files)], {**options, "threads": threads}),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=min(workers, len(tables))),
            num_cpus=threads,
            num_gpus=int(on_gpu),
        )
        outcome = _write(results.iter_batches(batch_size=None, batch_format="pyarrow"), scratch)
        scratch.replace(output)
        return outcome
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise DeployError(f"Ray failed with {type(error).__name__}: {brief(error)}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if starts_ray:
            ray.shutdown()


def _write(tables: Any, folder: Path) -> Outcome:
    """Written here rather than by the workers: a retried task cannot leave a row twice, and `folder` can be local."""
    parquet, count, errors = require("pyarrow.parquet"), 0, []
    folder.mkdir(parents=True)
    with parquet.ParquetWriter(folder / "detections.parquet", _schema()) as writer:
        for table in tables:
            writer.write_table(table)
            count += len(table)
            errors += table["error"].drop_null().to_pylist()
    return Outcome(count, errors)
