"""`fs cp -r`, `fs ls -R`, `fs du` and `cp --run`."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import tffs
from tests.support.runs import resumed, save_steps, steps_in
from tests.support.tools import contents, error, flip_byte, report, run
from tffs import checkpoint, errors, gfile
from tffs.checkpoint.tools.copying.copier import Copier


@pytest.fixture
def tree():
    files = {"a.txt": b"one", "empty": b"", "deep/er/b[1] é.bin": bytes(range(256)) * 8}
    for name, data in files.items():
        Path("tree", name).parent.mkdir(parents=True, exist_ok=True)
        Path("tree", name).write_bytes(data)
    os.mkdir("tree/hollow")
    return files


@pytest.fixture
def before_each_file(monkeypatch):
    """Takes a function, to be called with each file's target before that is copied."""

    def install(hook):
        def publish(self, url, target, base):
            hook(target)
            original(self, url, target, base)

        monkeypatch.setattr(Copier, "publish", publish)

    original = Copier.publish
    return install


def counts(*arguments):
    copied = report(*arguments)
    return copied["files"], copied["skipped"]


def rolled_back_run():
    manager = save_steps(checkpoint.CheckpointManager("run"), [1, 2, 3, 4])
    manager.rollback(2)
    return manager


def test_a_folder_goes_to_a_store_and_back(store, tree):
    url = f"{store.url}/copy"
    assert counts("fs", "cp", "-r", "tree", url) == (3, 0)
    store.proxy.requests.clear()
    assert counts("fs", "cp", "-r", "tree", url) == (0, 3)
    assert {request.method for request in store.proxy.requests} <= {"GET", "HEAD"}
    assert run("fs", "ls", "-R", url).stdout == run("fs", "ls", "-R", "tree").stdout
    usage = [(one["files"], one["bytes"]) for one in report("fs", "du", url)["entries"]]
    assert usage == [(1, 2048), (0, 0), (3, 2051)]
    run("fs", "cp", "-r", url, "back/")
    assert contents("back/copy") == tree and os.path.isdir("back/copy/hollow")


def test_a_file_of_the_same_size_and_time_that_differs_is_not_skipped(root, tree):
    run("fs", "cp", "-r", "tree", f"{root}/copy")
    before = os.stat("tree/a.txt")
    Path("tree/a.txt").write_bytes(b"two")
    os.utime("tree/a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    Path("tree/new").write_bytes(b"x")
    assert "a.txt: it differs" in error("fs", "cp", "-r", "tree", f"{root}/copy")
    assert not gfile.exists(f"{root}/copy/new")
    assert counts("fs", "cp", "-rf", "tree", f"{root}/copy") == (2, 2)
    assert run("fs", "cat", f"{root}/copy/a.txt").stdout == "two"


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_an_etag_spares_the_download_of_a_large_file(store):
    os.mkdir("big")
    Path("big/f").write_bytes(np.random.default_rng(0).bytes(11 << 20))
    run("fs", "cp", "-r", "big", store.url)
    for arguments in ("big", store.url), (f"{store.url}/big", "big"):
        store.proxy.requests.clear()
        assert counts("fs", "cp", "-r", *arguments) == (0, 1)
        assert sum(r.method == "GET" and r.path.endswith("/f") for r in store.proxy.requests) == 1
    flip_byte("big/f", (11 << 20) - 1)
    assert "differs" in error("fs", "cp", "-r", "big", store.url)


def test_several_sources_and_what_is_refused(tree):
    run("fs", "cp", "-r", "tree/deep", "tree/a.txt", "out")
    assert contents("out") == {name: data for name, data in tree.items() if data}
    assert "--recursive" in error("fs", "cp", "tree", "other")
    assert "into itself" in error("fs", "cp", "-r", "tree", "tree/deep/")
    assert "would go here" in error("fs", "cp", "tree/a.txt", "out/a.txt", "other")
    assert "it is a file" in error("fs", "cp", "-r", "tree", "out/a.txt")
    assert "missing" in error("fs", "cp", "tree/a.txt", "missing", "other")
    assert not os.path.exists("other") and contents("tree") == tree
    assert run("fs", "ls", "out/deep", "tree/a.txt").stdout == "out/deep/er\ntree/a.txt\n"


def test_links_are_followed_but_not_in_circles_and_private_stays_private(tree):
    os.symlink("deep", "tree/latest")
    os.symlink("..", "tree/deep/up")
    os.symlink("nowhere", "tree/dangling")
    os.symlink("loop", "tree/loop")
    os.mkfifo("tree/pipe")
    os.chmod("tree/deep", 0o700)
    os.chmod("tree/a.txt", 0o600)
    notes = checkpoint.copy_tree("tree", "out").notes
    assert contents("out") == tree | {"latest/er/b[1] é.bin": tree["deep/er/b[1] é.bin"]}
    assert len(notes) == 5
    assert [os.stat(f"out/{name}").st_mode & 0o77 for name in ("deep", "a.txt")] == [0, 0]


def test_an_objects_name_cannot_lead_out_of_the_copy(monkeypatch, s3_url, s3_server, caplog):
    from tffs.plugins._buckets.objects import Objects

    s3_server.put(f"{s3_url}/d/f", b"x")
    listed = Objects.list

    def with_climber(self, *arguments, **options):
        for name, found in listed(self, *arguments, **options):
            yield from [(name, found), ("d/../../out", found)]

    monkeypatch.setattr(Objects, "list", with_climber)
    checkpoint.copy_tree(f"{s3_url}/d", "a/b")
    assert contents(".") == {"a/b/f": b"x"} and "Passing over" in caplog.text


def test_at_no_moment_does_a_copy_show_a_broken_or_set_aside_step(root, before_each_file):
    rolled_back_run()
    url, seen = f"{root}/copy", []

    def look(_target):
        found = checkpoint.list_checkpoints(url) if gfile.exists(url) else []
        seen.extend((one.step, one.is_set_aside, one.fault) for one in found)

    before_each_file(look)
    run("cp", "--run", "run", url)
    assert (2, False, None) in seen
    assert all(fault is None and is_aside == (step > 2) for step, is_aside, fault in seen)
    assert resumed(url) == 2 and steps_in(url) == ([1, 2], [3, 4])
    assert counts("cp", "--run", "run", url) == (0, 9)


def save_two_shards(url, value):
    tensors = {name: np.full(100, value, np.float32) for name in "ab"}
    checkpoint.save(url, tensors, max_shard_size=400)


def values_in(url):
    return {int(value) for tensor in checkpoint.load(url).values() for value in tensor}


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_a_forced_copy_leaves_the_old_or_the_new_checkpoint(root, monkeypatch, name):
    url, write, calls = f"{root}/copy", Copier.write, []

    def fail_second_shard(self, file, upload):
        calls.append(file.url)
        if len(calls) > 1:
            raise errors.UnavailableError("the store is down")
        write(self, file, upload)

    save_two_shards(f"model/{name}", 1)
    checkpoint.copy_tree("model", url)
    shutil.rmtree("model")
    save_two_shards(f"model/{name}", 2)
    assert "--force" in error("fs", "cp", "-r", "model", url)
    with monkeypatch.context() as patch:
        patch.setattr(Copier, "write", fail_second_shard)
        assert "the store is down" in error("fs", "cp", "-rf", "model", url)
    assert values_in(f"{url}/{name}") == {1}
    assert counts("fs", "cp", "-rf", "model", url) == (3, 0)
    assert values_in(f"{url}/{name}") == {2} and len(gfile.listdir(url)) == 3
    assert counts("fs", "cp", "-r", "model", url) == (0, 3)

    shard = f"{url}/{min(name for name in gfile.listdir(url) if 'index' not in name)}"
    with tffs.open(shard, "rb") as file:
        content = file.read()
    with tffs.open(shard, "wb") as file:
        file.write(content[:-1] + b"?")
    assert counts("fs", "cp", "-rf", "model", url) == (3, 0)
    assert values_in(f"{url}/{name}") == {2}


def test_a_run_that_replaced_a_step_has_arrived(store):
    url = f"{store.url}/copy"
    for value in 1, 2:
        checkpoint.CheckpointManager(f"run{value}").save(1, {"w": np.full(4, value)})
        run("cp", "--run", f"run{value}", url, "--force")
    assert values_in(url) == {2} and counts("cp", "--run", "run2", url) == (0, 3)


@pytest.mark.parametrize(
    "names",
    [
        ("saved_model.pb", "assets/vocabulary"),
        (".metadata", "__0_0.distcp"),
        ("_CHECKPOINT_METADATA", "state/manifest.ocdbt"),
        ("m.bin.index.json", "m-00001-of-00002.bin"),
        ("damaged.safetensors.index.json", "damaged-00001-of-00002.safetensors"),
    ],
)
def test_a_checkpoint_that_takes_two_steps_to_replace_is_refused(names):
    for folder in "old", "new":
        for name in names:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(folder)
    Path("new/added").touch()
    before = contents("old")
    assert "in one step" in error("fs", "cp", "-rf", "new", "old")
    assert contents("old") == before
    shutil.copy(f"old/{names[0]}", "new")
    assert counts("fs", "cp", "-rf", "new", "old") == (2, 1)


def test_numbered_shards_are_replaced_unless_they_are_a_v1_checkpoint():
    for folder in "old", "new":
        os.mkdir(folder)
        for number in 0, 1:
            Path(folder, f"train-0000{number}-of-00002").write_text(folder)
    assert counts("fs", "cp", "-rf", "new", "old") == (2, 0)
    save_two_shards("table", 1)
    for number in 0, 1:
        shutil.copy("table.index", f"old/train-0000{number}-of-00002")
    assert "in one step" in error("fs", "cp", "-rf", "new", "old")


def test_a_sharded_model_is_not_copied_behind_a_whole_one():
    checkpoint.save("old/model.safetensors", {"a": np.ones(1)})
    save_two_shards("new/model.safetensors", 2)
    assert "would be loaded instead" in error("fs", "cp", "-rf", "new", "old")
    assert os.listdir("old") == ["model.safetensors"]


def test_an_unfinished_save_does_not_replace_a_checkpoints_data():
    save_two_shards("old/m", 1)
    save_two_shards("new/m", 2)
    os.remove("new/m.index")
    assert "has no index" in error("fs", "cp", "-rf", "new", "old")
    assert values_in("old/m") == {1}


def test_a_step_that_is_pruned_during_the_copy_is_left_out(before_each_file):
    save_steps(checkpoint.CheckpointManager("run"), [1, 2])
    before_each_file(lambda _: [p.unlink(missing_ok=True) for p in Path("run").glob("ckpt-1.d*")])
    assert "deleted during the copy" in checkpoint.copy_run("run", "copy").notes[0]
    assert steps_in("copy") == ([2], [])
    before_each_file(lambda _: [p.unlink(missing_ok=True) for p in Path("run").glob("ckpt-2.d*")])
    with pytest.raises(errors.AbortedError, match="copy again"):
        checkpoint.copy_run("run", "other")


@pytest.mark.parametrize("has_second_series", [False, True])
def test_a_destination_that_would_resume_another_step_is_refused(has_second_series):
    save_steps(checkpoint.CheckpointManager("outer/run"), [1])
    if has_second_series:
        save_steps(checkpoint.CheckpointManager("outer/run", checkpoint_name="best"), [9])
    save_steps(checkpoint.CheckpointManager("copy/run"), [5])
    before = sorted(os.listdir("copy/run"))
    for command in (
        ["cp", "--run", "outer/run", "copy/run"],
        ["fs", "cp", "-r", "outer/run", "copy/run"],
        ["fs", "cp", "-r", "outer", "copy"],
        ["fs", "cp", *map(str, Path("outer/run").iterdir()), "copy/run"],
    ):
        assert "would be resumed instead" in error(*command, "--force")
    assert sorted(os.listdir("copy/run")) == before and steps_in("copy/run") == ([5], [])


def test_tensorflow_resumes_the_copy_of_a_run_that_it_took_back(tf):
    step = tf.Variable(0)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(v=step), os.path.abspath("run"), 5)
    for number in 1, 3, 2:
        step.assign(number)
        manager.save(number)
    state = Path("run/checkpoint")
    state.write_text(state.read_text().replace('"ckpt', f'"{os.path.abspath("run")}/ckpt'))
    checkpoint.copy_run("run", "copy")
    assert tf.train.latest_checkpoint("copy") == "copy/ckpt-2"
    assert steps_in("copy") == steps_in("run") == ([1, 2], [3])


def test_a_refusal_counts_the_files_that_differ():
    for folder in "ours", "theirs":
        os.mkdir(folder)
        for name in "ab":
            Path(folder, name).write_text(folder)
    assert "(one of 2 such files)" in error("fs", "cp", "-r", "ours/.", "theirs")
