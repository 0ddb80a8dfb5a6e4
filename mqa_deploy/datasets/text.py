"""The text files of a data set."""

from pathlib import Path

from mqa_deploy.core.errors import DeployError


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise DeployError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
