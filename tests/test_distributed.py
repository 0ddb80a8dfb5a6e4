"""A real Ray cluster of two nodes, on this machine."""

import os
import signal
import threading
import time

import psutil
import pyarrow.parquet
import pytest
import ray
from ray.cluster_utils import Cluster

from mqa_deploy import Detector, distributed


@pytest.fixture
def cluster():
    local = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 200 << 20}
    with distributed.private_ray():
        nodes = Cluster(initialize_head=True, head_node_args={**local, "include_dashboard": False})
        nodes.add_node(**local)
        yield nodes
        ray.shutdown()
        nodes.shutdown()


@pytest.fixture
def many(pictures, tmp_path):
    (tmp_path / "in").mkdir()
    for index in range(2400):
        (tmp_path / "in" / f"{index:04}.jpg").symlink_to(pictures[index % len(pictures)])
    return sorted((tmp_path / "in").iterdir())


def assert_like_one_process(folder, model, paths):
    rows = sorted(pyarrow.parquet.read_table(folder).to_pylist(), key=lambda row: row["path"])
    assert [row["path"] for row in rows] == list(map(str, paths))
    with Detector(model) as detect:
        for row, path in zip(rows, paths, strict=True):
            found = detect(path)
            assert (row["xyxy"], row["confidence"]) == (found.xyxy.tolist(), found.confidence.tolist())
            assert (row["class_name"], row["error"]) == (found.class_name, None)


def test_two_nodes_equal_one_process_though_a_worker_is_killed(cluster, cpu_engine, many, tmp_path):
    seen, done = set(), threading.Event()

    def kill_a_busy_worker():
        killed = False
        while not done.wait(0.05):
            workers = [one for one in psutil.Process().children(recursive=True) if "MapWorker" in title(one)]
            seen.update(one.pid for one in workers)
            written = any(path.stat().st_size > 1000 for path in tmp_path.glob(".partial*/*"))
            if workers and written and not killed:
                os.kill(workers[0].pid, signal.SIGKILL)
                killed = True
                time.sleep(0.1)

    def title(process):
        try:
            return " ".join(process.cmdline())
        except psutil.Error:
            return ""

    killer = threading.Thread(target=kill_a_busy_worker)
    killer.start()
    try:
        outcome = distributed.predict_on_ray(cpu_engine, many, tmp_path / "out", cluster.address, {})
    finally:
        done.set()
        killer.join()
    assert outcome.pictures == len(many) and len(seen) >= 3  # one on each node, and the replacement
    assert_like_one_process(tmp_path / "out", cpu_engine, many)


def test_the_command_with_no_address_and_a_corrupt_file(cli, cpu_engine, pictures, tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"junk")
    done = cli("predict", cpu_engine, pictures[0].parent, "broken.jpg", "--ray", "--save", "out", status=1)
    assert "broken.jpg is damaged" in done.stderr
    table = pyarrow.parquet.read_table(tmp_path / "out")
    assert len(table) == len(pictures) + 1 and len(table["error"].drop_null()) == 1
    assert "not empty" in cli("predict", cpu_engine, pictures[0], "--save", "out", "--ray", status=1).stderr
