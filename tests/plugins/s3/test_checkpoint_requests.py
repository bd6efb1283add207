"""How many requests a small checkpoint takes, and with which rights."""

import numpy as np
import pytest

from tests.support.servers.proxy import error_reply
from tffs import checkpoint

TENSORS = {"kernel": np.ones((512, 512), np.float32), "bias": np.zeros(512, np.float32)}

JOBS = {
    "load a prefix": (2, lambda root: checkpoint.load(f"{root}/run/ckpt-1")),
    "load a folder": (5, lambda root: checkpoint.load(f"{root}/run")),
    "save": (4, lambda root: checkpoint.save(f"{root}/new/model", TENSORS)),
    "overwrite": (7, lambda root: checkpoint.save(f"{root}/model", TENSORS)),
    "edit": (8, lambda root: checkpoint.edit(f"{root}/model", f"{root}/new/model", drop="bias")),
    "copy": (12, lambda root: checkpoint.copy(f"{root}/model", f"{root}/new/model")),
}


@pytest.fixture
def root(s3_url):
    checkpoint.save(f"{s3_url}/model", TENSORS)
    checkpoint.CheckpointManager(f"{s3_url}/run").save(1, TENSORS)
    return s3_url


@pytest.mark.parametrize("job", JOBS)
def test_the_number_of_requests(root, s3_proxy, job):
    limit, run = JOBS[job]
    run(root)
    assert len(s3_proxy.requests) <= limit, [f"{r.method} {r.target}" for r in s3_proxy.requests]


@pytest.mark.parametrize(
    ("job", "limit"), [("load a prefix", 2), ("load a folder", 5), ("copy", 10)]
)
def test_a_tiny_data_file_is_opened_and_read_in_one_request(s3_url, s3_proxy, job, limit):
    checkpoint.save(f"{s3_url}/model", {"bias": TENSORS["bias"]})
    checkpoint.CheckpointManager(f"{s3_url}/run").save(1, {"bias": TENSORS["bias"]})
    s3_proxy.requests.clear()
    JOBS[job][1](s3_url)
    assert len(s3_proxy.requests) <= limit


def test_the_number_of_requests_of_a_save_that_prunes(s3_url, s3_proxy):
    manager = checkpoint.CheckpointManager(s3_url, 3)
    for step in range(5):
        s3_proxy.requests.clear()
        manager.save(step, TENSORS)
    assert len(s3_proxy.requests) <= 21, [f"{r.method} {r.target}" for r in s3_proxy.requests]


def test_the_number_of_requests_to_copy_a_step_of_a_run(s3_url, s3_proxy):
    checkpoint.CheckpointManager(f"{s3_url}/run").save(1, {"bias": TENSORS["bias"]})
    s3_proxy.requests.clear()
    checkpoint.copy(f"{s3_url}/run/ckpt-1", f"{s3_url}/new/")
    assert len(s3_proxy.requests) <= 12
    assert checkpoint.latest_checkpoint(f"{s3_url}/new") == f"{s3_url}/new/ckpt-1"


def test_a_copy_keeps_what_a_manager_lists_meanwhile(root, s3_proxy):
    def save_a_step(request):
        if request.method == "PUT" and request.path.endswith("/new/best.index"):
            checkpoint.CheckpointManager(f"{root}/new").save(7, TENSORS)

    s3_proxy.fault_for = save_a_step
    checkpoint.copy(f"{root}/run/ckpt-1", f"{root}/new/best")
    listed = checkpoint.get_checkpoint_state(f"{root}/new").all_model_checkpoint_paths
    assert list(listed) == [f"{root}/new/ckpt-7", f"{root}/new/best"]


def test_a_copy_tells_a_folder_from_a_prefix(root):
    assert checkpoint.copy(f"{root}/model", f"{root}/run").path == f"{root}/run/model"
    assert checkpoint.copy(f"{root}/model", f"{root}/ru").path == f"{root}/ru"
    checkpoint.save(f"{root}/ru/inner", TENSORS)
    assert checkpoint.copy(f"{root}/model", f"{root}/ru", overwrite=True).path == f"{root}/ru"


@pytest.mark.parametrize("tool", ["copy", "convert", "edit", "average"])
def test_a_tool_needs_only_the_right_to_get_its_source(s3_server, root, s3_proxy, tmp_path, tool):
    readable = {f"{root[4:]}/{name}" for name in s3_server.names(root)}
    denied = error_reply(403, "AccessDenied")
    s3_proxy.fault_for = lambda request: None if request.path in readable else denied
    source, target = f"{root}/model", tmp_path / "model"
    if tool == "average":
        checkpoint.save(tmp_path / "other", TENSORS)
        source = [source, tmp_path / "other"]
    getattr(checkpoint, tool)(source, f"{target}.npz" if tool == "convert" else target)
    loaded = checkpoint.load(f"{target}.npz" if tool == "convert" else target)
    np.testing.assert_array_equal(loaded["kernel"], TENSORS["kernel"])
