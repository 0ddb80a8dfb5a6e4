"""One run of a job on a Ray cluster.

The images are split into blocks. A worker turns each block into a table, which is saved as one Parquet file, a "part".
"""

import io
import math
import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.extras import require
from mqa_deploy.core.targets import model_files, target_of
from mqa_deploy.jobs.predict.folder import OutputFolder, Saving, open_folder
from mqa_deploy.jobs.predict.growing import Record
from mqa_deploy.jobs.predict.inputs import Inputs, has_changed, stamp_of
from mqa_deploy.jobs.predict.ray_cluster import connected, outlasting_new_threads
from mqa_deploy.jobs.predict.ray_worker import Worker, record_of
from mqa_deploy.jobs.predict.report import Reporter
from mqa_deploy.runtime import Detector
from mqa_deploy.runtime.backends import DeviceOptions

# The most work that a worker's death can cost.
IMAGES_PER_BLOCK = 1024
# With several blocks each, the workers finish at about the same time.
BLOCKS_PER_WORKER = 4
PART_NAME = re.compile(r"detections(-\d+)?\.parquet")


def run_on_ray(
    model: Path,
    inputs: Inputs,
    saving: Saving,
    address: str | None,
    detector_options: dict[str, Any],
    reporter: Reporter,
) -> None:
    """Write one Parquet row for each image. With no address, Ray starts on this machine."""
    if inputs.videos:
        raise DeployError(f"--ray takes images only, and {inputs.videos[0].path} is a video. Run videos without it.")
    _check_model(model, detector_options)
    old_parts = _old_parts(saving.folder)
    with open_folder(saving, old_parts, inputs.files, {"--format": "parquet"}) as folder:
        kept = _finished_parts(folder)
        done = {path for note in kept.values() for path in note["stamps"]}
        paths = [str(file.absolute()) for file in inputs.files]
        waiting = [path for path in paths if path not in done]
        tally = _Tally(reporter, files_wanted=len(done) + len(waiting))
        for note in kept.values():
            tally.add(note)
        with _detecting(model, waiting, address, detector_options) as tables:
            # Old results go only now, when the cluster is known to be there.
            for name in set(old_parts) - set(kept):
                folder.remove(name)
            _save_tables(tables, folder, _free_names(taken=kept), tally, reporter)


class _Tally:
    """Adds the note on each part to the caller's totals."""

    def __init__(self, reporter: Reporter, files_wanted: int) -> None:
        self._reporter = reporter
        self._files_wanted = files_wanted
        self._files_done = 0
        self._start = time.perf_counter()
        reporter.totals.runs_on = "Ray"
        reporter.totals.how_far = f"0 of {files_wanted} files"

    def add(self, note: Record) -> None:
        self._files_done += len(note["stamps"])
        totals = self._reporter.totals
        totals.images += note["rows"]
        totals.objects += note.get("objects", 0)  # release 0.1.0 did not note them
        totals.capped += note["capped"]
        totals.how_far = f"{self._files_done} of {self._files_wanted} files"
        totals.seconds = time.perf_counter() - self._start
        for message in note["errors"]:
            self._reporter.bad_input(DeployError(message))
        self._reporter.progress(f"Finished {totals.how_far}")


def _needs_gpu(model: Path, detector_options: dict[str, Any]) -> bool:
    device = detector_options["device"] or ""
    return target_of(model).needs_gpu or device.startswith("cuda")


def _check_model(model: Path, detector_options: dict[str, Any]) -> None:
    device = detector_options["device"]
    if DeviceOptions(device).gpu not in (None, 0):
        raise DeployError(
            f"Got --device {device} with --ray, which gives each worker a GPU of its own. "
            "Use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES where Ray is started."
        )
    if not _needs_gpu(model, detector_options):
        Detector(model, **detector_options).close()  # a bad model or option is reported here, once


def _old_parts(folder: Path) -> list[Path]:
    """A reader takes every file in the folder for a part of the table, so the folder may hold nothing else."""
    if not folder.is_dir():
        return []
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith((".", "_")))
    for name in names:
        if not PART_NAME.fullmatch(name):
            raise DeployError(f"{folder} is not empty, and {name} would mix with the Parquet. Choose a new folder.")
    return [Path(name) for name in names]


def _finished_parts(folder: OutputFolder) -> dict[Path, Record]:
    """The notes on earlier runs' files that are intact, and whose images have not changed."""
    notes = {Path(note["part"]): note for note in folder.finished}
    return {
        name: note
        for name, note in notes.items()
        if folder.owns(name) and not any(has_changed(path, stamp) for path, stamp in note["stamps"].items())
    }


def _free_names(taken: Collection[Path]) -> Iterator[Path]:
    for number in count():
        name = Path(f"detections-{number:06}.parquet")
        if name not in taken:
            yield name


@contextmanager
def _detecting(
    model: Path, paths: list[str], address: str | None, detector_options: dict[str, Any]
) -> Iterator[Iterable[Any]]:
    """One Arrow table for each block of `paths`, as the workers finish them."""
    if not paths:
        yield []
        return
    with connected(address):
        dataset = _map_workers(model, paths, detector_options)
        dataset.context.enable_progress_bars = False  # the caller's `progress` takes their place
        batches = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
        with outlasting_new_threads(), closing(iter(batches)) as tables:
            yield tables


def _map_workers(model: Path, paths: list[str], detector_options: dict[str, Any]) -> Any:
    ray = require("ray")
    on_gpu = _needs_gpu(model, detector_options)
    threads = detector_options["threads"] or 1
    workers = _count_workers(on_gpu, threads)
    blocks = _split_into_blocks(paths, workers)
    # A missing sidecar is left for the worker's Detector to explain.
    files = {path.name: path.read_bytes() for path in model_files(model) if path == model or path.exists()}
    return ray.data.from_arrow(blocks).map_batches(
        Worker,
        fn_constructor_args=([ray.put(files)], {**detector_options, "threads": threads}),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=min(workers, len(blocks))),
        num_cpus=threads,
        num_gpus=1 if on_gpu else 0,
    )


def _count_workers(on_gpu: bool, threads: int) -> int:
    resources = require("ray").cluster_resources()
    workers = int(resources.get("GPU", 0) if on_gpu else resources.get("CPU", 0) // threads)
    if workers < 1:
        needed = "GPU" if on_gpu else f"{threads} CPUs"
        raise DeployError(f"The Ray cluster has no {needed} to run this model on.")
    return workers


def _split_into_blocks(paths: list[str], workers: int) -> list[Any]:
    arrow = require("pyarrow")
    size = min(IMAGES_PER_BLOCK, math.ceil(len(paths) / (BLOCKS_PER_WORKER * workers)))
    return [arrow.table({"path": paths[start : start + size]}) for start in range(0, len(paths), size)]


def _save_tables(
    tables: Iterable[Any], folder: OutputFolder, names: Iterator[Path], tally: _Tally, reporter: Reporter
) -> None:
    try:
        for table in tables:
            tally.add(_save_part(folder, next(names), table, reporter.max_det))
            if reporter.on_record:
                for row in table.to_pylist():
                    if row["error"] is None:
                        reporter.on_record(record_of(row))
    except BaseException:
        reporter.stopped()
        raise


def _save_part(folder: OutputFolder, name: Path, table: Any, max_det: int) -> Record:
    """Written here rather than by the workers: a retried task cannot leave a row twice, and `folder` can be local."""
    object_counts = [len(ids) for ids in table["class_id"].drop_null().to_pylist()]
    note = {
        "part": name.name,
        "stamps": {path: stamp_of(path) for path in table["path"].to_pylist()},
        "rows": len(table),
        "objects": sum(object_counts),
        "capped": len([objects for objects in object_counts if objects >= max_det]),
        "errors": table["error"].drop_null().to_pylist(),
    }
    data = io.BytesIO()
    require("pyarrow.parquet").write_table(table, data)
    folder.note_progress(note)  # first, so that the name never has the note of an older file
    folder.write(name, data.getvalue())
    return note
