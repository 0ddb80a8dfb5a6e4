"""Running a model over images, videos or a live source, and saving what it finds.

job         `predict` itself, which checks the options and chooses one of the three ways to run
inputs      finds the images and videos
run         goes through them on this machine, with `images`, `image_saver` and `videos`
ray_job     goes through them on a Ray cluster, with `ray_cluster` and `ray_worker`
folder      knows which files a job may replace, and how far the job has got
report      what the caller is told, during the run and after it
"""

from mqa_deploy.jobs.predict.growing import Record
from mqa_deploy.jobs.predict.job import predict
from mqa_deploy.jobs.predict.report import Predicted

__all__ = ["Predicted", "Record", "predict"]
