"""How much each site's rounding disturbs the detections, and which sites that leaves in float."""

import numpy as np

from mqa_deploy.build.precision.int8.quantiser import Quantiser
from mqa_deploy.build.precision.int8.structure import Site
from mqa_deploy.checking.tensors import GraphRun, Tensors
from mqa_deploy.core.manifest import BOXES, INPUT, LOGITS
from mqa_deploy.core.progress import Progress

# The logit of 0.1: anchors below it do not affect what users see.
RELEVANT_LOGIT = -2.2
# A box edge that moves by 1 % of its size costs about as much mAP as a score that moves by 0.04.
BOX_WEIGHT = 16
# Going to float also costs a conversion and wider memory traffic, here as a share of the arithmetic.
OVERHEAD = 0.002
# Sites with less than this share of all the disturbance are not worth any speed.
NEGLIGIBLE = 0.004


def measure_sensitivity(quantiser: Quantiser, images: list[np.ndarray], progress: Progress) -> dict[Site, float]:
    exact = GraphRun(quantiser.float_model)
    references = [exact({INPUT: image}) for image in images]
    sensitivity = {}
    for index, site in enumerate(quantiser.sites, 1):
        progress(f"Measuring the sensitivity of layer {index} of {len(quantiser.sites)}")
        noisy = GraphRun(quantiser.with_noise_at(site))
        pairs = zip(images, references, strict=True)
        sensitivity[site] = sum(_disturbance(noisy({INPUT: image}), reference) for image, reference in pairs)
    return sensitivity


def choose_int8_sites(sensitivity: dict[Site, float], int8_share: float, thorough: bool) -> list[Site]:
    """Take out the sites that disturb most for their arithmetic, while at least `int8_share` of it remains."""
    spare, total = sum(site.share for site in sensitivity) - int8_share, sum(sensitivity.values())
    kept = []
    for site in sorted(sensitivity, key=lambda site: -sensitivity[site] / (site.share + OVERHEAD)):
        if site.share <= spare and (thorough or sensitivity[site] > NEGLIGIBLE * total):
            spare -= site.share
        else:
            kept.append(site)
    return kept


def _disturbance(found: Tensors, expected: Tensors) -> float:
    """Squared changes of score and of relative box edges, weighted by each anchor's score."""
    anchors = np.flatnonzero(expected[LOGITS][0].max(axis=1) > RELEVANT_LOGIT)
    classes = expected[LOGITS][0, anchors].argmax(axis=1)
    new, old = (1 / (1 + np.exp(-np.maximum(side[LOGITS][0, anchors, classes], -80))) for side in (found, expected))
    boxes = expected[BOXES][0, anchors]
    sizes = np.maximum(np.tile(boxes[:, :2] + boxes[:, 2:], 2), 1)
    moved = np.square((found[BOXES][0, anchors] - boxes) / sizes).mean(axis=1)
    return float((old * (np.square(new - old) + BOX_WEIGHT * moved)).sum())
