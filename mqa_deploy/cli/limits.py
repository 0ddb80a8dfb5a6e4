"""The limits that go with each reported error. A figure alone does not tell the reader whether it is good."""

from collections.abc import Iterable

from mqa_deploy.cli.output import say


def say_fp32_match(reference: str, error: float, checked_shapes: int) -> None:
    from mqa_deploy.checking.tensors import FP32_TOLERANCE

    say(
        f"Matches {reference}: largest error {error:.1e} (limit {FP32_TOLERANCE:.0e}), "
        f"relative to the largest output, at {checked_shapes} input shape(s)."
    )


def say_engine_match(error: float, precision: str, was_run: bool) -> None:
    from mqa_deploy.build.checks import ALLOWED_ERROR

    subject = "The engine was run and" if was_run else "Its graph, rounded to FP16 at every node,"
    say(f"{subject} matches the ONNX: largest error {error:.2%} (limit {ALLOWED_ERROR[precision]:.1%}).")


def say_int8_limits(max_drop: float) -> None:
    from mqa_deploy.build.precision.int8.gate import GateLimits

    limits = GateLimits.for_max_drop(max_drop)
    say(
        f"Limits: mAP lost {limits.drop:.2f} (on the labels, plus twice the +- figure), "
        f"score drift {limits.drift:.3f}, recall {limits.recall:.1%}."
    )


def say_agreement_limits(tolerance_names: Iterable[str]) -> None:
    """One line for each tolerance that `verify` applied."""
    from mqa_deploy.runtime.tasks.agreement import MAX_DRIFT, TOLERANCES

    for name in dict.fromkeys(tolerance_names):
        unmatched = TOLERANCES[name].unmatched
        limits = f"{1 - unmatched:.1%} found, {unmatched:.1%} extra, score drift {MAX_DRIFT:.4f}"
        room = "" if name == "fp32" else " They are wider if there are few detections."
        say(f"Limits of the {name} tolerance: {limits}.{room}")
