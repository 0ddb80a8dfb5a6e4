"""The --save folder: which of its files a job may replace, and how far the job has got.

Each job keeps its notes in the folder's `.mqa-deploy/`:

    JOB.files       the files that it wrote (see `ownership`)
    JOB.inputs      the size and time of each file that it read
    JOB.progress    the work that it has finished, for --resume
    JOB.lock        held while it runs

A job is one model with one set of sources and detection options. JOB is a hash of those, from `job_id`.
"""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import WriteError, existing_file, sha256, sha256_of_file, staged, writing
from mqa_deploy.jobs.predict.growing import JsonLines, Record, read_lines
from mqa_deploy.jobs.predict.inputs import absolute, stamp_of
from mqa_deploy.jobs.predict.ownership import NOTES, Ownership
from mqa_deploy.runtime.media.urls import is_web_url

FORMATS = ("json", "coco", "yolo")
# These choose where a model runs, not what it finds.
DEVICE_OPTIONS = ("device", "threads")


@dataclass(frozen=True)
class Saving:
    folder: Path
    job: str
    """From `job_id`."""
    formats: Sequence[str] = ("json",)
    drawn: bool = True
    """Whether annotated copies are saved."""
    overwrite: bool = False
    resume: bool = False


def job_id(model: Path, sources: Sequence[str | Path], options: dict[str, Any]) -> str:
    """The same for two runs of one model's content, on the same sources, with the same detection options."""
    facts = {
        "model": sha256_of_file(existing_file(model, "a model")),
        "sources": sorted({str(source if is_web_url(source) else absolute(source)) for source in sources}),
        "options": {name: value for name, value in options.items() if name not in DEVICE_OPTIONS},
    }
    return sha256(json.dumps(facts, sort_keys=True, default=str).encode())[:16]


class OutputFolder:
    """Made by `open_folder`. Every `name` is a path from the folder."""

    def __init__(self, saving: Saving, ownership: Ownership, progress: JsonLines, finished: list[Record]) -> None:
        self.path = saving.folder
        self.saving = saving
        self.finished = finished
        """With --resume, what earlier runs gave to `note_progress`."""
        self._ownership = ownership
        self._progress = progress

    def owns(self, name: Path) -> bool:
        """Whether, when the run began, the file was there and as this job had written it."""
        return self._ownership.owns(name)

    def note_progress(self, note: Record) -> None:
        self._progress.log(note)

    def write(self, name: Path, data: bytes) -> None:
        """The file appears whole or not at all."""
        _check_replaceable(self.saving, self._ownership, [name])
        self._ownership.claim(name, sha256(data))
        with staged(self.path / name, tag=self.saving.job) as scratch:
            scratch.write_bytes(data)

    def remove(self, name: Path) -> None:
        _check_replaceable(self.saving, self._ownership, [name])
        with writing(self.path / name):
            (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def growing(self, name: Path, keep: bool = False) -> Iterator[Path]:
        """The path of a file that is written in place. Unless `keep` is set, an older one is removed first."""
        path = self.path / name
        if not keep:
            self.remove(name)  # not emptied, since it may be a link to some other file
        self._ownership.claim_growing(name)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield path
        finally:
            with suppress(OSError, WriteError):  # on a full disk, the claim on the growing file stands
                self._ownership.finish_growing(name)


@contextmanager
def open_folder(
    saving: Saving, outputs: Sequence[Path], inputs: Sequence[Path], plan: Record
) -> Iterator[OutputFolder]:
    """Refuses, before anything is written, a job whose `outputs` would replace what they should not.

    `plan` holds whatever else must be the same for --resume to carry on.
    """
    _check_names(saving.folder, outputs, inputs)
    ownership = Ownership(saving.folder, saving.job)
    _check_replaceable(saving, ownership, outputs)
    notes = saving.folder / NOTES
    with writing(notes):
        notes.mkdir(parents=True, exist_ok=True)
    with _locked(notes / f"{saving.job}.lock"):
        _check_and_note_inputs(saving, outputs, inputs, notes / f"{saving.job}.inputs")
        progress_path = notes / f"{saving.job}.progress"
        finished, size = _read_progress(progress_path, plan) if saving.resume else ([], 0)
        with ownership.recording(), closing(JsonLines(progress_path, keep=size)) as progress:
            if not size:
                progress.log(plan)
            yield OutputFolder(saving, ownership, progress, finished)


def _check_names(folder: Path, outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Refuses what not even --overwrite allows."""
    if folder.exists() and not folder.is_dir():
        raise DeployError(f"--save {folder} is a file; expected a folder.")
    for name, count in Counter(outputs).items():
        if count > 1:
            raise DeployError(f"Two inputs would both be saved as {name}. Rename one.")
    existing = [folder / name for name in outputs if (folder / name).exists()]
    if not existing:
        return
    real_inputs = {os.path.realpath(file) for file in inputs}
    for path in existing:
        if os.path.realpath(path) in real_inputs:
            raise DeployError(f"Saving there would overwrite the input {path}. Choose another --save folder.")
        if path.is_dir():
            raise DeployError(f"The output {path} is a folder; expected a file. Choose another --save folder.")


def _check_replaceable(saving: Saving, ownership: Ownership, names: Sequence[Path]) -> None:
    if saving.overwrite:
        return
    if foreign := [name for name in names if not ownership.owns(name) and os.path.lexists(saving.folder / name)]:
        more = f" and {len(foreign) - 1} more file(s)" if len(foreign) > 1 else ""
        raise WriteError(
            f"Saving would replace {saving.folder / foreign[0]}{more}, which changed or did not come from this job "
            "(the same model, sources and detection options). Choose another --save folder, or add --overwrite."
        )


def _check_and_note_inputs(saving: Saving, outputs: Sequence[Path], inputs: Sequence[Path], note: Path) -> None:
    """A source that now holds other files, as a camera's card does, is not the same job, whatever its name."""
    earlier = json.loads(note.read_bytes()) if note.exists() else {}
    stamps = {str(absolute(file)): stamp_of(file) for file in inputs}
    would_replace = any(os.path.lexists(saving.folder / name) for name in outputs)
    different = [file for file, stamp in earlier.items() if stamps.get(file) != stamp]
    if different and would_replace and not (saving.overwrite or saving.resume):
        raise WriteError(
            f"{saving.folder} holds the results of {different[0]}, which has since changed or gone, and saving would "
            "replace them. Choose another --save folder, or add --overwrite."
        )
    if saving.resume:  # the results of inputs that have gone are kept, and so are their stamps
        stamps = earlier | stamps
    with staged(note, tag=saving.job) as scratch:
        scratch.write_text(json.dumps(stamps))


def _read_progress(path: Path, plan: Record) -> tuple[list[Record], int]:
    """The records after the first, which is the plan, and the size of the file's sound part."""
    lines = list(read_lines(path))
    if not lines:
        return [], 0
    records = [record for record, _ in lines]
    for key, wanted in plan.items():
        if records[0].get(key) != wanted:
            raise DeployError(
                f"The earlier run had {key} {records[0].get(key)}, and this one has {wanted}. "
                "Give --resume what the earlier run had, or leave it out to start again."
            )
    _, end_of_last_line = lines[-1]
    return records[1:], end_of_last_line


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system drops the lock when the process ends, however it ends."""
    with writing(path):
        file = path.open("wb")
    with file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DeployError(f"This job is already saving to {path.parents[1]}. Let it end, or stop it.") from None
            except OSError:
                pass  # some network file systems have no locks
        yield
