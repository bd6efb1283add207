"""An archive is a folder."""

import gc
import gzip
import io
import os
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import tffs
from tests.support.tools import assert_identical, flip_byte, noise
from tffs import checkpoint, errors
from tffs.checkpoint.formats import archives

TENSORS = {"w": noise(400, 300), "b": np.arange(3)}
KINDS = pytest.mark.parametrize("kind", ["zip", "stored.zip", "tar", "tar.gz"])


def pack(folder, kind):
    """Packs a folder, with its name, and deletes it."""
    path = folder.with_name(f"model.{kind}")
    if kind.endswith("zip"):
        method = zipfile.ZIP_DEFLATED if kind == "zip" else zipfile.ZIP_STORED
        with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
            for file in sorted(folder.rglob("*")):
                archive.write(file, file.relative_to(folder.parent))
    else:
        options = {"mode": "w:gz", "compresslevel": 1} if kind == "tar.gz" else {"mode": "w"}
        with tarfile.open(path, **options) as archive:
            archive.add(folder, f"./{folder.name}")
    shutil.rmtree(folder)
    return path


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "run").mkdir()
    return folder


@KINDS
def test_a_run_in_an_archive(folder, kind, tmp_path, monkeypatch):
    manager = checkpoint.CheckpointManager(folder)
    manager.save(5, {"w": np.ones(2)})
    manager.save(6, TENSORS)
    path = pack(folder, kind)
    monkeypatch.chdir(tmp_path)
    for spelling in path, path.name, f"{path}/", f"{path}/run", f"{path}/run/ckpt-6.index":
        assert_identical(checkpoint.load(spelling, ["w", "b"], mmap=True), TENSORS)
    assert checkpoint.load(f"{path}/run/ckpt-5")["w"].tolist() == [1, 1]
    assert checkpoint.verify(path) == []
    assert checkpoint.diff(path, checkpoint.convert(path, "out").path).differences == []
    assert checkpoint.diff(path, checkpoint.copy(path, "copy/").path).differences == []
    with pytest.raises(errors.NotFoundError, match="ckpt-5"):
        checkpoint.load(f"{path}/run/ckpt-7")


@KINDS
@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.pt"])
def test_any_format_in_an_archive_of_any_name(folder, kind, name, ram_url):
    if name == "m.pt":
        torch = pytest.importorskip("torch")
        torch.save({key: torch.from_numpy(a) for key, a in TENSORS.items()}, folder / name)
    else:
        checkpoint.save(folder / name, TENSORS)
    (folder / "config.json").write_text("{}")
    tffs.gfile.copy(str(pack(folder, kind)), url := f"{ram_url}/download")
    assert_identical(checkpoint.load(url), TENSORS)


def test_one_compressed_file(folder):
    path = folder / "m.safetensors.gz"
    save_file(TENSORS, folder / "plain")
    path.write_bytes(gzip.compress((folder / "plain").read_bytes(), 1))
    assert_identical(checkpoint.load(path), TENSORS)


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_a_compressed_archive_is_read_once(folder, kind, reads):
    checkpoint.save(folder / "m", {"w": noise(1000, 1000)}, max_shard_size=1 << 20)
    path = pack(folder, kind)
    with checkpoint.load_checkpoint(f"counted://{path}") as reader:
        reader.get_slice("w")[900], reader.get_tensors(), reader.find_faults()
    assert sum(reads) < 1.1 * path.stat().st_size


def test_listing_a_tar_reads_under_two_percent(folder, reads):
    checkpoint.save(folder / "m", {"w": noise(2000, 1000)})
    path = pack(folder, "tar")
    assert checkpoint.list_variables(f"counted://{path}") == [("w", [2000, 1000])]
    assert sum(reads) < 0.02 * path.stat().st_size


@pytest.mark.parametrize("kind", ["zip", "stored.zip", "tar.gz"])
def test_the_archives_checksum_guards_a_format_without_one(folder, kind):
    save_file(TENSORS, folder / "m.safetensors")
    path = pack(folder, kind)
    flip_byte(path, path.stat().st_size // 2)
    with pytest.raises(errors.DataLossError):
        checkpoint.load(path, "b")
    assert checkpoint.verify(path)


def test_a_stored_member_lists_unverified_but_gives_no_value_so(folder):
    """Flax's numbers are read with its headers, so no later read would pass the damage."""
    serialization = pytest.importorskip("flax.serialization")
    (folder / "m.msgpack").write_bytes(serialization.to_bytes({"step": 7, **TENSORS}))
    path = pack(folder, "stored.zip")
    path.write_bytes(path.read_bytes().replace(b"step\7", b"step\6"))
    with checkpoint.load_checkpoint(path) as reader:
        assert list(reader) == ["b", "step", "w"]
        with pytest.raises(errors.DataLossError, match="checksum"):
            reader.get_tensor("step")
    for use in checkpoint.load_tree, lambda path: checkpoint.copy(path, f"{folder}/copy/"):
        with pytest.raises(errors.DataLossError, match="checksum"):
            use(path)


def test_a_stored_bundle_is_read_in_parts_under_its_own_checksums(folder, reads):
    checkpoint.save(folder / "m", {"a": noise(10), "w": noise(2000, 1000)})
    path = pack(folder, "stored.zip")
    flip_byte(path, path.stat().st_size // 2)
    assert np.array_equal(checkpoint.load_variable(f"counted://{path}", "a"), noise(10))
    assert sum(reads) < 0.05 * path.stat().st_size
    for use in checkpoint.load, lambda path: checkpoint.copy(path, f"{folder}/copy/"):
        with pytest.raises(errors.DataLossError, match="checksum"):
            use(path)


@KINDS
def test_a_cut_archive_is_damaged(folder, kind):
    checkpoint.save(folder / "a.npz", TENSORS)
    checkpoint.save(folder / "b.npz", TENSORS)
    path = pack(folder, kind)
    size = path.stat().st_size // 2
    if kind == "tar":  # Between members, which `tarfile` takes for the end.
        with tarfile.open(path) as archive:
            size = archive.getmembers()[-1].offset
    os.truncate(path, size)
    with pytest.raises(errors.DataLossError, match="cut short"):
        checkpoint.load(path)


def test_links_lead_only_to_members(folder, tmp_path):
    checkpoint.save(outside := tmp_path / "outside.safetensors", TENSORS)
    shutil.copy(outside, folder / "blob")
    os.link(folder / "blob", folder / "hard.safetensors")
    links = {"soft": "hard.safetensors", "up": "../../outside.safetensors", "far": outside}
    for name, target in links.items():
        os.symlink(target, folder / f"{name}.safetensors")
    path = pack(folder, "tar")
    assert_identical(checkpoint.load(f"{path}/run/soft.safetensors"), TENSORS)
    for name in "run/up", "run/far", "../outside":
        with pytest.raises(errors.NotFoundError):
            checkpoint.load(f"{path}/{name}.safetensors")


def test_a_state_file_cannot_lead_out(folder, tmp_path):
    outside = checkpoint.save(tmp_path / "outside", TENSORS)
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{outside}"\n')
    with pytest.raises(errors.NotFoundError, match="which is missing"):
        checkpoint.load(pack(folder, "zip"))


@KINDS
def test_a_replaced_archive_is_never_mixed_with_the_old(folder, kind):
    save_file(TENSORS, folder / "m.safetensors")
    os.utime(path := pack(folder, kind), (0, 0))
    with checkpoint.load_checkpoint(path) as reader:
        folder.mkdir()
        save_file(new := {name: a + 1 for name, a in TENSORS.items()}, folder / "m.safetensors")
        pack(folder, kind)
        with pytest.raises(errors.ReplacedError):
            reader.get_tensors()
        assert_identical(checkpoint.load(path), new)


def test_nothing_stays_open_after_a_load(folder):
    checkpoint.save(folder / "m", TENSORS)
    path = pack(folder, "tar.gz")
    gc.collect()
    gc.disable()
    try:
        before = len(os.listdir("/proc/self/fd"))
        checkpoint.load(path)
        assert len(os.listdir("/proc/self/fd")) == before
    finally:
        gc.enable()


def test_limits(folder, tmp_path, monkeypatch):
    with zipfile.ZipFile(inner := io.BytesIO(), "w") as archive:
        archive.writestr("a/b/c/d", "")
    (folder / "inner.zip").write_bytes(inner.getvalue())
    with pytest.raises(errors.UnimplementedError, match="within an archive"):
        checkpoint.load(f"{pack(folder, 'tar')}/run/inner.zip")
    monkeypatch.setattr(archives, "MAX_MEMBERS", 3)
    (tmp_path / "m.zip").write_bytes(inner.getvalue())
    with pytest.raises(errors.ResourceExhaustedError, match="members"):
        checkpoint.load(tmp_path / "m.zip")


@KINDS
def test_an_archive_on_a_store(folder, kind, s3_url):
    checkpoint.CheckpointManager(folder).save(5, TENSORS)
    tffs.gfile.copy(str(pack(folder, kind)), url := f"{s3_url}/model.{kind}")
    assert_identical(checkpoint.load(url, ["w", "b"]), TENSORS)
    assert_identical(checkpoint.load(f"{url}/run/ckpt-5", ["w", "b"]), TENSORS)
