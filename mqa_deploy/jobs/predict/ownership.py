"""Which files in an output folder are one job's own: written by it, and unchanged since.

A claim is recorded before the file is written, so a kill never leaves an output without an owner. A finished file is
claimed by its checksum. A growing file has none yet, so a marker names the last job that began it.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from mqa_deploy.core.files import sha256, sha256_of_file, staged
from mqa_deploy.jobs.predict.growing import JsonLines, read_lines

NOTES = ".mqa-deploy"
GROWING = "growing"


class Ownership:
    _claims: JsonLines

    def __init__(self, folder: Path, job: str) -> None:
        self._folder = folder
        self._job = job
        self._path = folder / NOTES / f"{job}.files"
        self._own = self._claims_that_hold()

    def owns(self, name: Path) -> bool:
        """The answer is for the folder as it stood when the run began."""
        return name in self._own

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Claims can be made inside this block. Those that no longer hold are dropped, so the list stays short."""
        with staged(self._path, tag=self._job) as scratch, closing(JsonLines(scratch)) as kept:
            kept.add({"name": name.as_posix(), "state": state} for name, state in self._own.items())
            kept.commit()
        self._claims = JsonLines(self._path, keep=kept.size)
        with closing(self._claims):
            yield

    def claim(self, name: Path, checksum: str) -> None:
        self._claims.log({"name": name.as_posix(), "state": checksum})
        self._marker(name).unlink(missing_ok=True)

    def claim_growing(self, name: Path) -> None:
        self._claims.log({"name": name.as_posix(), "state": GROWING})
        with staged(self._marker(name), tag=self._job) as scratch:
            scratch.write_text(self._job)

    def finish_growing(self, name: Path) -> None:
        path = self._folder / name
        self.claim(name, sha256_of_file(path) if path.exists() else "removed")

    def _claims_that_hold(self) -> dict[Path, str]:
        """The present state of each file that this job has claimed in that very state."""
        claimed_states: dict[Path, set[str]] = {}
        for record, _ in read_lines(self._path):
            claimed_states.setdefault(Path(record.get("name", "")), set()).add(record.get("state", ""))
        own = {}
        for name, claimed in claimed_states.items():
            state = self._state_of(name)
            if state is not None and state in claimed:
                own[name] = state
        return own

    def _state_of(self, name: Path) -> str | None:
        """What a claim on this file must say to hold. None if no claim of this job can."""
        path, marker = self._folder / name, self._marker(name)
        with suppress(OSError):
            if path.is_file() and not path.is_symlink():
                if not marker.exists():
                    return sha256_of_file(path)
                if marker.read_bytes() == self._job.encode():
                    return GROWING
        return None

    def _marker(self, name: Path) -> Path:
        return self._folder / NOTES / f"{sha256(os.fsencode(name))[:32]}.{GROWING}"
