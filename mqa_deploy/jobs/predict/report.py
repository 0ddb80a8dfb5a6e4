"""What the caller of `predict` is told: each record and error as it comes, and the totals at the end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.progress import Progress
from mqa_deploy.jobs.predict.growing import Record


@dataclass
class Predicted:
    """The totals of one call. On Ray, they cover the whole folder, with the blocks that earlier runs finished."""

    folder: Path | None = None
    """Where the results were saved."""
    images: int = 0
    """Images, pages and frames. On Ray it counts rows of Parquet, and an unreadable file has a row too."""
    objects: int = 0
    capped: int = 0
    """How many of the images reached `max_det`, and so may hold more objects."""
    errors: list[str] = field(default_factory=list)
    """One message for each input that could not be read in full."""
    skipped: list[str] = field(default_factory=list)
    """One message for each kind of thing that the search passed over, such as a format that is not read."""
    how_far: str = ""
    """What is finished, with the work of earlier runs, as in "30 of 80 images"."""
    runs_on: str = ""
    """The library, device and precision, or "Ray"."""
    seconds: float = 0.0
    """How long the work took. On this machine, that leaves out opening the model."""
    is_live: bool = False


@dataclass(frozen=True)
class Reporter:
    """Adds to the totals, and calls those of the caller's callbacks that were given."""

    totals: Predicted
    max_det: int
    on_record: Callable[[Record], None] | None
    on_error: Callable[[DeployError], None] | None
    on_stop: Callable[[Predicted], None] | None
    progress: Progress

    def record(self, record: Record) -> None:
        objects = len(record["detections"])
        self.totals.images += 1
        self.totals.objects += objects
        if objects >= self.max_det:
            self.totals.capped += 1
        if self.on_record:
            self.on_record(record)

    def bad_input(self, error: DeployError) -> None:
        self.totals.errors.append(str(error))
        if self.on_error:
            self.on_error(error)

    def skipped(self, message: str) -> None:
        self.totals.skipped.append(message)
        if self.on_error:
            self.on_error(DeployError(message))

    def stopped(self) -> None:
        """For whatever ends the work early: a signal, a full disk, a closed pipe or a failed GPU."""
        if self.on_stop:
            self.on_stop(self.totals)
