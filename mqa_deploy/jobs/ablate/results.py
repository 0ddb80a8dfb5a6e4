"""An ablation's figures for each variant, averaged over the seeds."""

from dataclasses import dataclass, field, replace

import numpy as np

from mqa_deploy.jobs.ablate.runs import Run


@dataclass(frozen=True)
class VariantResult:
    """The mAP figures are fractions, averaged over the seeds. They are None in a study of latency only."""

    name: str
    parameters: int
    gflops: float
    padding_waste: float
    """The share of the blocks' tokens that is padding, on the timed frame's canvas."""
    latency_ms: float
    map: float | None = None
    map_spread: float | None = None
    """The standard deviation over the seeds. None with one seed."""
    by_size: dict[str, float | None] = field(default_factory=dict)
    is_pareto: bool = False
    """Whether no faster variant is at least as accurate."""


def summarise(runs: dict[str, list[Run]], latency_ms: dict[str, float]) -> list[VariantResult]:
    """Both arguments are by the variant's name."""
    results = [_averaged(name, runs[name], latency_ms[name]) for name in runs]
    return [replace(result, is_pareto=_is_pareto(result, results)) for result in results]


def _averaged(name: str, runs: list[Run], latency_ms: float) -> VariantResult:
    first = runs[0]
    scores = [run.map for run in runs if run.map is not None]
    return VariantResult(
        name,
        first.parameters,
        first.gflops,
        first.padding_waste,
        latency_ms,
        map=_mean([run.map for run in runs]),
        map_spread=float(np.std(scores, ddof=1)) if len(scores) > 1 else None,
        by_size={size: _mean([run.by_size[size] for run in runs]) for size in first.by_size},
    )


def _mean(scores: list[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return float(np.mean(known)) if known else None


def _is_pareto(result: VariantResult, results: list[VariantResult]) -> bool:
    if result.map is None:
        return False
    faster = [other for other in results if other.latency_ms < result.latency_ms]
    return not any(other.map is not None and other.map >= result.map for other in faster)
