"""Finding out which window and which position are best for attention, on your data and your hardware.

job         `ablate` itself
study       what is varied and what stays fixed
runs        grafting, training, building and scoring one variant with one seed
results     averaging over the seeds, and the Pareto front
"""

from mqa_deploy.jobs.ablate.job import Ablation, ObjectSizes, ablate, run_study
from mqa_deploy.jobs.ablate.results import VariantResult
from mqa_deploy.jobs.ablate.study import Study

__all__ = ["Ablation", "ObjectSizes", "Study", "VariantResult", "ablate", "run_study"]
