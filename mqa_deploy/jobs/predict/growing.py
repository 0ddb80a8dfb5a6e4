"""Files that grow while a job runs, and are valid after every step."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mqa_deploy.core.files import writing

Record = dict[str, Any]


def _to_json(record: Record) -> str:
    return json.dumps(record, ensure_ascii=False)


def read_lines(path: Path) -> Iterator[tuple[Record, int]]:
    """Each record of a JSON Lines file with the offset of its end, up to a line that a kill left unfinished."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                return
            if not line.endswith(b"\n") or not isinstance(record, dict):
                return
            yield record, file.tell()


class JsonLines:
    """One record on each line, after the first `keep` bytes of an existing file.

    What was added since the last `commit` is taken back on closing. That only shortens the file, so it works on a
    full disk too.
    """

    OPENING = CLOSING = b""

    def __init__(self, path: Path, keep: int = 0) -> None:
        self.path = path
        self.size = keep
        """In bytes, without the closing text."""
        self._committed = keep
        with writing(path):
            self._file = path.open("r+b" if keep else "wb", buffering=0)
        try:
            self._cut_back()
            if not keep:
                self._append(self.OPENING)
                self.commit()
        except BaseException:
            self._file.close()
            if not keep:
                path.unlink()
            raise

    def add(self, records: Iterable[Record]) -> None:
        self._append(_encode("".join(_to_json(record) + "\n" for record in records)))

    def commit(self) -> None:
        self._committed = self.size

    def log(self, record: Record) -> None:
        """Add one record, and commit it."""
        self.add([record])
        self.commit()

    def close(self) -> None:
        with self._file:
            self._cut_back()

    def _cut_back(self) -> None:
        """Drop what was not committed."""
        self.size = self._committed
        if self.size == 0:
            with writing(self.path):
                self._file.truncate(0)
            return
        with writing(self.path):
            self._file.truncate(self.size + len(self.CLOSING))
        self._append(b"")  # writes the closing text again

    def _append(self, data: bytes) -> None:
        """The data and the closing text go out in one write, over the closing text that was there."""
        with writing(self.path):
            self._file.seek(self.size)
            rest = data + self.CLOSING
            while rest:
                written = self._file.write(rest)
                rest = rest[written:]
        self.size += len(data)


class JsonArray(JsonLines):
    """The same lines, as one JSON array."""

    OPENING, CLOSING = b"[", b"\n]\n"

    def add(self, records: Iterable[Record]) -> None:
        if rows := ",\n".join(map(_to_json, records)):
            separator = "\n" if self.size == len(self.OPENING) else ",\n"
            self._append(_encode(separator + rows))


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file name that is not valid UTF-8 comes out as a JSON escape
