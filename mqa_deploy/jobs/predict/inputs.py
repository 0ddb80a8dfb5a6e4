"""The images and videos of one job, and the name that each has under the output folder."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from mqa_deploy.core.errors import DeployError
from mqa_deploy.runtime.media.sources import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    Search,
    is_video,
    names_many,
    nothing_found,
    search,
    without_repeats,
)
from mqa_deploy.runtime.media.video import VideoFile

SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES

Stamp = list[int] | None


class Input(NamedTuple):
    path: Path
    name: Path
    """Its path from the folder that holds all the job's inputs."""


@dataclass(frozen=True)
class Inputs:
    images: list[Input]
    videos: list[Input]
    root: str = ""
    """The deepest folder that holds them all."""
    problems: list[str] = field(default_factory=list)
    """What the search had to pass over."""
    remote: VideoFile | None = None
    """The one video, already open, when the source is a URL."""

    @property
    def files(self) -> list[Path]:
        return [] if self.remote else [one.path for one in self.images + self.videos]


def find_inputs(sources: Sequence[str], output: Path | None = None) -> Inputs:
    """`output` is the --save folder, which a search from above it leaves out."""
    files, problems = _search_all(sources, output)
    root = os.path.commonpath({absolute(file).parent for file in files})
    inputs = [Input(file, absolute(file).relative_to(root)) for file in files]
    images = [one for one in inputs if not is_video(one.path)]
    videos = [one for one in inputs if is_video(one.path)]
    return Inputs(images, videos, root, problems)


def _search_all(sources: Sequence[str], output: Path | None) -> Search:
    found: list[Path] = []
    problems: list[str] = []
    for source in sources:
        files, skipped = search(source, SUFFIXES)
        if not files and not skipped:
            raise nothing_found(source, SUFFIXES, [])
        if output and _searches_through(source, output):
            files = _outside(output, files)
        found += files
        problems += skipped
    if not found:
        reason = " ".join(problems) or "Every match is in the --save folder."
        raise DeployError(f"Found nothing to read. {reason}")
    return Search(without_repeats(found), list(dict.fromkeys(problems)))


def remote_input(video: VideoFile) -> Inputs:
    """The video at a URL, named after the last part of its address."""
    last_part = PurePosixPath(unquote(urlsplit(str(video.path)).path)).name
    name = Path(last_part.lstrip(".").replace("\0", "") or "video")
    return Inputs([], [Input(name, name)], remote=video)


def absolute(path: Path | str) -> Path:
    """Unlike `Path.resolve`, this leaves links as the user named them."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def stamp_of(path: Path | str) -> Stamp:
    """A value that changes when the file does. None if it is gone."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def has_changed(path: Path | str, stamp: Stamp) -> bool:
    """An input that was moved away after its turn has not changed: its result is kept."""
    return stamp_of(path) not in (stamp, None)


def _searches_through(source: str, output: Path) -> bool:
    """Whether the search starts above `output`, where it would find an earlier run's annotated copies."""
    if not names_many(source):
        return False
    start = absolute(source)
    if not start.is_dir():
        pattern = Path(source).expanduser()
        start = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    return start.resolve() in output.resolve().parents


def _outside(output: Path, files: list[Path]) -> list[Path]:
    real_output = output.resolve()
    folders = {file.parent for file in files}
    inside = {folder for folder in folders if folder.resolve().is_relative_to(real_output)}
    return [file for file in files if file.parent not in inside]
