"""Saves to put faults into, and what must hold afterwards, to tffs and to TensorFlow."""

import contextlib
import json
import os
import tempfile

import numpy as np
import safetensors.numpy

from tffs import checkpoint, errors
from tffs.checkpoint.formats import probing
from tffs.checkpoint.training import history
from tffs.checkpoint.writing.ranks import ShardedSave
from tffs.registry import filesystem_for

OLD, NEW, NEXT = 2, 3, 4
ROWS = 96


def tensors(version, columns=256):
    """Every version has the same shapes, and differs from the others in every tensor."""
    weights = np.arange(ROWS * columns, dtype=np.float32).reshape(ROWS, columns) + version
    return {
        "version": np.array(version, np.int64),
        "weights": weights,
        "label": np.array([b"version %09d" % version], object),
    }


def frozen(length):
    """A tensor that is the same in every version."""
    return np.arange(length, dtype=np.int32)


def version_of(loaded):
    """Requires every tensor to be of one version."""
    loaded = dict(loaded)
    for name in [name for name in loaded if name.startswith("frozen")]:
        array = loaded.pop(name)
        assert np.array_equal(array, frozen(len(array))), f"{name} has changed"
    version = int(loaded["version"])
    expected = tensors(version, loaded["weights"].shape[1])
    assert loaded.keys() == expected.keys()
    for name, array in expected.items():
        assert np.array_equal(loaded[name], array), f"{name} is not of version {version}"
    return version


def read_version(prefix):
    """None if there is no checkpoint."""
    return version_of(checkpoint.load(prefix)) if probing.is_file(prefix + ".index") else None


def tensorflow_version(tf, prefix):
    if not os.path.exists(prefix + ".index"):
        return None
    reader = tf.train.load_checkpoint(prefix)
    types = reader.get_variable_to_dtype_map()
    restored = tf.raw_ops.RestoreV2(
        prefix=prefix,
        tensor_names=[*types],
        shape_and_slices=[""] * len(types),
        dtypes=[*types.values()],
    )
    version = version_of({name: reader.get_tensor(name) for name in types})
    assert version == version_of({n: t.numpy() for n, t in zip(types, restored, strict=True)})
    return version


@contextlib.contextmanager
def on_local_disk(directory):
    """The folder where TensorFlow can read it."""
    if "://" not in directory:
        yield directory
        return
    with tempfile.TemporaryDirectory() as copy:
        for name in probing.children(directory):
            with open(f"{copy}/{name}", "wb") as file:
                file.write(filesystem_for(directory).read_file(f"{directory}/{name}"))
        yield copy


def unreferenced_files(prefix):
    directory, name = prefix.rsplit("/", 1)
    with checkpoint.load_checkpoint(prefix) as reader:
        files = {f"{directory}/{child}" for child in probing.children(directory, name + ".")}
        return files - set(reader.files())


class NewSave:
    before = None
    reuses_data = False

    def prepare(self, directory):
        if self.before is not None:
            self.run(directory, self.before)

    def run(self, directory, version, columns=256):
        size = ROWS * columns * 3  # Two shards.
        checkpoint.save(f"{directory}/model", tensors(version, columns), max_shard_size=size)

    def check(self, tf, directory):
        """The version that the folder holds, whole."""
        version = read_version(f"{directory}/model")
        with on_local_disk(directory) as local:
            assert tensorflow_version(tf, f"{local}/model") == version
        return version

    def check_next_save(self, directory, version=NEXT):
        NewSave.run(self, directory, version)
        assert read_version(f"{directory}/model") == version
        if filesystem_for(directory).capabilities_at(f"{directory}/model").exclusive_commits:
            assert not unreferenced_files(f"{directory}/model")

    def after(self, version):
        return version


class Overwrite(NewSave):
    before = OLD


class OverwriteByRanks(Overwrite):
    def run(self, directory, version, columns=256):
        values = tensors(version, columns)
        weights, half = values.pop("weights"), ROWS // 2
        save, receipts = ShardedSave(f"{directory}/model", 2), []
        try:
            for rank in range(2):
                with save.writer(rank) as writer:
                    writer.add(*values.popitem())
                    rows = weights[rank * half :][:half]
                    writer.add_slice(
                        "weights", rows, full_shape=weights.shape, start=(rank * half, 0)
                    )
                receipts.append(writer.receipt)
            save.commit(receipts)
        except errors.TffsError:
            save.abort(receipts)
            raise


class ManagedSave(NewSave):
    before = OLD

    def prepare(self, directory):
        for step in (OLD - 1, OLD):
            self.run(directory, step)

    def run(self, directory, version, columns=256):
        checkpoint.CheckpointManager(directory, 2).save(version, tensors(version, columns))

    def check(self, tf, directory):
        manager = checkpoint.CheckpointManager(directory)
        steps = manager.steps
        assert steps[-2:] == [steps[-1] - 1, steps[-1]], "the latest two must stay"
        assert version_of(checkpoint.load(directory)) == steps[-1]
        assert [version_of(manager.restore(step)) for step in steps] == steps
        with on_local_disk(directory) as local:
            listed = tf.train.get_checkpoint_state(local).all_model_checkpoint_paths
            versions = [tensorflow_version(tf, prefix) for prefix in listed]
            assert versions in (steps[-2:], steps[-3:-1]), "the state file must stay right"
            assert tf.train.latest_checkpoint(local) == listed[-1]
        return steps[-1]

    def check_next_save(self, directory, version=NEXT):
        latest = checkpoint.CheckpointManager(directory).latest_step
        self.run(directory, version)
        assert checkpoint.CheckpointManager(directory).steps == [latest, version]
        assert read_version(checkpoint.latest_checkpoint(directory)) == version


class IncrementalSave(ManagedSave):
    """Each save takes over files of the one before, whose own base it then prunes."""

    reuses_data = True

    def run(self, directory, version, columns=256):
        values = tensors(version, columns) | {"frozen": frozen(20_000), "frozen2": frozen(80_000)}
        self.save(checkpoint.CheckpointManager(directory, 2, incremental=True), version, values)

    def save(self, manager, version, values):
        manager.save(version, values)


class IncrementalSaveByRanks(IncrementalSave):
    def save(self, manager, version, values):
        save, receipts, items = manager.begin(version, 2), [], list(values.items())
        try:
            for rank in range(2):
                receipts.append(save.write(rank, dict(items[rank::2])))
            manager.commit(save, receipts)
        except errors.TffsError:
            save.abort(receipts)
            raise


class IncrementalOverwrite(Overwrite):
    """The base is the very checkpoint that the save replaces."""

    reuses_data = True

    def run(self, directory, version, columns=256):
        prefix, values = f"{directory}/model", tensors(version, columns)
        checkpoint.save(prefix, values | {"frozen": frozen(20_000)}, base=prefix)


class CopyInStore(NewSave):
    reuses_data = True

    def prepare(self, directory):
        values = {"frozen": frozen(1_400_000), **tensors(NEW), "frozen2": frozen(20_000)}
        checkpoint.save(f"{directory}/source", values)

    def run(self, directory, version):
        checkpoint.copy(f"{directory}/source", f"{directory}/model")

    def check(self, tf, directory):
        assert read_version(f"{directory}/source") == NEW
        return super().check(tf, directory)


class EditInStore(CopyInStore):
    def run(self, directory, version):
        source, renames = f"{directory}/source", {"^frozen$": "frozen3"}
        checkpoint.edit(source, f"{directory}/model", rename=renames)


class Deletion(Overwrite):
    def prepare(self, directory):
        NewSave.run(self, directory, OLD)
        history.add_to_state(f"{directory}/model")

    def run(self, directory, version):
        checkpoint.delete_checkpoint(f"{directory}/model")

    def check(self, tf, directory):
        version = super().check(tf, directory)
        assert version or checkpoint.get_checkpoint_state(directory) is None
        return version

    def after(self, version):
        return None


class Export(NewSave):
    """A save in another format, which that format's own library must read too."""

    def __init__(self, name, before, is_sharded=False):
        self._name, self.before, self._is_sharded = name, before, is_sharded

    def run(self, directory, version, columns=256):
        values = tensors(version, columns)
        del values["label"]
        size = ROWS * columns * 4 if self._is_sharded else None  # Two shards.
        checkpoint.save(f"{directory}/{self._name}", values, max_shard_size=size)

    def check(self, tf, directory):
        commit_point = self._name + (".index.json" if self._is_sharded else "")
        if not probing.is_file(f"{directory}/{commit_point}"):
            return None
        version = self._version_of(checkpoint.load(f"{directory}/{self._name}"))
        with on_local_disk(directory) as local:
            assert self._version_of(self._load_elsewhere(local, commit_point)) == version
        return version

    def check_next_save(self, directory, version=NEXT):
        self.run(directory, version)
        assert self.check(None, directory) == version

    def _load_elsewhere(self, directory, name):
        if name.endswith(".npz"):
            with np.load(f"{directory}/{name}", allow_pickle=False) as archive:
                return dict(archive)
        if not self._is_sharded:
            return safetensors.numpy.load_file(f"{directory}/{name}")
        with open(f"{directory}/{name}") as index:
            placed = json.load(index)["weight_map"]
        return {k: safetensors.numpy.load_file(f"{directory}/{placed[k]}")[k] for k in placed}

    @staticmethod
    def _version_of(loaded):
        return version_of({**loaded, "label": tensors(int(loaded["version"]))["label"]})


EXPORTS = {
    "new safetensors": Export("model.safetensors", None),
    "safetensors": Export("model.safetensors", OLD),
    "sharded safetensors": Export("model.safetensors", OLD, is_sharded=True),
    "npz": Export("model.npz", OLD),
}
SCENARIOS = {
    "new": NewSave(),
    "overwrite": Overwrite(),
    "ranks": OverwriteByRanks(),
    "managed": ManagedSave(),
    "deletion": Deletion(),
}
INCREMENTS = {
    "managed": IncrementalSave(),
    "ranks": IncrementalSaveByRanks(),
    "overwrite": IncrementalOverwrite(),
}
COPIES = {"copy": CopyInStore(), "edit": EditInStore()}


def check_outcome(tf, scenario, directory, has_returned):
    """After a run towards `NEW`: old or new and whole, new if it returned, and open to the next."""
    allowed = [scenario.after(NEW)] + [scenario.before] * (not has_returned)
    assert scenario.check(tf, directory) in allowed
    scenario.check_next_save(directory)
