"""Figures. Class names and paths are drawn as they are, never read as maths."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import write_files
from mqa_deploy.runtime.tasks.coco_scores import Accuracy
from mqa_deploy.runtime.tasks.drawing import font_file_for

LEGEND_CLASSES = 12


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
    curves = [
        (row, curve) for row, curve in zip(accuracy.by_class, accuracy.precision50, strict=True) if row["objects"]
    ]
    with figure(path) as axes:
        for row, curve in curves:
            named = {"label": f" {row['name']} {row['map50']:.3f}"}
            axes.plot(recall, curve, linewidth=1, **(named if len(curves) <= LEGEND_CLASSES else {"color": "0.8"}))
        mean = np.mean([curve for _, curve in curves], axis=0)
        axes.plot(recall, mean, color="navy", linewidth=2.5, label=f" all classes {accuracy.map50:.3f}")
        axes.set(
            xlabel="Recall", ylabel="Precision", title="Precision and recall at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02)
        )
        for text in axes.legend(loc="lower left").get_texts():
            if file := font_file_for(text.get_text()):
                text.set_fontproperties(Path(file))


def plot_trade_off(points: Sequence[tuple[str, float, float, float, bool]], title: str, path: Path) -> None:
    """Each point is (name, milliseconds, mAP, its spread, whether it is on the Pareto front)."""
    with figure(path) as axes:
        front = sorted((ms, score) for _, ms, score, _, is_best in points if is_best)
        axes.plot(*zip(*front, strict=True), color="tab:blue", linewidth=1, linestyle="--")
        for name, ms, score, spread, is_best in points:
            axes.errorbar(ms, score, spread, fmt="o", color="tab:blue" if is_best else "0.5", capsize=3)
            axes.annotate(name, (ms, score), xytext=(5, 5), textcoords="offset points", fontsize=8)
        axes.margins(0.18)
        axes.set(xlabel="Frame to boxes, ms", ylabel="mAP50-95")
        axes.set_title(title, fontsize=9)
