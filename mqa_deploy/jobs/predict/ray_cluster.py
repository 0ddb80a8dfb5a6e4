"""Starting Ray, or joining a cluster. No other module uses a private name of Ray's.

The private names are `ray_constants.ENABLE_RAY_CLUSTER` and `Node.start_api_server`. Ray 2.50 and 2.61 have both.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.extras import require
from mqa_deploy.core.patching import replaced

# The address with which Ray starts a new cluster on this machine.
LOCAL = "local"
THREAD_WAIT_SECONDS = 3


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Joins the cluster at `address`, or starts one here. A connection that the caller made is used and left open."""
    ray = require("ray")
    was_connected = ray.is_initialized()
    try:
        if not was_connected:
            _connect(address or LOCAL)
        yield
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise DeployError(f"Ray failed with {type(error).__name__}: {brief(error)}") from error
    finally:
        if not was_connected:
            ray.shutdown()


@contextmanager
def outlasting_new_threads() -> Iterator[None]:
    """Waits a little for the threads that the block started.

    Ray Data's threads run on briefly after a stopped job. If one calls Ray once it is shut down, the process exits.
    """
    before = set(threading.enumerate())
    try:
        yield
    finally:
        deadline = time.monotonic() + THREAD_WAIT_SECONDS
        for thread in set(threading.enumerate()) - before:
            with suppress(RuntimeError, AssertionError):  # one that Python did not start cannot be joined
                thread.join(max(deadline - time.monotonic(), 0))


@contextmanager
def private_ray() -> Iterator[None]:
    """For starting Ray on this machine alone: on loopback, and without its API server.

    That server asks cloud metadata addresses where it runs, even with the dashboard and usage statistics off.
    """
    require("ray")
    constants = require("ray._private.ray_constants")
    node_class = require("ray._private.node").Node
    with (
        # Ray's child processes read the variable. This process has already read it into the constant.
        _environment_with(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        replaced(constants, "ENABLE_RAY_CLUSTER", False),
        replaced(node_class, "start_api_server", _do_nothing),
    ):
        yield


def _connect(address: str) -> None:
    if address == LOCAL:
        with private_ray():
            _init(address)
    else:
        _init(address)


def _init(address: str) -> None:
    """Keeps our SIGTERM handler. Ray's prints a native stack trace, as if an ordinary stop were a crash."""
    handler = signal.getsignal(signal.SIGTERM)
    require("ray").init(address, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _environment_with(**variables: str) -> Iterator[None]:
    """Afterwards the whole environment is as it was, whatever Ray has added to it."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in set(os.environ) - set(before):
            del os.environ[name]
        os.environ.update(before)


def _do_nothing(*arguments: object, **options: object) -> None:
    pass
