"""Choosing each weight's integer so that the layer's output changes least, and correcting the bias for the rest.

Each rounding error is passed on to the weights not yet rounded, in proportion to how their inputs correlate: the
method of Frantar et al., "GPTQ" (2022).
"""

import numpy as np

from mqa_deploy.build.precision.int8.statistics import PatchMoments

DAMPING = 0.01


def round_weights(
    weight: np.ndarray, bias: np.ndarray, moments: PatchMoments, input_gain: np.ndarray, levels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Float weights that lie on the grid which a symmetric per-channel quantiser will choose, and their bias.

    `input_gain` is what equalisation has done to each input channel since `moments` were measured.
    """
    rows = weight.reshape(len(weight), -1).astype(np.float64)
    gain = np.repeat(input_gain, weight.shape[2] * weight.shape[3])
    step = np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-20) / levels
    rounded = _choose_integers(rows / step, moments, gain, levels) * step
    return rounded.reshape(weight.shape), bias + _mean_error(rows - rounded, moments.mean * gain)


def _choose_integers(weights: np.ndarray, moments: PatchMoments, gain: np.ndarray, levels: int) -> np.ndarray:
    """`weights` has one row for each output channel, in steps of its grid."""
    integers = np.rint(weights)
    for index, block in enumerate(moments.blocks):
        covariance = moments.covariance(index) * np.outer(gain[block], gain[block])
        integers[:, block] = _round_in_turn(weights[:, block], covariance, levels)
    # The largest weight sets the grid, so it must stay at its end.
    largest = (np.arange(len(weights)), np.abs(weights).argmax(axis=1))
    integers[largest] = np.sign(weights[largest]) * levels
    return integers


def _mean_error(weight_errors: np.ndarray, mean_patch: np.ndarray) -> np.ndarray:
    """What each output channel loses on average by the rounding."""
    mean_by_group = mean_patch.reshape(-1, weight_errors.shape[1])
    mean_by_output = np.repeat(mean_by_group, len(weight_errors) // len(mean_by_group), axis=0)
    return (weight_errors * mean_by_output).sum(axis=1)


def _round_in_turn(weights: np.ndarray, covariance: np.ndarray, levels: int) -> np.ndarray:
    """One input at a time, the most varied first, each making up for the errors before it."""
    order = np.argsort(-covariance.diagonal())
    damping = DAMPING * np.abs(covariance.diagonal()).mean() + 1e-12
    damped = covariance[np.ix_(order, order)] + damping * np.eye(len(order))
    try:
        spread = np.linalg.cholesky(np.linalg.inv(damped)).astype(np.float32)
    except np.linalg.LinAlgError:  # inputs that never vary: there is nothing to pass errors on to
        return np.rint(weights)
    columns = np.ascontiguousarray(weights.T[order], np.float32)
    errors = np.zeros_like(columns)
    for index in range(len(columns)):
        wanted = columns[index] - spread[index, :index] @ errors[:index]
        columns[index] = np.rint(wanted).clip(-levels, levels)
        errors[index] = (wanted - columns[index]) / spread[index, index]
    return columns[np.argsort(order)].T
