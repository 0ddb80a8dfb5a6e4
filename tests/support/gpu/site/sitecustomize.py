"""Python imports this at start-up. It gives the process the stand-in GPU that its environment describes."""

import atexit
import importlib.util
import os
import sys
from pathlib import Path


def start():
    # Loaded by its path: the checkout must not shadow the installed package under test.
    spec = importlib.util.spec_from_file_location("stand_in_gpu", Path(__file__).parents[1] / "__init__.py")
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    atexit.register(fail_if_rules_were_broken, package.install_for_this_process())


def fail_if_rules_were_broken(driver):
    if driver.broken_rules:
        print(f"The stand-in GPU's rules were broken: {driver.broken_rules}", file=sys.stderr, flush=True)
        os._exit(70)


if importlib.util.find_spec("cuda"):  # not yet, while an installation is under way
    start()
