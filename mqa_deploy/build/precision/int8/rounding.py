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
    integers = np.rint(rows / step)
    for index, block in enumerate(moments.blocks):
        covariance = moments.covariance(index) * np.outer(gain[block], gain[block])
        integers[:, block] = _round_in_turn(rows[:, block] / step, covariance, levels)
    # The largest weight sets the grid, so it must stay at its end.
    largest = (np.arange(len(rows)), np.abs(rows).argmax(axis=1))
    integers[largest] = np.sign(rows[largest]) * levels
    means = (moments.mean * gain).reshape(-1, rows.shape[1])  # one row for each group
    shift = ((rows - integers * step) * np.repeat(means, len(rows) // len(means), axis=0)).sum(axis=1)
    return (integers * step).reshape(weight.shape), bias + shift


def _round_in_turn(weights: np.ndarray, covariance: np.ndarray, levels: int) -> np.ndarray:
    order = np.argsort(-covariance.diagonal())
    damped = covariance[np.ix_(order, order)] + np.eye(len(order)) * (
        DAMPING * np.abs(covariance.diagonal()).mean() + 1e-12
    )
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
