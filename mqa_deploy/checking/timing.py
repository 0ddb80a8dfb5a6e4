"""Timing things side by side, so that a machine's drift affects them all alike."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def interleave(
    contenders: Mapping[str, Callable[[], Any]], rounds: int = 10, calls: int = 10, pause: float = 0.05
) -> dict[str, np.ndarray]:
    """Milliseconds for each call. Before its turn, each contender waits for the last one's threads to stop spinning,
    and makes one call that is not counted."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(pause)
            run()
            for _ in range(calls):
                start = time.perf_counter()
                run()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: np.array(values) for name, values in times.items()}


def medians(contenders: Mapping[str, Callable[[], Any]], **options: Any) -> dict[str, float]:
    return {name: float(np.median(values)) for name, values in interleave(contenders, **options).items()}
