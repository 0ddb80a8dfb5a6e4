"""Attention blocks for YOLO26. Checkpoints record these classes' module paths, so their files cannot move."""

from mqa_deploy.models.mobile_mqa import MobileMQA
from mqa_deploy.models.parser import register
from mqa_deploy.models.window_attention import WindowAttention

__all__ = ["MobileMQA", "WindowAttention", "register"]
