"""Attention blocks for YOLO26. Checkpoints record these classes' module paths, so the files cannot move."""

from mqa_deploy.models.mobile_mqa import MobileMQA

__all__ = ["MobileMQA"]
