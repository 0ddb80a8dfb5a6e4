"""The JSON reports that the measuring commands write."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mqa_deploy.core.files import PathLike, check_output, write_files
from mqa_deploy.core.targets import model_files


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def check_report(report: Path | None, models: Iterable[Path], other_inputs: Iterable[Path | None] = ()) -> None:
    """Refuse a report that would replace an input. A model's sidecar is one, and has the natural name for a report."""
    if report is None:
        return
    inputs = [file for model in models for file in model_files(model)]
    inputs += [file for file in other_inputs if file is not None]
    check_output(report, *inputs)


def write_json(report: Path, content: Any) -> None:
    text = json.dumps(content, indent=1, ensure_ascii=False, default=str)
    write_files({report: text.encode(errors="backslashreplace")})
