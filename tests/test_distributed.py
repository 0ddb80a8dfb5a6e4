"""A real Ray cluster of two nodes, on this machine."""

import os
import signal
import threading
import time

import psutil
import pyarrow.parquet
import pytest
import ray
from PIL import Image
from ray.cluster_utils import Cluster

from mqa_deploy import Detector
from mqa_deploy.demo import ONNX
from mqa_deploy.jobs.predict import predict
from mqa_deploy.jobs.predict.ray_cluster import private_ray

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster():
    local = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 200 << 20}
    with private_ray():
        nodes = Cluster(initialize_head=True, head_node_args={**local, "include_dashboard": False})
        nodes.add_node(**local)
        yield nodes
        ray.shutdown()
        nodes.shutdown()


@pytest.fixture
def many(images, tmp_path):
    (tmp_path / "in").mkdir()
    for index in range(2400):
        (tmp_path / "in" / f"{index:04}.jpg").symlink_to(images[index % len(images)])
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
            written = any(tmp_path.glob("out/*.parquet"))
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
        outcome = predict(cpu_engine, many, save=tmp_path / "out", ray=cluster.address)
    finally:
        done.set()
        killer.join()
    assert outcome.images == len(many) and len(seen) >= 3  # one on each node, and the replacement
    assert_like_one_process(tmp_path / "out", cpu_engine, many)


def test_the_command_with_no_address_and_a_corrupt_file(cli, cpu_engine, images, tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"junk")
    done = cli("predict", cpu_engine, images[0].parent, "broken.jpg", "--ray", "--save", "out", status=1)
    assert "broken.jpg is damaged" in done.stderr
    table = pyarrow.parquet.read_table(tmp_path / "out")
    assert len(table) == len(images) + 1 and len(table["error"].drop_null()) == 1
    assert "--overwrite" in cli("predict", cpu_engine, images[0], "--save", "out", "--ray", status=1).stderr
    (tmp_path / "out" / "mine.parquet").touch()
    again = cli("predict", cpu_engine, images[0], "--save", "out", "--ray", "--overwrite", status=1)
    assert "not empty" in again.stderr


def test_a_stopped_run_keeps_its_blocks_and_resumes(cluster, many, tmp_path):
    paths, out = many[:80], tmp_path / "out"
    records, stops = [], []

    def stop_after_three_blocks(record):
        records.append(record)
        if len(records) == 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict(ONNX, paths, save=out, ray=cluster.address, on_record=stop_after_three_blocks, on_stop=stops.append)
    assert len(pyarrow.parquet.read_table(out)) == 30 and stops[0].how_far == "30 of 80 files"
    assert predict(ONNX, paths, save=out, ray=cluster.address, resume=True, on_record=records.append).images == 80
    assert sorted(record["path"] for record in records) == list(map(str, paths))  # none was detected twice
    assert_like_one_process(out, ONNX, paths)


def test_every_page_gets_a_row_and_overwrite_leaves_no_old_one(cluster, images, tmp_path):
    first, *others = (Image.open(path) for path in images[:3])
    first.save(tmp_path / "stack.tif", save_all=True, append_images=others)
    out = tmp_path / "out"
    predict(ONNX, images[:4], save=out, ray=cluster.address)
    outcome = predict(ONNX, tmp_path / "stack.tif", save=out, ray=cluster.address, overwrite=True, max_det=1)
    assert pyarrow.parquet.read_table(out)["page"].to_pylist() == [0, 1, 2] and outcome.capped == 3
