"""A bounded folder of compiled models. It only saves time, so a folder that cannot be written is no error."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import write_files

MAX_BYTES = 2 << 30


def cache_folder() -> Path:
    if chosen := os.environ.get("MQA_DEPLOY_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mqa-deploy"


def fetch(key: str) -> bytes | None:
    path = cache_folder() / f"{key}.blob"
    try:
        data = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        path.touch()  # marks it as recently used
    # A damaged model could load and give wrong boxes.
    return data[4:] if data[:4] == _checksum(memoryview(data)[4:]) else None


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def store(key: str, data: bytes) -> None:
    with suppress(OSError, DeployError):
        write_files({cache_folder() / f"{key}.blob": _checksum(data) + data})
        held = 0
        for path in sorted(cache_folder().glob("*.blob"), key=lambda path: -path.stat().st_mtime):
            held += path.stat().st_size
            if held > MAX_BYTES:
                path.unlink()
