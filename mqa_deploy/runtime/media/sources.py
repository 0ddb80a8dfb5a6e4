"""Finding the images and videos that a file, folder or glob names."""

import glob
import mimetypes
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike
from mqa_deploy.runtime.media.urls import is_web_url


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


IMAGE_SUFFIXES = _suffixes("apng avif bmp gif jfif jp2 jpe jpeg jpg mpo pbm pgm png pnm ppm tif tiff webp")
VIDEO_SUFFIXES = _suffixes(
    "264 265 3g2 3gp asf avi dav divx dv f4v flv h264 h265 hevc m2t m2ts m2v m4v mjpeg mjpg mkv mov mp4 mpeg mpg mts "
    "mxf ogv qt rm rmvb ts vob webm wmv y4m"
)
# Formats that we do not decode. A search reports them, and any other that the system knows as an image or a video.
UNREAD_SUFFIXES = _suffixes(
    "arw braw cr2 cr3 dcm dib dng exr hdr heic heif hif j2k jxl jxr nef orf pef pfm psd qoi r3d raf rw2 srw tga"
)


class Search(NamedTuple):
    files: list[Path]
    problems: list[str]
    """One message for each kind of thing that was passed over."""


def is_video(path: PathLike) -> bool:
    if is_web_url(path):
        path = urlsplit(str(path)).path  # without the query
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def names_many(source: PathLike) -> bool:
    """Whether `source` is a folder or a glob. A file that exists is never taken for a glob."""
    if is_web_url(source):
        return False
    path = Path(source).expanduser()
    return path.is_dir() or (glob.has_magic(str(path)) and not path.exists())


def find_files(source: PathLike, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[Path]:
    """The files that `search` finds, with a warning about the media that it passed over."""
    files, problems = search(source, suffixes)
    if not files:
        raise nothing_found(source, suffixes, problems)
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return files


def search(source: PathLike, suffixes: frozenset[str]) -> Search:
    """Sorted, subfolders included. Hidden files, such as macOS's `._` twins, are left out."""
    path = Path(source).expanduser()
    if not names_many(path):
        if not path.exists():
            raise DeployError(f"{path} does not exist; expected a file, a folder or a glob. Check the path.")
        return Search([path], [])
    problems: list[str] = []
    if path.is_dir():
        matches = [folder / name for folder, names in _walk(path, problems) for name in names]
    else:
        matches = without_repeats(match for match in _expand(path, problems) if not match.is_dir())
    files, skipped = [], []
    for match in sorted(matches, key=str):
        if match.suffix.lower() in suffixes:
            files.append(match)
        elif _is_media(match.suffix.lower()):
            skipped.append(match)
    return Search(files, problems + _describe_skipped(skipped))


def nothing_found(source: PathLike, suffixes: frozenset[str], problems: list[str]) -> DeployError:
    expected = f"Found nothing to read in {source}; expected files ending in {', '.join(sorted(suffixes))}."
    return DeployError(" ".join([expected, *problems]))


def without_repeats(files: Iterable[Path]) -> list[Path]:
    """Each folder entry once, by whatever routes it was reached. Two links to one file are two entries."""
    real_folder = cache(os.path.realpath)
    first: dict[tuple[str, str], Path] = {}
    for file in files:
        first.setdefault((real_folder(str(file.parent)), file.name), file)
    return list(first.values())


def _walk(top: Path, problems: list[str]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, with its files' names. Links to folders come last, so a folder goes by its own name."""
    waiting = deque([top])
    seen = set()
    while waiting:
        folder = waiting.popleft()
        real_folder = os.path.realpath(folder)
        if real_folder in seen:
            continue
        seen.add(real_folder)
        # Only the first level of os.walk is taken. The queue decides where to go next.
        listing = next(os.walk(folder, onerror=lambda error: problems.append(_describe_unlisted(error))), None)
        if listing is None:
            continue
        _, subfolder_names, file_names = listing
        for name in _visible(sorted(subfolder_names)):
            if (folder / name).is_symlink():
                waiting.append(folder / name)
            else:
                waiting.appendleft(folder / name)
        yield folder, _visible(file_names)


def _visible(names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith(".")]


def _expand(pattern: Path, problems: list[str]) -> Iterator[Path]:
    """A glob's matches. Python's own `**` would follow a loop of links round and round."""
    if "**" not in pattern.parts:
        yield from map(Path, glob.iglob(str(pattern)))  # noqa: PTH207 (Path.glob takes no absolute pattern)
        return
    split = pattern.parts.index("**")
    head = Path(*pattern.parts[:split])
    tail = pattern.parts[split + 1 :] or ("*",)
    for top in filter(Path.is_dir, _expand(head, problems)):
        for folder, _ in _walk(top, problems):
            yield from _expand(Path(glob.escape(str(folder)), *tail), problems)


@cache
def _is_media(suffix: str) -> bool:
    if suffix in IMAGE_SUFFIXES | VIDEO_SUFFIXES | UNREAD_SUFFIXES:
        return True
    kind = mimetypes.guess_type(f"file{suffix}")[0] or ""
    return kind.startswith(("image/", "video/")) and suffix not in (".ico", ".svg")  # those are never photographs


def _describe_skipped(skipped: list[Path]) -> list[str]:
    by_suffix: dict[str, list[Path]] = {}
    for file in skipped:
        by_suffix.setdefault(file.suffix.lower(), []).append(file)
    messages = []
    for suffix, files in by_suffix.items():
        if suffix in VIDEO_SUFFIXES:
            advice = "Only images are read here. Give each video by its own name."
        else:
            advice = "That format is not read. Convert them to JPEG, PNG or MP4, or leave them out with a glob."
        messages.append(f"Skipped {len(files)} {suffix} file(s), such as {files[0]}. {advice}")
    return messages


def _describe_unlisted(error: OSError) -> str:
    return f"Skipped the folder {error.filename}: {error.strerror}. Check its permissions."
