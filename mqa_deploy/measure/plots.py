"""Figures. Class names and paths are drawn as they are, never read as maths."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import write_files
from mqa_deploy.runtime.tasks.coco_scores import Accuracy
from mqa_deploy.runtime.tasks.drawing import font_file_for

# With more classes than this, their curves are grey and have no names.
LEGEND_CLASSES = 12


class TradeOffPoint(NamedTuple):
    name: str
    latency_ms: float
    map_points: float
    spread_points: float
    is_pareto: bool


def check_plot_name(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise DeployError(f"The plot is named {path.name}; expected a name ending in .png, .svg or .pdf.")


@contextmanager
def figure(path: Path, size: tuple[float, float] = (7, 4.5)) -> Iterator[Any]:
    """Yields the axes, and writes the file when the block ends."""
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        axes = Figure(size, layout="constrained").subplots()
        axes.grid(alpha=0.3)
        axes.set_axisbelow(True)
        yield axes
        buffer = io.BytesIO()
        axes.figure.savefig(buffer, format=path.suffix[1:].lower(), dpi=110)  # type: ignore[union-attr]
    write_files({path: buffer.getvalue()})


def plot_precision_recall(accuracy: Accuracy, path: Path) -> None:
    recall = np.linspace(0, 1, accuracy.precision50.shape[1])
    by_class = zip(accuracy.by_class, accuracy.precision50, strict=True)
    curves = [(row, curve) for row, curve in by_class if row["objects"]]
    with figure(path) as axes:
        for row, curve in curves:
            if len(curves) <= LEGEND_CLASSES:
                # The space keeps a name such as "_x" in the legend, which leaves out labels that start with "_".
                axes.plot(recall, curve, linewidth=1, label=f" {row['name']} {row['map50']:.3f}")
            else:
                axes.plot(recall, curve, linewidth=1, color="0.8")
        mean = np.mean([curve for _, curve in curves], axis=0)
        axes.plot(recall, mean, color="navy", linewidth=2.5, label=f" all classes {accuracy.map50:.3f}")
        axes.set(
            xlabel="Recall", ylabel="Precision", title="Precision and recall at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02)
        )
        for text in axes.legend(loc="lower left").get_texts():
            if file := font_file_for(text.get_text()):
                text.set_fontproperties(Path(file))


def plot_trade_off(points: Sequence[TradeOffPoint], title: str, path: Path) -> None:
    """mAP against latency, with a line through the Pareto front."""
    front = sorted((point.latency_ms, point.map_points) for point in points if point.is_pareto)
    with figure(path) as axes:
        axes.plot([ms for ms, _ in front], [score for _, score in front], "--", color="tab:blue", linewidth=1)
        for point in points:
            place = (point.latency_ms, point.map_points)
            colour = "tab:blue" if point.is_pareto else "0.5"
            axes.errorbar(*place, point.spread_points, fmt="o", color=colour, capsize=3)
            axes.annotate(point.name, place, xytext=(5, 5), textcoords="offset points", fontsize=8)
        axes.margins(0.18)
        axes.set(xlabel="Frame to boxes, ms", ylabel="mAP50-95")
        axes.set_title(title, fontsize=9)
