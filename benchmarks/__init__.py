"""Measurements that the docs quote. Run them from the project's root, with nothing else running."""

import mqa_deploy  # noqa: F401 (switches Ultralytics' telemetry and auto-install off)
