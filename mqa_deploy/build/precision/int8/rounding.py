"""Choosing each weight's integer so that the layer's output changes least, and correcting the bias for the rest.

Each rounding error is passed on to the weights not yet rounded, in proportion to how their inputs correlate: the
method of Frantar et al., "GPTQ" (2022).
"""

from typing import NamedTuple

import numpy as np

from mqa_deploy.build.precision.int8.statistics import PatchMoments

DAMPING = 0.01
LARGEST = 127
# x86 without VNNI adds products in 16 bits. That cannot overflow while the weights of one sign that meet in a sum add
# up to no more than this. The generated kernels sum every other pair of 16 neighbouring input channels.
LARGEST_SUM, SUMMED_CHANNELS = 128, 16
# Rounding may raise a sum, so the grid leaves it this much room.
ROUNDING_ROOM = 3


class RoundedWeights(NamedTuple):
    integers: np.ndarray
    scale: np.ndarray
    """One for each output channel."""
    bias: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return self.integers * self.scale[:, None, None, None]


def round_weights(
    weight: np.ndarray, bias: np.ndarray, moments: PatchMoments, input_gain: np.ndarray, bits: int
) -> RoundedWeights:
    """`input_gain` is what equalisation has done to each input channel since `moments` were measured."""
    rows = weight.reshape(len(weight), -1).astype(np.float64)
    gain = np.repeat(input_gain, weight.shape[2] * weight.shape[3])
    # Where the channels are not in whole groups of four, a library may pair any two weights.
    is_in_order = weight.shape[1] % 4 == 0 and weight.shape[1] == len(input_gain)
    largest = LARGEST if bits == 8 or is_in_order else LARGEST_SUM // 2
    step = np.abs(rows).max(axis=1) / largest
    if bits < 8:
        step = np.maximum(step, _sums_of_one_sign(weight).max(axis=(1, 2, 3)) / (LARGEST_SUM - ROUNDING_ROOM))
    # TensorRT wants every scale positive, even for a channel of zeros.
    step = np.where(step < np.finfo(np.float32).tiny, 1, step)

    integers = _choose_integers(rows / step[:, None], moments, gain, largest).reshape(weight.shape)
    if bits < 8:
        integers = np.trunc(integers * (LARGEST_SUM / _sums_of_one_sign(integers).clip(min=LARGEST_SUM)))
    errors = rows - integers.reshape(rows.shape) * step[:, None]
    return RoundedWeights(
        integers.astype(np.int8), step.astype(np.float32), bias + _mean_error(errors, moments.mean * gain)
    )


def _sums_of_one_sign(weight: np.ndarray) -> np.ndarray:
    """For each weight, the magnitudes of all those of its own sign that meet it in a 16-bit sum."""
    channel = np.arange(weight.shape[1])
    sum_of_channel = channel // SUMMED_CHANNELS * 2 + channel // 2 % 2
    sums = np.zeros(weight.shape)
    for one in np.unique(sum_of_channel):
        own = weight[:, sum_of_channel == one]
        positive, negative = (side.clip(min=0).sum(axis=1, keepdims=True) for side in (own, -own))
        sums[:, sum_of_channel == one] = np.where(own > 0, positive, negative)
    return sums


def _choose_integers(weights: np.ndarray, moments: PatchMoments, gain: np.ndarray, levels: int) -> np.ndarray:
    """`weights` has one row for each output channel, in steps of its grid."""
    integers = np.rint(weights)
    for index, block in enumerate(moments.blocks):
        covariance = moments.covariance(index) * np.outer(gain[block], gain[block])
        integers[:, block] = _round_in_turn(weights[:, block], covariance, levels)
    # The largest weight stays where it is, so that the weights still span their grid.
    largest = (np.arange(len(weights)), np.abs(weights).argmax(axis=1))
    integers[largest] = np.rint(weights[largest])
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
