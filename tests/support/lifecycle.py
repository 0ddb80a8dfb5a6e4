"""Programs that fork or exit with a Detector open. Run as: python -m tests.support.lifecycle CASE MODEL"""

import faulthandler
import gc
import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from mqa_deploy import DeployError, Detector
from mqa_deploy.demo.shapes import draw_scene

# Large enough for OpenCV to resize them on several threads.
SCENES = [draw_scene(np.random.default_rng(seed), 720, 1280).image for seed in (31, 32)]
HANG_SECONDS = 90


def run(case, model):
    """What the program printed. It must end cleanly."""
    command = [sys.executable, "-m", __name__, case, str(model)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


def fork():
    """True in the child, which then goes on to an ordinary exit. The parent waits for that."""
    faulthandler.cancel_dump_traceback_later()
    child = os.fork()
    faulthandler.dump_traceback_later(HANG_SECONDS * (2 if child else 1), exit=True)
    if child:
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    return child == 0


def boxes(detect):
    """By a call, and by a stream."""
    return np.concatenate([found.xyxy for found in [detect(SCENES[0]), *detect.stream(iter(SCENES * 3))]])


def check(detect, expected):
    assert len(expected)
    np.testing.assert_array_equal(boxes(detect), expected)


def used_before_two_generations(model):
    with Detector(model, threads=2) as detect:
        expected = boxes(detect)
        if fork():
            check(detect, expected)
            fork()
        check(detect, expected)


def only_closed_in_the_child(model):
    detect, left_open = Detector(model, threads=2), Detector(model, threads=2)
    boxes(detect), boxes(left_open)
    fork()
    detect.close()


def closed_on_another_thread_before(model):
    detect = Detector(model, threads=2)
    expected = boxes(detect)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(detect.close).result()
    if fork():
        with Detector(model, threads=2) as own:
            check(own, expected)


def busy_on_other_threads(model):
    def keep_busy():
        while not done.is_set():
            check(detect, expected)

    detect, done = Detector(model, threads=2), threading.Event()
    expected = boxes(detect)
    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(keep_busy) for _ in range(2)]
        try:
            for _ in range(3):
                check(detect, expected)
                if fork():
                    check(detect, expected)
                    detect.close()
                    os._exit(0)  # the parent's executor cannot be shut down here
        finally:
            done.set()
    assert [other.result() for other in others] == [None, None]


def in_a_multiprocessing_worker(model):
    detect = Detector(model)
    worker = multiprocessing.get_context("fork").Process(target=check, args=(detect, boxes(detect)), daemon=True)
    worker.start()
    worker.join(HANG_SECONDS / 2)
    assert worker.exitcode == 0


def in_the_middle_of_a_stream(model):
    with Detector(model) as detect:
        results = detect.stream(itertools.repeat(SCENES[0], 50))
        next(results)
        if fork():
            with pytest.raises(DeployError, match="before a fork"):
                list(results)
            assert len(boxes(detect))
        else:
            assert len(list(results)) == 49


def on_a_gpu(model):
    from mqa_deploy.runtime.backends.cuda import driver

    detect = Detector(model)
    expected = boxes(detect)
    if not fork():
        check(detect, expected)
        return
    driver.api = lambda: os._exit(7)  # the child must not reach CUDA at all
    for use in (
        lambda: detect(SCENES[0]),
        lambda: list(detect.stream(SCENES, on_error=print)),
        lambda: Detector(model),
    ):
        with pytest.raises(DeployError, match=r"forked.*spawn"):
            use()
    detect.close()
    gc.collect()


def exit_while_the_source_decodes(model):
    def frames():
        yield from [SCENES[0]] * detect.backend.best_batch
        decoding.set()
        time.sleep(0.3)
        print("decoded", flush=True)
        yield from itertools.repeat(SCENES[1])

    global results
    detect, decoding = Detector(model), threading.Event()
    results = detect.stream(frames())
    next(results)
    decoding.wait()


def exit_while_the_source_blocks(model):
    def frames():
        yield from [SCENES[0]] * detect.backend.best_batch
        threading.Event().wait()

    global results
    detect = Detector(model)
    results = detect.stream(frames())
    next(results)


def stream_after_the_main_thread_ends(model):
    def later():
        threading.main_thread().join()
        print(len(list(detect.stream(iter(SCENES * 5)))))

    detect = Detector(model)
    threading.Thread(target=later).start()


if __name__ == "__main__":
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    globals()[sys.argv[1]](sys.argv[2])
