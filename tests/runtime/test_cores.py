"""Default thread counts, on made-up machines."""

import os

import onnxruntime
import pytest

from mqa_deploy import Detector
from mqa_deploy.core import cores
from mqa_deploy.demo import ONNX
from mqa_deploy.runtime.backends import DeviceOptions
from mqa_deploy.runtime.backends.onnxruntime import open_session


@pytest.fixture
def host(tmp_path, monkeypatch):
    """`host(...)` makes a machine of 32 hyper-threads, with its control groups mounted at `groups`."""

    def make(groups="0::/", kind="cgroup2", root="/", files=None, allowed=range(32)):
        contents = {
            "proc/cgroup": groups,
            "proc/mountinfo": f"1 0 8:1 / / rw - ext4 /dev/a rw\n9 1 0:9 {root} {tmp_path}/groups ro a:1 - {kind} x rw",
            **{f"cpu/cpu{core}/topology/thread_siblings_list": f"{core % 16},{core % 16 + 16}" for core in range(32)},
            **{f"groups/{name}": text for name, text in (files or {}).items()},
        }
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(cores, "PROC_FOLDER", tmp_path / "proc")
        monkeypatch.setattr(cores, "CPU_FOLDER", tmp_path / "cpu")
        monkeypatch.setattr(os, "cpu_count", lambda: 32)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))

    return make


def version_1(quota, folder="."):
    files = {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "50000"}
    return {"groups": "5:cpuset:/other\n3:cpu,cpuacct:/docker/abc\n0::/", "kind": "cgroup", "files": files}


MACHINES = {
    "no limit": ({"files": {"cpu.max": "max 100000"}}, 32, None),
    "no control groups": ({"groups": ""}, 32, None),
    "a container": ({"files": {"cpu.max": "300000 100000"}}, 3, 3),
    "a fraction of a core": ({"files": {"cpu.max": "20000 100000"}}, 1, 1),
    "a tighter parent": (
        {"groups": "0::/pod/app", "files": {"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "800000 100000"}},
        2,
        2,
    ),
    "another group's limit": ({"groups": "0::/app", "files": {"other/cpu.max": "100000 100000"}}, 32, None),
    "version 1, in a container": ({**version_1(200_000), "root": "/docker/abc"}, 4, 4),
    "version 1, on the host": (version_1(250_000, "docker/abc"), 5, 5),
    "version 1, no limit": (version_1(-1), 32, None),
    "affinity under the quota": ({"files": {"cpu.max": "800000 100000"}, "allowed": [1, 2, 3]}, 3, 3),
    "affinity to hyper-threads": ({"allowed": [0, 16, 1, 17]}, 4, 2),
    "a quota over the physical cores": ({"files": {"cpu.max": "2400000 100000"}}, 24, 16),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_defaults_respect_affinity_and_quota(host, machine):
    settings, usable, threads = MACHINES[machine]
    host(**settings)
    assert (DeviceOptions().cores, DeviceOptions().library_threads) == (usable, threads)
    assert (DeviceOptions(threads=6).cores, DeviceOptions(threads=6).library_threads) == (6, 6)


def test_both_libraries_are_held_to_the_quota(host, bundled_cpu_engine):
    host(files={"cpu.max": "100000 100000"})
    options = onnxruntime.SessionOptions()
    open_session(str(ONNX), DeviceOptions(), options)
    assert options.intra_op_num_threads == 1
    with Detector(bundled_cpu_engine) as detect, detect.backend.runner(1, (256, 256), overlapped=True) as runner:
        compiled = runner.request.get_compiled_model()
        assert compiled.get_property("INFERENCE_NUM_THREADS") == detect.backend.workers == 1
