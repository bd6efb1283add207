"""Incremental saves: how few bytes move, and that each checkpoint is right and stands alone."""

import contextlib
import os
import shutil
import stat
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.faults.power import Disk
from tests.faults.scenarios import on_local_disk
from tests.support.servers.proxy import error_reply
from tffs import checkpoint, errors
from tffs.checkpoint.formats.crc import crc
from tffs.checkpoint.writing import incremental, reuse
from tffs.runtime import mapping


def model(layers=6, size=3 << 20):
    """Frozen weights, with an adapter of 1% between each two."""
    draw, tensors = np.random.default_rng(0), {"step": np.int64(0), "note": "text"}
    for layer in range(layers):
        tensors[f"{layer}/kernel"] = (
            np.frombuffer(draw.bytes(size), np.int32).reshape(-1, 64).copy()
        )
        tensors[f"{layer}/adapter"] = draw.random(size // 800)
    return tensors


def trained(tensors):
    changed = {name: value + 1 for name, value in tensors.items() if "adapter" in name}
    return tensors | changed | {"step": tensors["step"] + 1}


def size_of(tensors):
    return sum(getattr(value, "nbytes", 0) for value in tensors.values())


def assert_holds(prefix, tensors):
    loaded = checkpoint.load(prefix)
    assert loaded.keys() == tensors.keys()
    for name in tensors.keys() - {"note"}:
        assert np.array_equal(loaded[name], tensors[name]), name


def assert_tensorflow_reads(tf, prefix, tensors):
    names = sorted(tensors.keys() - {"note"})
    types = [tf.as_dtype(tensors[name].dtype) for name in names]
    folder, name = str(prefix).rsplit("/", 1)
    with on_local_disk(folder) as local:
        restored = tf.raw_ops.RestoreV2(
            prefix=f"{local}/{name}",
            tensor_names=names,
            shape_and_slices=[""] * len(names),
            dtypes=types,
        )
    for name, value in zip(names, restored, strict=True):
        assert np.array_equal(value, tensors[name]), name


def files_of(prefix):
    return sorted(Path(prefix).parent.glob(f"{Path(prefix).name}.*"))


def own_bytes(prefix):
    """Those in files that have no other name."""
    return sum(s.st_size for s in map(os.stat, files_of(prefix)) if s.st_nlink == 1)


@pytest.fixture
def first(tmp_path):
    tensors = model()
    return checkpoint.save(tmp_path / "a", tensors, base=tmp_path / "a"), tensors


@pytest.mark.parametrize("how", ["save", "save_async"])
def test_a_run_writes_only_what_changed_across_restarts(tf, tmp_path, how):
    tensors = model()
    for step in range(4):
        tensors = trained(tensors)
        with checkpoint.CheckpointManager(tmp_path, 2, incremental=True) as manager:
            getattr(manager, how)(step, tensors)
        assert not step or own_bytes(manager.latest_checkpoint) < 0.03 * size_of(tensors)
    checkpoint.delete_checkpoint(tmp_path / "ckpt-2")
    assert_holds(tmp_path, tensors)
    assert_tensorflow_reads(tf, tmp_path / "ckpt-3", tensors)
    assert {*os.listdir(tmp_path)} == {
        "checkpoint",
        *(f.name for f in files_of(tmp_path / "ckpt-3")),
    }


def test_a_store_is_sent_only_what_changed(tf, store):
    tensors, folder = model(), f"{store.url}/run"
    for step in range(3):
        tensors = trained(tensors)
        store.proxy.requests.clear()
        checkpoint.CheckpointManager(folder, 1, incremental=True).save(step, tensors)
        moved = sum(request.sent + request.received for request in store.proxy.requests)
        assert not step or moved < 0.03 * size_of(tensors)
    assert not store.fs.children(folder, "ckpt-1")
    assert_holds(folder, tensors)
    assert_tensorflow_reads(tf, f"{folder}/ckpt-2", tensors)


def test_one_tensor_in_a_hundred_changes(tmp_path):
    tensors = {str(n): np.full(1 << 14, n, np.int64) for n in range(100)}
    with mock.patch.object(incremental, "_MIN_FILE_SIZE", 0):
        base = checkpoint.save(tmp_path / "0", tensors, base=tmp_path / "0")
        for step in range(1, 4):
            tensors[str(step * 17)][-1] += 1  # In place, and past the first chunk.
            base = checkpoint.save(tmp_path / str(step), tensors, base=base)
            assert own_bytes(base) < 0.03 * size_of(tensors)
            assert_holds(base, tensors)


def test_after_a_rollback_the_base_is_the_step_that_was_restored(tmp_path):
    manager, tensors = checkpoint.CheckpointManager(tmp_path, incremental=True), model(2)
    manager.save(1, tensors)
    manager.save(5, {name: value * 2 for name, value in tensors.items()})
    manager.restore(1)
    assert own_bytes(manager.save(2, trained(tensors))) < 0.03 * size_of(tensors)
    assert_holds(tmp_path, trained(tensors))


def test_a_change_that_keeps_the_checksum_is_saved(first, tmp_path):
    base, tensors = first
    before = crc(tensors["0/kernel"])
    tensors["0/kernel"].reshape(-1).view(np.uint8)[-5:] ^= np.array([0xF1, 0x76, 0xEC, 5, 1], "u1")
    assert crc(tensors["0/kernel"]) == before
    assert_holds(checkpoint.save(tmp_path / "b", tensors, base=base), tensors)


def test_the_same_bytes_under_another_dtype_or_shape(first, tmp_path):
    base, tensors = first
    tensors |= {"0/kernel": tensors["0/kernel"].view("u4"), "1/kernel": tensors["1/kernel"].ravel()}
    assert_holds(checkpoint.save(tmp_path / "b", tensors, base=base), tensors)


@pytest.mark.parametrize("unchanged", ["ac", "abc"])
def test_no_byte_of_a_dropped_or_replaced_tensor_comes_along(root, unchanged):
    draw = np.random.default_rng(1)
    tensors = {name: np.frombuffer(draw.bytes(1 << 17), np.uint8) for name in "abcd"}
    base = checkpoint.save(f"{root}/old/model", tensors, base=f"{root}/old/model")
    kept = {name: tensors[name] if name in unchanged else ~tensors[name] for name in "abc"}
    assert_holds(checkpoint.save(f"{root}/new/model", kept, base=base), kept)
    with on_local_disk(f"{root}/new") as local:
        stored = b"".join(path.read_bytes() for path in Path(local).iterdir())
    assert [name for name in tensors if tensors[name][:64].tobytes() in stored] == [*unchanged]


@pytest.mark.parametrize("harm", ["flip", "cut", "grow", "delete", "link"])
def test_a_damaged_file_is_not_reused(first, tmp_path, harm):
    base, tensors = first
    victim = max(files_of(base), key=os.path.getsize)
    data = victim.read_bytes()
    victim.unlink()
    if harm == "link":
        (tmp_path / "blob").write_bytes(data)
        victim.symlink_to("blob")
    elif harm != "delete":
        flipped = data[:-1] + bytes([data[-1] ^ 1])
        victim.write_bytes({"flip": flipped, "cut": data[:-1], "grow": data + b"x"}[harm])
    prefix = checkpoint.save(tmp_path / "new" / "b", tensors, base=base)
    assert_holds(prefix, tensors)
    assert len(data) < own_bytes(prefix) < 2 * len(data)


def test_a_mapped_file_that_cannot_be_read_costs_only_time(first, tmp_path):
    """Past a file's end, as at a bad sector, touching its map would kill the process."""
    (base, tensors), leasing = first, mapping.leasing

    def cut_then_map(descriptor, size):
        os.truncate(f"/dev/fd/{descriptor}", 1 << 20)
        return leasing(descriptor, size)

    with mock.patch.object(mapping, "leasing", cut_then_map):
        prefix = checkpoint.save(tmp_path / "b", tensors, base=base)
    assert_holds(prefix, tensors)
    assert own_bytes(prefix) > 0.98 * size_of(tensors)


@pytest.mark.skipif(sys.platform != "linux", reason="needs leases")
def test_a_file_cannot_be_cut_while_its_map_is_hashed(first, tmp_path):
    (base, tensors), contents, refusals = first, reuse._contents, []

    def cutting(file, *arguments):
        for data in contents(file, *arguments):
            try:
                os.close(os.open(file.url, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK))
            except BlockingIOError as error:
                refusals.append(error)
            yield data

    with mock.patch.object(reuse, "_contents", cutting):
        prefix = checkpoint.save(tmp_path / "b", tensors, base=base)
    assert_holds(prefix, tensors)
    assert refusals and own_bytes(prefix) < 0.05 * size_of(tensors)
    for file in files_of(prefix):
        os.close(os.open(file, os.O_WRONLY | os.O_NONBLOCK))  # No lease is left.


def test_a_file_that_is_open_for_writing_is_read_instead(first, tmp_path):
    (base, tensors), contents = first, reuse._contents

    def cutting(file, *arguments):
        for data in contents(file, *arguments):
            if os.path.samefile(file.url, victim.name):
                victim.truncate(0)
            yield data

    with (
        open(max(files_of(base), key=os.path.getsize), "r+b") as victim,
        mock.patch.multiple(reuse, _contents=cutting, _CONTENDED_READ_SIZE=1 << 20),
    ):
        prefix = checkpoint.save(tmp_path / "b", tensors, base=base)
    assert_holds(prefix, tensors)


def test_what_changed_is_sent_while_the_store_copies(s3_url, s3_proxy):
    tensors, is_sent, overlaps = model(3), threading.Event(), []
    base = checkpoint.save(f"{s3_url}/a", tensors, base=f"{s3_url}/a")

    def hold_copies(request):
        if "x-amz-copy-source" in request.headers:
            overlaps.append(is_sent.wait(10))
        elif request.method == "PUT" and ".data-" in request.path:
            is_sent.set()

    s3_proxy.fault_for = hold_copies
    tensors["0/kernel"] += 1
    assert_holds(checkpoint.save(f"{s3_url}/b", tensors, base=base), tensors)
    assert overlaps == [True, True]


def test_the_requests_that_a_run_adds_when_nothing_can_be_reused(s3_url, s3_proxy):
    def count(incremental):
        manager = checkpoint.CheckpointManager(f"{s3_url}/{incremental}", incremental=incremental)
        for step in range(3):
            s3_proxy.requests.clear()
            manager.save(step, {"w": np.full(1 << 14, step)})
        return len(s3_proxy.requests)

    assert count(True) <= count(False) + 4


@pytest.mark.parametrize("harm", ["replace", "delete"])
def test_an_object_that_changed_is_not_reused(store, harm):
    tensors, base = model(2), f"{store.url}/a"
    checkpoint.save(base, tensors, base=base)
    victim = f"{base}.data-00000-of-00003"
    data = store.server.get(victim)
    store.server.put(victim, data[:-1] + bytes([data[-1] ^ 1]))
    if harm == "delete":
        store.fs.delete_file(victim)
    assert_holds(checkpoint.save(f"{store.url}/b", tensors, base=base), tensors)


def test_a_store_that_will_not_copy_is_sent_everything(s3_url, s3_proxy):
    tensors, denied = model(2), error_reply(403, "AccessDenied")
    base = checkpoint.save(f"{s3_url}/a", tensors, base=f"{s3_url}/a")
    s3_proxy.fault_for = lambda r: denied if "x-amz-copy-source" in r.headers else None
    assert_holds(checkpoint.save(f"{s3_url}/b", tensors, base=base), tensors)


@pytest.mark.parametrize("fate", ["pruned", "replaced"])
def test_a_base_that_goes_during_the_save(root, fate):
    tensors, base, read_base = model(2), f"{root}/a", reuse.read_base
    checkpoint.save(base, tensors, base=base)

    def read_then_lose(*arguments):
        found = read_base(*arguments)
        checkpoint.delete_checkpoint(base)
        if fate == "replaced":
            others = tensors | {name: ~tensors[name] for name in ("0/kernel", "1/kernel")}
            with mock.patch.object(reuse, "read_base", read_base):
                checkpoint.save(base, others, base=base)
        return found

    with mock.patch.object(reuse, "read_base", read_then_lose):
        assert_holds(checkpoint.save(f"{root}/b", tensors, base=base), tensors)


@pytest.mark.parametrize("private", ["base", "new", "replaced"])
def test_a_link_never_changes_who_may_read(first, tmp_path, private):
    base, tensors = first
    if private == "replaced":
        checkpoint.save(tmp_path / "b", {"x": 1})
    for path in files_of(tmp_path / "b") + (files_of(base) if private == "base" else []):
        path.chmod(0o600)
    modes = [path.stat().st_mode for path in files_of(base)]
    umask = os.umask(0o077 if private == "new" else 0o022)
    try:
        prefix = checkpoint.save(tmp_path / "b", tensors, base=base)
    finally:
        os.umask(umask)
    expected = 0o644 if private == "base" else 0o600
    assert {stat.S_IMODE(path.stat().st_mode) for path in files_of(prefix)} == {expected}
    assert [path.stat().st_mode for path in files_of(base)] == modes
    assert_holds(prefix, tensors)


def test_a_save_is_durable_even_if_its_base_was_not(first, tmp_path):
    """Another program has just copied the base, and has not synced it."""
    (base, tensors), run, survived = first, tmp_path / "run", tmp_path / "survived"
    run.mkdir()
    survived.mkdir()
    with contextlib.closing(Disk(run)) as disk, mock.patch("os.fsync", disk.fsync):
        for path in files_of(base):
            shutil.copy(path, run)
        prefix = checkpoint.save(run / "b", tensors, base=run / "a")
        for name, content in disk.after_power_cut(lambda options: options[0]).items():
            (survived / name).write_bytes(content)
    assert own_bytes(prefix) < 0.03 * size_of(tensors)
    assert_holds(survived / "b", tensors)


def test_a_save_that_died_before_its_index_leaves_no_link_behind(first, tmp_path):
    base, tensors = first
    files = files_of(checkpoint.save(tmp_path / "b", tensors, base=base))
    (tmp_path / "b.index").unlink()
    prefix = checkpoint.save(tmp_path / "b", tensors, base=base)
    assert files_of(prefix) == files
    assert_holds(prefix, tensors)


def test_a_save_over_its_own_base(first):
    base, tensors = first
    inodes = {path.stat().st_ino for path in files_of(base) if path.stat().st_size > 1 << 20}
    checkpoint.save(base, trained(tensors), base=base)
    assert_holds(base, trained(tensors))
    assert inodes < {path.stat().st_ino for path in files_of(base)}


def test_an_open_reader_of_the_base_is_not_disturbed(first, tmp_path):
    base, tensors = first
    with mock.patch("tffs.vfs.open_files._MAX_OPEN", 1), checkpoint.load_checkpoint(base) as reader:
        reader.get_tensors(["0/kernel", "1/kernel"])
        checkpoint.save(tmp_path / "b", tensors, base=base)
        for name in ("0/kernel", "1/kernel"):
            assert np.array_equal(reader.get_tensor(name), tensors[name])


def test_a_plain_base_starts_a_chain(tmp_path):
    tensors = model(2)
    checkpoint.CheckpointManager(tmp_path / "run").save(1, tensors)
    checkpoint.save(tmp_path / "b", tensors, base=tmp_path / "run")
    prefix = checkpoint.save(tmp_path / "c", trained(tensors), base=tmp_path / "b")
    assert own_bytes(prefix) < 0.03 * size_of(tensors)


def test_where_all_has_changed_the_save_is_a_plain_one(first, tmp_path):
    base, tensors = first
    tensors = {name: value * 3 for name, value in tensors.items()}
    data, _ = files_of(checkpoint.save(tmp_path / "b", tensors, base=base))
    assert data.read_bytes() == files_of(checkpoint.save(tmp_path / "c", tensors))[0].read_bytes()


def test_slices_ties_streams_and_progress(tf, root):
    weights, reports = model(1)["0/kernel"], []
    tensors = {"w": weights, "tied": weights, "turned": weights.T, "rows": weights[:999]}

    def save(name):
        rows = checkpoint.Chunked(np.int32, (999, 64), [tensors["rows"]])
        options = {"max_shard_size": 1 << 20, "progress": lambda *done: reports.append(done)}
        return checkpoint.save(
            f"{root}/{name}", tensors | {"rows": rows}, base=f"{root}/a", **options
        )

    save("a")
    weights[-1, -1] += 1
    prefix = save("b")
    assert_holds(prefix, tensors)
    assert_tensorflow_reads(tf, prefix, tensors)
    assert reports[-1][0] == reports[-1][1] > 0
    if "://" not in root:
        assert max(map(os.path.getsize, files_of(prefix))) <= 1 << 20
        assert own_bytes(prefix) < 0.45 * size_of(tensors)


def test_a_module_with_tied_weights(tmp_path):
    import torch

    module = torch.nn.Sequential(*(torch.nn.Linear(512, 512).bfloat16() for _ in range(3)))
    module[2].weight = module[0].weight
    manager = checkpoint.CheckpointManager(tmp_path, incremental=True)
    manager.save(1, {"model": module})
    assert own_bytes(manager.save(2, {"model": module})) < 20_000
    restored = manager.restore(framework="torch")["model"]
    assert all(torch.equal(restored[name], value) for name, value in module.state_dict().items())


def test_ranks_each_reuse_their_own_files(tf, root):
    manager, tensors = checkpoint.CheckpointManager(root, 2, incremental=True), model(4)
    for step in range(2):
        tensors = trained(tensors)
        save, items = manager.begin(step, 3), list(tensors.items())
        prefix = manager.commit(save, [save.write(r, dict(items[r::3])) for r in range(3)])
    assert "://" in root or own_bytes(prefix) < 0.03 * size_of(tensors)
    assert_holds(prefix, tensors)
    assert_tensorflow_reads(tf, prefix, tensors)


def test_only_a_bundle_takes_a_base(first, tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="base"):
        checkpoint.save(tmp_path / "b.safetensors", {"x": 1}, base=first[0])
