"""Finding the pictures and videos that a file, folder or glob names."""

import glob
import os
from pathlib import Path

from mqa_deploy.errors import DeployError
from mqa_deploy.files import PathLike

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pgm", ".png", ".ppm"}
    | {".tif", ".tiff", ".webp"}
)
VIDEO_SUFFIXES = frozenset({".asf", ".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"})


def is_video(path: PathLike) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def names_many(source: PathLike) -> bool:
    """Whether `source` is a folder or a glob. A file that exists is never taken for a glob."""
    path = Path(source).expanduser()
    return path.is_dir() or (glob.has_magic(str(path)) and not path.exists())


def find_files(source: PathLike, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Sorted, subfolders included. Hidden files, such as macOS's `._` twins, are passed over."""
    path = Path(source).expanduser()
    if not names_many(path):
        if not path.exists():
            raise DeployError(f"{path} does not exist; expected a file, a folder or a glob. Check the path.")
        return [path]
    pattern = f"{glob.escape(str(path))}{os.sep}**" if path.is_dir() else str(path)
    matches = map(Path, glob.iglob(pattern, recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    found = sorted((match for match in matches if match.suffix.lower() in suffixes and not match.is_dir()), key=str)
    if not found:
        raise DeployError(f"Found nothing to read in {path}; expected files ending in {', '.join(sorted(suffixes))}.")
    return found
