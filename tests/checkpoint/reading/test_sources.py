"""Paths, state files, and the functions of tf.train that read them."""

import gzip
import inspect
import os
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tffs import checkpoint, errors
from tffs.checkpoint.formats import probing
from tffs.checkpoint.reading import sources


def save_step(prefix, step):
    return checkpoint.save(prefix, {"step": step})


def step_at(path):
    return checkpoint.load_variable(path, "step")


def write_state(folder, recorded):
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{recorded}"\n')


def test_spellings(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert save_step("~/run [1]*?/é", 1) == f"{tmp_path}/run [1]*?/é"
    save_step("run 1ab/é", 2)
    for suffix in ("/é", "/é.index", "/é.meta", "/é.data-00000-of-00001", "", "/", "//", "/é/"):
        for start in ("", "./", "~/", f"{tmp_path}/", f"file://{tmp_path}/"):
            assert step_at(f"{start}run [1]*?{suffix}") == 1
    assert step_at(bytes(tmp_path / "run 1ab")) == 2
    monkeypatch.chdir("run 1ab")
    assert step_at(".") == step_at("é") == 2
    write_state(Path(), "é")
    assert step_at("checkpoint") == 2


def test_a_reader_survives_a_change_of_directory(tmp_path, monkeypatch):
    save_step(tmp_path / "a/m", 1)
    save_step(tmp_path / "b/m", 2)
    monkeypatch.chdir(tmp_path / "a")
    reader = checkpoint.load_checkpoint("m")
    monkeypatch.chdir(tmp_path / "b")
    assert reader.get_tensor("step") == 1


def test_a_saved_model(tf, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(3)
    tf.saved_model.save(module, str(tmp_path))
    for name in ("", "variables", "variables/variables", "saved_model.pb"):
        assert checkpoint.load_variable(tmp_path / name, "w/.ATTRIBUTES/VARIABLE_VALUE") == 3


def test_a_real_prefix_wins(tmp_path):
    save_step(tmp_path / "checkpoint", 1)
    save_step(tmp_path / "m", 2)
    write_state(tmp_path, "m")
    save_step(tmp_path / "m/inner", 3)
    assert [step_at(f"{tmp_path}/{name}") for name in ("checkpoint", "", "m", "m/")] == [1, 2, 2, 3]


def test_several_candidates_are_listed(tmp_path):
    for step in (1000, 999):
        save_step(tmp_path / f"ckpt-{step}", step)
    with pytest.raises(errors.InvalidArgumentError, match="'ckpt-999', 'ckpt-1000'"):
        checkpoint.load(tmp_path)
    with pytest.raises(errors.NotFoundError, match="'ckpt-999', 'ckpt-1000'"):
        checkpoint.load(tmp_path / "ckpt-5")


def test_a_dangling_state_file_never_gives_an_older_checkpoint(tmp_path):
    save_step(tmp_path / "ckpt-1", 1)
    write_state(tmp_path, "ckpt-2")
    with pytest.raises(errors.NotFoundError, match=r"'ckpt-2', which is missing.*'ckpt-1'"):
        checkpoint.load(tmp_path)
    assert checkpoint.latest_checkpoint(tmp_path) is None


@pytest.mark.parametrize("inner", ["m", "sub/m"])
def test_a_copied_folder_reads_its_own_files(tmp_path, inner):
    write_state(tmp_path, save_step(tmp_path / "old" / inner, 1))
    assert step_at(tmp_path) == 1
    shutil.move(tmp_path / "checkpoint", tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    save_step(tmp_path / "new" / inner, 2)
    assert step_at(tmp_path / "new") == 2
    assert checkpoint.latest_checkpoint(tmp_path / "new") == str(tmp_path / "new" / inner)


def test_a_state_file_cannot_lead_to_another_scheme(tmp_path, ram_url):
    write_state(tmp_path, save_step(f"{ram_url}/m", 1))
    with pytest.raises(errors.NotFoundError):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        'model_checkpoint_path: "é"\r\nall_model_checkpoint_paths: "é"\r\n',
        '\ufeffmodel_checkpoint_path: "é"',
        '# by hand\n\n  model_checkpoint_path:"\\303\\251" ;\t\n',
        "model_checkpoint_path: 'decoy'\nmodel_checkpoint_path: '\\xc3' '\\xa9'",
        'model_checkpoint_path: "C:\\\\Users\\\\me\\\\é"',
    ],
)
def test_state_files_as_people_save_them(tmp_path, text):
    save_step(tmp_path / "decoy", 0)
    save_step(tmp_path / "é", 1)
    (tmp_path / "checkpoint").write_bytes(text.encode())
    assert step_at(tmp_path) == 1


@pytest.mark.parametrize("content", [b"", b"what: 1", b"\xff\xfe", b"# nothing"])
def test_a_damaged_state_file_is_not_taken_for_no_checkpoint(tmp_path, content):
    (tmp_path / "checkpoint").write_bytes(content)
    with pytest.raises(errors.DataLossError, match="checkpoint: not a checkpoint state file"):
        checkpoint.latest_checkpoint(tmp_path)


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a", "b")


@pytest.mark.parametrize(
    ("write", "kind", "is_sound"),
    [
        (lambda path: path.write_bytes(b"GGUF" + bytes(99)), "GGUF", True),
        (lambda path: path.write_bytes(pickle.dumps({})), "pickle", True),
        (lambda path: path.write_bytes(b""), "empty", False),
        (lambda path: path.write_text("<!DOCTYPE html><title>Sign in</title>"), "HTML", False),
    ],
)
def test_other_files_are_named(tmp_path, write, kind, is_sound):
    write(tmp_path / "model")
    with pytest.raises(errors.UnimplementedError if is_sound else errors.DataLossError, match=kind):
        checkpoint.load(tmp_path / "model")
    write(tmp_path / "model.index")
    with pytest.raises(errors.DataLossError, match=f"index: not a TensorFlow checkpoint.*{kind}"):
        checkpoint.load(tmp_path / "model.index")


@pytest.mark.parametrize("write", [write_zip, lambda path: path.write_bytes(gzip.compress(b"x"))])
def test_an_archive_without_a_checkpoint(tmp_path, write):
    write(tmp_path / "model")
    with pytest.raises(errors.NotFoundError, match="holds no checkpoint"):
        checkpoint.load(tmp_path / "model")


@pytest.mark.parametrize("name", ["model.safetensors", "unet.safetensors"])
def test_opening_a_folder_does_not_probe_its_other_files(tmp_path, reads, name):
    safetensors.numpy.save_file({"step": np.array(4)}, tmp_path / name)
    assert step_at(f"counted://{tmp_path}") == 4
    alone = len(reads)
    for other in "README.md", ".gitattributes", "config.json", "spiece.model", "model.onnx":
        (tmp_path / other).write_bytes(bytes(100))
    assert step_at(f"counted://{tmp_path}") == 4 and len(reads) == 2 * alone


def test_a_format_that_is_not_read_is_not_damage(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.npz", "")
    with pytest.raises(errors.UnimplementedError, match=r"m\.keras: .*model\.weights\.h5"):
        checkpoint.verify(tmp_path / "m.keras")


@pytest.mark.parametrize(
    ("name", "needed", "extra"), [("m.h5", "h5py", "keras"), ("_METADATA", "zstandard", "orbax")]
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, needed, extra):
    for module in [one for one in sys.modules if f".checkpoint.formats.{extra}" in one]:
        if module.startswith("tffs."):
            monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, needed, None)
    (tmp_path / name).write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(errors.UnimplementedError, match=rf"{needed}.*tffs\[{extra}\]"):
        checkpoint.load(tmp_path / name)


@pytest.mark.parametrize("name", ["unet.safetensors", "unet.sft", "weights"])
def test_safetensors_open_under_any_name_and_through_their_folder(tmp_path, name):
    safetensors.numpy.save_file({"step": np.array(4)}, tmp_path / name)
    (tmp_path / "config.json").write_text('{"layers": 2}')
    assert step_at(tmp_path / name) == step_at(tmp_path) == 4
    assert checkpoint.verify(tmp_path) == []


def test_a_lone_shard_does_not_pass_for_its_folders_model(tmp_path):
    safetensors.numpy.save_file({"step": np.array(4)}, tmp_path / "m-00001-of-00002.safetensors")
    with pytest.raises(errors.NotFoundError, match="index is missing"):
        checkpoint.load(tmp_path)


def test_another_tools_index_is_not_a_checkpoint(tmp_path):
    save_step(tmp_path / "m", 1)
    (tmp_path / "faiss.index").write_bytes(b"IxF2" + bytes(200))
    assert step_at(tmp_path) == 1


def test_a_bundle_under_another_formats_name_still_opens(tmp_path):
    save_step(tmp_path / "m", 1)
    for file in list(tmp_path.iterdir()):
        file.rename(tmp_path / file.name.replace("m", "m.safetensors", 1))
    assert step_at(tmp_path / "m.safetensors") == 1


def test_data_without_an_index(tmp_path):
    Path(save_step(tmp_path / "m", 1) + ".index").rename(tmp_path / "renamed")
    with pytest.raises(errors.NotFoundError, match=r"m\.index: the checkpoint's index is missing"):
        checkpoint.load(tmp_path / "m.data-00000-of-00001")
    with pytest.raises(errors.InvalidArgumentError, match="it is a V2 index"):
        checkpoint.load(tmp_path / "renamed")


@pytest.mark.parametrize(
    "name",
    [
        "load_checkpoint",
        "list_variables",
        "load_variable",
        "latest_checkpoint",
        "get_checkpoint_state",
        "checkpoints_iterator",
    ],
)
def test_signatures_are_tensorflows(tf, name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    assert positional(getattr(checkpoint, name)) == positional(getattr(tf.train, name))


def test_a_managed_folder_reads_as_in_tensorflow(tf, tmp_path):
    folder = str(tmp_path)
    assert checkpoint.latest_checkpoint(folder) is checkpoint.get_checkpoint_state(folder) is None
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=tf.Variable([1.0])), folder, 2)
    for _ in range(3):
        manager.save()
    assert checkpoint.latest_checkpoint(folder) == tf.train.latest_checkpoint(folder)
    assert str(checkpoint.get_checkpoint_state(folder)) == str(
        tf.train.get_checkpoint_state(folder)
    )
    assert checkpoint.list_variables(folder) == tf.train.list_variables(folder)
    name = "w/.ATTRIBUTES/VARIABLE_VALUE:0"
    assert checkpoint.load_variable(folder, name) == tf.train.load_variable(folder, name)
    assert checkpoint.NewCheckpointReader(manager.latest_checkpoint).has_tensor(name[:-2].encode())


def test_checkpoints_iterator(tmp_path):
    def publish(step):
        write_state(tmp_path, Path(save_step(tmp_path / f"m-{step}", step)).name)

    later = [3, 2]

    def on_timeout():
        if not later:
            return True
        publish(later.pop())
        return False

    publish(1)
    prefixes = checkpoint.checkpoints_iterator(tmp_path, timeout=0, timeout_fn=on_timeout)
    assert list(map(step_at, prefixes)) == [1, 2, 3]
    assert list(checkpoint.checkpoints_iterator(tmp_path / "none", timeout=0)) == []


@pytest.mark.parametrize("count", [3, 3000])
def test_a_missing_name_suggests_the_nearest(tmp_path, count):
    tensors = {f"layer_{n}/bias": 0 for n in range(count)} | {"output/kernel": 0}
    prefix = checkpoint.save(tmp_path / "m", tensors)
    with pytest.raises(errors.NotFoundError, match=r"m\.index.*did you mean 'output/kernel'"):
        checkpoint.load(prefix, ["output/kernal"])


def test_a_url_that_pathlib_collapsed_is_not_a_local_path(tmp_path, monkeypatch, ram_url):
    monkeypatch.chdir(tmp_path)
    for path in (Path(ram_url) / "m", str(Path(ram_url) / "m")):
        for call in (step_at, checkpoint.latest_checkpoint, lambda path: save_step(path, 1)):
            with pytest.raises(errors.InvalidArgumentError, match="keep a URL in a str"):
                call(path)
    assert not list(tmp_path.iterdir())
    assert step_at(save_step("./odd:/m", 1)) == 1


def test_a_folder_that_never_moved_is_not_mistaken_for_a_copy_inside_it(tmp_path):
    write_state(tmp_path, save_step(tmp_path / "m", 1))
    save_step(tmp_path / tmp_path.name / "m", 2)
    assert step_at(tmp_path) == 1


def test_a_long_entry_takes_few_looks(tmp_path, monkeypatch):
    write_state(tmp_path, "a/" * 5000 + "m")
    looks, stat = [], probing.stat
    monkeypatch.setattr(probing, "stat", lambda url: looks.append(url) or stat(url))
    with pytest.raises(errors.NotFoundError) as caught:
        checkpoint.load(tmp_path)
    assert len(looks) < 100
    assert len(str(caught.value)) < 2000


@pytest.mark.parametrize(
    "read", [step_at, lambda path: step_at(checkpoint.latest_checkpoint(path))]
)
@pytest.mark.parametrize("by_tffs", [True, False])
def test_a_trainer_may_prune_what_the_state_file_just_named(tmp_path, monkeypatch, read, by_tffs):
    manager = checkpoint.CheckpointManager(tmp_path, max_to_keep=1)
    manager.save(1, {"step": 1})
    if not by_tffs:
        write_state(tmp_path, "ckpt-1")

    def read_early(url):
        monkeypatch.undo()
        latest = sources.read_latest(url)
        checkpoint.delete_checkpoint(tmp_path / "ckpt-1")
        manager.save(2, {"step": 2})
        return latest

    monkeypatch.setattr(sources, "read_latest", read_early)
    assert read(tmp_path) == 2


def test_clutter_does_not_hide_the_only_checkpoint(tmp_path):
    save_step(tmp_path / "m", 1)
    (tmp_path / "._m.index").write_bytes(b"\0\5\x16\7" + bytes(200))
    (tmp_path / "dangling").symlink_to("gone")
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    assert step_at(tmp_path) == 1


def test_a_stand_in_is_named_through_its_folder(tmp_path):
    (tmp_path / "model.ckpt").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(errors.NotFoundError, match=r"'model\.ckpt' is a Git LFS pointer"):
        checkpoint.load(tmp_path)
    write_state(tmp_path, "/elsewhere/model.ckpt")
    assert checkpoint.latest_checkpoint(tmp_path) == str(tmp_path / "model.ckpt")
    with pytest.raises(errors.DataLossError, match=r"model\.ckpt: .*Git LFS pointer"):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize("name", ["m", "m.index"])
def test_a_dangling_link_is_named(tmp_path, name):
    (tmp_path / "m.index").symlink_to("gone")
    with pytest.raises(errors.NotFoundError, match="a link to a missing file"):
        checkpoint.load(tmp_path / name)


def test_arguments_that_tensorflow_takes_or_refuses(tmp_path, monkeypatch):
    prefix = save_step(tmp_path / "m", 1)
    write_state(tmp_path, "m")
    for name in (str(tmp_path / "checkpoint"), Path("checkpoint"), b"checkpoint"):
        assert checkpoint.latest_checkpoint(f"{tmp_path}/", name) == prefix
    assert checkpoint.load_variable(prefix, b"step:0") == 1
    monkeypatch.chdir(tmp_path)
    assert checkpoint.latest_checkpoint("") == "m"
    with pytest.raises(errors.InvalidArgumentError, match="not NoneType"):
        checkpoint.latest_checkpoint(None)


def test_a_trainer_may_prune_what_was_just_resolved(tmp_path, monkeypatch):
    manager = checkpoint.CheckpointManager(tmp_path, max_to_keep=1)
    manager.save(1, {"step": 1})
    stale = sources.resolve(tmp_path)
    manager.save(2, {"step": 2})
    monkeypatch.setattr(sources, "resolve", lambda path: monkeypatch.undo() or stale)
    reader = checkpoint.load_checkpoint(tmp_path)
    assert reader.has_tensor(tensor_str="step")
    assert reader.get_tensor(tensor_str="step") == 2
