"""How much each site's rounding disturbs the detections, and which sites that leaves in float."""

import numpy as np

from mqa_deploy.build.precision.int8.quantiser import Quantiser
from mqa_deploy.build.precision.int8.structure import Site
from mqa_deploy.checking.tensors import GraphRun
from mqa_deploy.core.manifest import INPUT
from mqa_deploy.core.progress import Progress
from mqa_deploy.runtime.tasks.base import Task

# Going to float also costs a conversion and wider memory traffic, here as a share of the arithmetic.
OVERHEAD = 0.002
# Sites with less than this share of all the disturbance are not worth any speed.
NEGLIGIBLE = 0.004


def measure_sensitivity(
    quantiser: Quantiser, task: Task, images: list[np.ndarray], progress: Progress
) -> dict[Site, float]:
    exact = GraphRun(quantiser.float_model)
    references = [exact({INPUT: image}) for image in images]
    sensitivity = {}
    for index, site in enumerate(quantiser.sites, 1):
        progress(f"Measuring the sensitivity of layer {index} of {len(quantiser.sites)}")
        noisy = GraphRun(quantiser.with_noise_at(site))
        pairs = zip(images, references, strict=True)
        sensitivity[site] = sum(task.disturbance(noisy({INPUT: image}), reference) for image, reference in pairs)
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
