"""Reading inputs with a clear error, and writing outputs whole or not at all."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mqa_deploy.core.errors import DeployError

PathLike = str | os.PathLike[str]

# Protobuf's own limit, and ten times the largest YOLO26.
MAX_MODEL_BYTES = 2 << 30


class WriteError(DeployError):
    """An output could not be written. Later ones would most likely fail too."""


def existing_file(path: PathLike, what: str, max_bytes: int = MAX_MODEL_BYTES) -> Path:
    path = Path(path).expanduser()
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise DeployError(f"{path} {found}; expected {what}. Check the path.")
    size = path.stat().st_size
    if size == 0:
        raise DeployError(f"{path} is empty; expected {what}. Copy it again.")
    if size > max_bytes:
        raise DeployError(f"{path} holds {size >> 20} MiB; the limit for {what} is {max_bytes >> 20} MiB.")
    return path


def check_output(path: Path, *inputs: Path) -> None:
    """Refuse, before any work is done, an output that is a folder or one of the inputs."""
    if path.is_dir():
        raise DeployError(f"The output {path} is a folder; expected a file name.")
    for source in inputs:
        if path.resolve() == source.resolve() or (path.exists() and source.exists() and path.samefile(source)):
            raise DeployError(f"Writing {path} would overwrite {source}. Choose another output name.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explains a failure of the system, such as a full disk, while `path` is written."""
    try:
        yield
    except OSError as error:
        advice = "Check the free space and the permissions there."
        raise WriteError(f"Could not write {path}: {error.strerror or error}. {advice}") from error


@contextmanager
def staged(path: Path, tag: str | None = None) -> Iterator[Path]:
    """A scratch path that takes the place of `path` only if the block ends normally.

    A `tag` fixes the scratch name, so that the next attempt uses up the file that a killed one left.
    """
    scratch = path.with_name(f".partial-{tag or uuid.uuid4().hex[:12]}{path.suffix}")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            scratch.replace(path)
        finally:
            if scratch.exists():
                scratch.unlink()


def write_files(contents: dict[Path, bytes], durable: bool = True) -> None:
    """Write every file before any replaces an older one. `durable` also survives a power cut."""
    with ExitStack() as stack:
        for path, data in contents.items():
            with stack.enter_context(staged(path)).open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def sha256_of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
