"""Whether two models give the same detections, as far as their precision and the number of detections allow."""

import math
from collections.abc import Sequence

from mqa_deploy.runtime.detections import Detections
from mqa_deploy.runtime.tasks.agreement import MAX_DRIFT, TOLERANCES, Agreement, agree
from mqa_deploy.runtime.tasks.symptoms import most_by_chance

# A sound model leaves about this part of a tolerance's allowance unmatched.
USUAL_USE_OF_ALLOWANCE = 1 / 3
# The mean of n changes of score strays by less than this, over the square root of n.
DRIFT_BY_CHANCE = 0.2
# What it strays from, in a sound model. The NMS-free head in INT8 measures 0.03.
USUAL_DRIFT = {"half": 0.0, "int8": 0.03}


def compare_overall(
    expected: Sequence[Detections], found: Sequence[Detections], precision: str, conf: float = 0.25
) -> tuple[Agreement, list[str]]:
    """The agreement, and the reasons to fail that concern all detections together."""
    tolerance = TOLERANCES[precision]
    agreement, failures = agree(expected, found, tolerance, conf), []
    count = agreement.expected
    if precision == "fp32":
        allowed, allowed_drift = int(tolerance.unmatched * count), MAX_DRIFT
    else:  # among a handful of detections, NMS may well decide a few differently
        by_chance = most_by_chance(count, tolerance.unmatched * USUAL_USE_OF_ALLOWANCE)
        allowed = max(math.ceil(tolerance.unmatched * count), by_chance)
        allowed_drift = max(MAX_DRIFT, USUAL_DRIFT[precision] + DRIFT_BY_CHANCE / math.sqrt(max(count, 1)))
    missing, extra, drift = sum(map(len, agreement.missing)), sum(map(len, agreement.extra)), agreement.drift(conf)[0]
    if missing > allowed:
        failures.append(f"{missing} of {count} detections are missing or changed (limit: {allowed})")
    if extra > allowed:
        failures.append(f"{extra} detections are extra (limit: {allowed})")
    if drift > allowed_drift:
        failures.append(f"scores drift by {drift:.3f} (limit: {allowed_drift:.3f})")
    return agreement, failures
