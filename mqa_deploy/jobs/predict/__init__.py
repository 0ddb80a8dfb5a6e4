"""Running a Detector over files, folders and videos, and saving what it finds.

`inputs` finds the work, `run` goes through it, and `images` and `videos` save each result as it arrives.
`folder` knows which files a job may replace, and how far the job has got.
"""
