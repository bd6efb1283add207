"""The example plugin: one binary, in tffs and in TensorFlow."""

import numpy as np
import pytest

import tffs
from tests.native.building import package_folder, run_python, variation
from tffs import checkpoint, errors, registry
from tffs.testing import FilesystemConformance


@pytest.fixture
def root(example_library, tmp_path):
    tffs.load_plugin(example_library)
    return f"disk://{tmp_path}"


class TestConformance(FilesystemConformance):
    @pytest.fixture
    def root(self, root):
        return root


@pytest.mark.parametrize("mmap", [False, True])
def test_it_holds_a_checkpoint(root, mmap):
    tensors = {"w": np.random.default_rng(0).random((900, 1000)), "step": np.int64(7)}
    checkpoint.save(f"{root}/run/model", tensors)
    np.testing.assert_equal(checkpoint.load(f"{root}/run/model", mmap=mmap), tensors)


def test_an_overwrite_needs_a_declared_atomic_rename(root):
    checkpoint.save(f"{root}/model", {"a": np.arange(3)})
    with pytest.raises(errors.TffsError, match="atomic"):
        checkpoint.save(f"{root}/model", {"b": np.arange(4)})
    tffs.configure("disk", atomic_rename=True)
    checkpoint.save(f"{root}/model", {"b": np.arange(4)})
    assert list(checkpoint.load(f"{root}/model")) == ["b"]


def test_an_offset_past_4_gib(root, tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(5 << 30)
        file.write(b"far")
    with registry.filesystem_for(root).new_random_access_file(f"{root}/sparse") as file:
        assert (file.size, file.read((5 << 30) - 1, 9)) == ((5 << 30) + 3, b"\0far")


def test_deleting_a_tree_does_not_follow_links(root, tmp_path):
    for name in ("tree", "kept"):
        (tmp_path / name).mkdir()
    (tmp_path / "kept/file").touch()
    (tmp_path / "tree/link").symlink_to(tmp_path / "kept")
    registry.filesystem_for(root).delete_recursively(f"{root}/tree")
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["kept", "file"]


BOTH_HOSTS = """
    import sys
    import numpy as np
    import pytest
    import tffs
    from tffs import checkpoint

    first, folder, example, linked, scheme, needy = sys.argv[1:]
    if first == "tensorflow":
        import tensorflow
    tffs.load_plugin(example)
    tffs.load_plugin(linked)
    with pytest.raises(tffs.errors.FailedPreconditionError, match="_ZN3tsl3Env7DefaultEv"):
        tffs.load_plugin(needy)
    checkpoint.save(f"disk://{folder}/ours", {"w": np.arange(5.0)})
    assert ("tensorflow" in sys.modules) == (first == "tensorflow")
    if first == "tffs":
        assert "libtensorflow" not in open("/proc/self/maps").read()

    import tensorflow as tf
    tf.experimental.register_filesystem_plugin(example)
    tf.experimental.register_filesystem_plugin(linked)
    for root in (f"disk://{folder}", f"{scheme}://{folder}"):
        assert list(tf.train.load_variable(f"{root}/ours", "w")) == [0, 1, 2, 3, 4]
        saved = tf.train.Checkpoint(v=tf.Variable([1.5, 2.5])).save(f"{root}/{root[:4]}/theirs")
        assert list(checkpoint.load(saved)["v/.ATTRIBUTES/VARIABLE_VALUE"]) == [1.5, 2.5]
        # Each host gets failures in its own kind of status.
        with pytest.raises(tf.errors.NotFoundError, match="cannot stat"):
            tf.io.gfile.stat(f"{root}/none")
        with pytest.raises(tffs.errors.NotFoundError, match="cannot stat"):
            tffs.registry.filesystem_for(root).stat(f"{root}/none")
"""


@pytest.mark.parametrize("first", ["tffs", "tensorflow"])
def test_one_binary_serves_both_hosts_in_one_process(example_library, tmp_path, first):
    framework = package_folder("tensorflow") / "libtensorflow_framework.so.2"
    scheme, linked = variation(tmp_path, flags=[framework, f"-Wl,-rpath,{framework.parent}"])
    _, needy = variation(tmp_path, "_ZN3tsl3Env7DefaultEv();", "void _ZN3tsl3Env7DefaultEv(void);")
    run_python(BOTH_HOSTS, first, tmp_path, example_library, linked, scheme, needy)
