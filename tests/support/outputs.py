"""Making predict's inputs, and reading its outputs."""

import json
from pathlib import Path

import cv2

from tests.support.videos import frame_number


def put(path, seed=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), frame_number(10 * seed))


def contents(folder):
    """Every file but predict's own notes, by name."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and ".mqa-deploy" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]
