"""What an ablation varies, and what it keeps fixed."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import existing_file, sha256_of_file, write_files
from mqa_deploy.models.graft import Plan

POSITIONS = ("p5", "p4", "backbone-p4", "p4,p5")
WINDOWS = (4, 7, 8, 14)


@dataclass(frozen=True)
class Study:
    checkpoint: Path
    vary: str = "window"
    values: Sequence[str] = ()
    """The windows or positions to try. Empty for the usual ones."""
    plan: Plan = field(default_factory=lambda: Plan(at=("p4", "p5")))
    """What stays fixed about the blocks."""
    data: Path | None = None
    """None measures latency only."""
    seeds: Sequence[int] = (0, 1, 2)
    target: str = "cpu"
    precision: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `train`."""

    def variants(self) -> dict[str, Plan | None]:
        """By name: the model without blocks, each value, and attention over the whole map as a control."""
        if self.vary == "position":
            plans = {f"at {at}": replace(self.plan, at=at.split(",")) for at in self.values or POSITIONS}
        elif self.vary == "window" and all(str(value).isdecimal() for value in self.values):
            plans = {f"window {size}": replace(self.plan, windows=(int(size),)) for size in self.values or WINDOWS}
        else:
            raise DeployError(f"Got --vary {self.vary} {list(self.values)}; expected window with sizes, or position.")
        return {"no attention": None, **plans, "global": replace(self.plan, windows=(None,), shift=False)}

    def claim(self, folder: Path) -> None:
        """Note the settings in `folder`, so that runs made under other settings are never mixed in."""
        settings = asdict(self)
        settings["checkpoint"] = sha256_of_file(existing_file(self.checkpoint, "a checkpoint"))
        settings["data"] = self.data.resolve() if self.data else None
        settings["seeds"] = settings["values"] = 0  # blanked, since more of these may be added later
        text = json.dumps(settings, default=str, sort_keys=True)
        note = folder / "study.json"
        if note.exists() and note.read_text() != text:
            raise DeployError(
                f"{folder} holds a study with other settings. Repeat those to resume, or choose a new folder."
            )
        write_files({note: text.encode()})
