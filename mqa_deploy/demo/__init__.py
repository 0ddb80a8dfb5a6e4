"""A tiny detector of generated shapes, which `mqa-deploy demo`, `doctor --test` and the tests use."""

from pathlib import Path

CHECKPOINT = Path(__file__).with_name("shapes.pt")
# Its export with --batch 2, for machines without PyTorch. `python -m mqa_deploy.demo.train` writes both.
ONNX = Path(__file__).with_name("shapes.onnx")
