"""Keras's files, by every way that Keras has to save a model, and HDF5 in general."""

import json
import os
import struct
import subprocess
import sys
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest

from tests.support.formats import FormatSuite
from tests.support.tools import assert_identical, flip_byte, noise, report
from tffs import checkpoint, errors
from tffs.checkpoint.formats import nested

WAYS = "m.keras", "m.weights.h5", "m.weights.json", "m.h5", "unzipped"


def write_hdf5(path, tensors, **options):
    with h5py.File(path, "w") as file:
        for name, array in tensors.items():
            file.create_dataset(name, data=array, **(options if np.size(array) > 1 else {}))
    return path


def write_archive(path, tensors, method=zipfile.ZIP_STORED):
    weights = write_hdf5(path.with_suffix(".h5"), tensors)
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("config.json", "{}")
        archive.write(weights, "model.weights.h5")
    weights.unlink()
    return path


class TestHdf5(FormatSuite):
    name = "hdf5"
    has_checksums = can_map = False  # HDF5 does not align what follows a small dataset.
    flip_step = 7

    def write(self, folder, tensors):
        return write_hdf5(folder / "m.h5", tensors)


class TestCompressedBigEndianHdf5(TestHdf5):
    flip_step = 23

    def write(self, folder, tensors):
        stored = {name: t.astype(t.dtype.newbyteorder(">")) for name, t in tensors.items()}
        return write_hdf5(folder / "m.h5", stored, compression="gzip", shuffle=True)


class TestArchive(FormatSuite):
    name = "keras"
    can_map = reads_parts = False
    flip_step = 17

    def write(self, folder, tensors):
        return write_archive(folder / "m.keras", tensors)


class TestCompressedArchive(TestArchive):
    def write(self, folder, tensors):
        return write_archive(folder / "m.keras", tensors, zipfile.ZIP_DEFLATED)


@pytest.fixture
def keras(tf):
    return tf.keras


def save(model, folder, way):
    folder.mkdir(exist_ok=True)
    path = folder / way
    if way.endswith(".json"):
        model.save_weights(path, max_shard_size=600 / 2**30)
    elif way.endswith(".weights.h5"):
        model.save_weights(path)
    else:
        model.save(path, **({"zipped": False} if way == "unzipped" else {}))
    return path


def build(keras, seed=0):
    """Its layers have the names that Keras gives, which differ from one call to the next."""
    layers, inputs = keras.layers, keras.Input((5,), dtype="int32")
    x = layers.BatchNormalization()(layers.Conv1D(4, 2)(layers.Embedding(9, 4)(inputs)))
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 3, name="attention")(x, x))
    x = layers.Bidirectional(layers.GRU(2, name="gru"), name="both")(x)
    x = layers.Dense(4)(layers.Dense(4)(x))
    model = keras.Model(inputs, layers.Dense(4, use_bias=False, name="head")(x))
    model.set_weights([noise(*w.shape, seed=[seed, n]) for n, w in enumerate(model.weights)])
    model.compile(keras.optimizers.Adam(), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def weights_of(model):
    return {weight.path: weight.numpy() for weight in model.weights}


@pytest.mark.parametrize("way", WAYS)
def test_weights_have_their_paths_in_keras_and_the_optimizer_is_apart(keras, tmp_path, way):
    model = build(keras)
    path = save(model, tmp_path, way)
    loaded = checkpoint.load(path)
    state = {name: loaded.pop(name) for name in list(loaded) if name.startswith("optimizer_w")}
    assert_identical(loaded, weights_of(model))
    assert sorted(a.tobytes() for a in state.values()) == sorted(
        variable.numpy().tobytes() for variable in model.optimizer.variables
    )
    assert checkpoint.verify(path) == []
    stripped = checkpoint.edit(path, tmp_path / "out/m.safetensors", strip_optimizer=True)
    assert_identical(checkpoint.load(stripped.written.path), weights_of(model))
    assert_identical(
        checkpoint.load(checkpoint.copy(path, f"{tmp_path}/copy/").path, loaded), loaded
    )
    assert report("inspect", "--json", path) and report("stats", "--json", path)


def test_two_builds_of_a_model_pair_up_by_meaning(keras, tmp_path):
    first, second = build(keras, 1), build(keras, 2)
    old = save(first, tmp_path / "a", "m.h5")
    for way in "m.keras", "m.h5":
        mean = checkpoint.average([old, save(second, tmp_path / "b", way)], tmp_path / f"{way}-out")
        found = checkpoint.load(mean.path)
        for one, other in zip(first.weights, second.weights, strict=True):
            np.testing.assert_allclose(found[other.path], (one + other) / 2, atol=1e-6)
        assert any("numbered" in note for note in mean.notes)
    second.set_weights(first.get_weights())
    same = save(second, tmp_path / "c", "m.weights.h5")
    assert checkpoint.diff(save(first, tmp_path / "a", "m.keras"), same).differences == []


def test_named_layers_pair_up_by_name_in_any_order(keras, tmp_path):
    layers = [keras.layers.Dense(3, name=name) for name in ("left", "right")]
    paths = [
        save(keras.Sequential([keras.Input((3,)), *order]), tmp_path / str(n), "m.weights.h5")
        for n, order in enumerate([layers, layers[::-1]])
    ]
    assert checkpoint.diff(*paths).differences == []


@pytest.fixture
def averaged(keras):
    """A model in the middle of training, with a frozen layer, and names that end alike."""
    layers = [keras.layers.Dense(3, name=name) for name in ("fixed", "dense", "my_dense")]
    layers[0].trainable = False
    inner = keras.Sequential(layers[1:], name="inner")
    model = keras.Sequential(
        [keras.Input((3,)), layers[0], keras.layers.BatchNormalization(), inner]
    )
    model.compile(
        keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5), "mse", run_eagerly=True
    )
    for seed in range(3):
        model.train_on_batch(noise(8, 3, seed=seed), noise(8, 3))
    return model


def test_a_legacy_files_moving_averages_are_those_that_keras_swaps_in(averaged, tmp_path):
    path, before = save(averaged, tmp_path, "m.h5"), averaged.get_weights()
    checkpoint.edit(path, out := tmp_path / "out", use_moving_averages=True, strip_optimizer=True)
    averaged.optimizer.finalize_variable_values(averaged.trainable_variables)
    assert (
        sum(not np.array_equal(*pair) for pair in zip(before, averaged.weights, strict=True)) == 6
    )
    expected = checkpoint.load(save(averaged, tmp_path / "final", "m.h5"))
    expected = {name: a for name, a in expected.items() if not name.startswith("optimizer_w")}
    assert_identical(checkpoint.load(out), expected)


def test_moving_averages_that_only_a_position_pairs_are_refused(averaged, tmp_path):
    for way in "m.keras", "m.weights.h5":
        with pytest.raises(errors.InvalidArgumentError, match="finalize_variable"):
            checkpoint.edit(save(averaged, tmp_path, way), tmp_path / "o", use_moving_averages=True)


def test_no_moving_average_is_paired_if_one_could_be_of_two_weights(tmp_path):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        for layer, weight in ("a", "a/b/kernel"), ("a_b", "a_b/kernel"), ("c", "c/kernel"):
            file[f"model_weights/{layer}/{weight}"] = noise(2)
            file[f"model_weights/{layer}"].attrs["weight_names"] = [weight]
        for average in "a_b_kernel_average", "c_kernel_average":
            file[f"optimizer_weights/SGD/{average}"] = noise(2)
    with pytest.raises(errors.InvalidArgumentError, match="finalize_variable"):
        checkpoint.edit(path, tmp_path / "out", use_moving_averages=True)


def test_a_subclassed_model_with_its_own_optimizers(keras, tmp_path):
    model = keras.Model()
    model.critic, model.count = keras.layers.Dense(2), model.add_weight((), "zeros", "int32")
    model.critic.build((1, 3))
    model.trainer, model.built = keras.optimizers.SGD(momentum=0.9), True
    model.trainer.build(model.critic.weights)
    names = set(checkpoint.load(save(model, tmp_path, "m.weights.h5")))
    assert names == {"0", "critic/kernel", "critic/bias"} | {
        f"optimizer_weights/trainer/{n}" for n in range(4)
    }


@pytest.mark.parametrize("way", ["m.keras", "m.h5"])
def test_every_dtype(keras, tmp_path, way):
    kinds = "bfloat16 float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 bool"
    model = keras.Sequential([keras.Input((1,)), layer := keras.layers.Identity(name="all")])
    layer._tracker.unlock()
    for kind in kinds.split():
        weight = layer.add_weight((3,), "zeros", kind, trainable=False, name=kind)
        weight.assign(np.arange(3).astype(getattr(ml_dtypes, kind, kind)))
    found = checkpoint.load(save(model, tmp_path, way)).values()
    expected = {weight.dtype: weight.numpy() for weight in layer.weights}
    assert_identical({array.dtype.name: array for array in found}, expected)


def test_quantized_weights_keep_their_positions(keras, tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, use_bias=False, name="d")])
    model.quantize("int8")
    assert list(checkpoint.load(save(model, tmp_path, "m.keras"))) == ["d/0", "d/1"]


def test_an_older_archive_is_named_by_its_configuration(keras, tmp_path):
    inner = keras.Sequential([keras.layers.Conv1D(2, 1, name="conv")], name="inner")
    model = keras.Sequential([keras.Input((3, 3)), inner, keras.layers.Dense(1, name="head")])
    folder = save(model, tmp_path, "unzipped")
    with h5py.File(folder / "model.weights.h5", "a") as file:
        file.visititems(lambda _, item: item.attrs.clear())
        file["vars"].attrs.clear()
    with zipfile.ZipFile(tmp_path / "old.keras", "w") as archive:
        for name in "metadata.json", "config.json", "model.weights.h5":
            archive.write(folder / name, name)
    with checkpoint.load_checkpoint(tmp_path / "old.keras") as reader:
        assert list(reader) == ["head/bias", "head/kernel", "inner/conv/bias", "inner/conv/kernel"]
        assert reader.metadata["keras_version"] == keras.__version__


def test_a_missing_or_foreign_shard_is_an_error(keras, tmp_path):
    index = save(build(keras), tmp_path, "m.weights.json")
    os.remove(tmp_path / "m_00001.weights.h5")
    with pytest.raises(errors.NotFoundError, match="m_00001"):
        checkpoint.load(index)
    index.write_text(json.dumps({"weight_map": {"/vars": ["../m.weights.h5"]}}))
    with pytest.raises(errors.DataLossError, match="outside its folder"):
        checkpoint.load(index)


def test_strings_and_unusual_layouts_are_as_h5py_reads_them(tmp_path):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file["words"], file["fixed"], file["one"] = ["a", "é"], np.array([b"ab", b"c"]), "text"
        file.create_dataset("unwritten", (2, 3), "f4", fillvalue=7)
        file.create_dataset("summed", data=noise(50), fletcher32=True, compression="lzf")
        file["alias"], file["loop"] = h5py.SoftLink("/words"), file.create_group("group")
        file["group/back"] = file["group"]
    found = {name: array.tolist() for name, array in checkpoint.load(path).items()}
    assert found == {
        "words": [b"a", "é".encode()],
        "fixed": [b"ab", b"c"],
        "one": b"text",
        "unwritten": [[7] * 3] * 2,
        "summed": noise(50).tolist(),
    }


def test_nothing_outside_the_file_is_read(tmp_path):
    other, raw = write_hdf5(tmp_path / "other.h5", {"secret": noise(4)}), tmp_path / "raw"
    raw.write_bytes(bytes(16))
    layout = h5py.VirtualLayout((4,), "f4", maxshape=(None,))
    source = h5py.VirtualSource(other, "secret", (4,), maxshape=(None,))
    layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file["w"], file["link"] = noise(2), h5py.ExternalLink(other, "secret")
        file["through"] = h5py.SoftLink("/link")
        file.create_dataset("outside", (4,), "f4", external=[(raw, 0, 16)])
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("plugin", (4,), "f4", compression=32015, allow_unknown_filter=True)
    for neighbour in other, raw:  # Opening a pipe would wait for ever.
        neighbour.unlink()
        os.mkfifo(neighbour)
    kinds = {"link": "external link", "outside": "external storage", "plugin": "filter 32015"}
    kinds |= {"virtual": "virtual dataset"}
    with checkpoint.load_checkpoint(path) as reader:
        assert {info.name: info.dtype.name for info in reader.infos()} == kinds | {"w": "float32"}
        assert np.array_equal(reader.get_tensor("w"), noise(2))
        for name, kind in kinds.items():
            with pytest.raises(errors.UnimplementedError, match=kind):
                reader.get_tensor(name)
    assert {fault.tensor for fault in checkpoint.verify(path)} == kinds.keys()


def test_limits(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "sparse.h5", "w") as file:
        file.create_dataset("w", (1 << 36,), "f4", chunks=(1024,))
    write_hdf5(tmp_path / "deep.h5", {"a/" * 101 + "w": noise(1)})
    for name in "sparse.h5", "deep.h5":
        with pytest.raises(errors.ResourceExhaustedError, match="limit"):
            checkpoint.load(tmp_path / name)
    monkeypatch.setattr(nested, "MAX_ENTRIES", 3)
    with pytest.raises(errors.ResourceExhaustedError, match="entries"):
        checkpoint.load(write_hdf5(tmp_path / "wide.h5", dict.fromkeys("abcd", 1)))


@pytest.mark.timeout(20, method="thread")
def test_a_heap_that_would_make_hdf5_loop_is_damage(tmp_path):
    content = bytearray(write_hdf5(tmp_path / "m.h5", {"words": ["a", "b"]}).read_bytes())
    content[content.index(b"GCOL") + 24] = 0
    (tmp_path / "m.h5").write_bytes(content)
    with pytest.raises(errors.DataLossError, match="heap"):
        checkpoint.load(tmp_path / "m.h5")


def loop_in_a_groups_tree(content):
    at = content.index(b"TREE\0")
    content[at + 5] = 1
    struct.pack_into("<Q", content, at + 32, at)


def loop_in_a_tree_of_chunks(content):
    at = content.index(b"TREE\1")
    content[at + 5] = 1
    struct.pack_into("<Q", content, at + 56, at)


def loop_in_a_heap_of_names(content):
    free, address = struct.unpack_from("<QQ", content, content.index(b"HEAP") + 16)
    struct.pack_into("<Q", content, address + free, free)


def chunks_of_another_rank(content):
    content[content.index(struct.pack("<3I", 3, 7, 4)) - 9] = 2


def tiny_chunks_of_a_huge_shape(content):
    shape = struct.pack("<QQ", 5, 9)
    content[:] = content.replace(shape, struct.pack("<QQ", 5, 3_000_000))


def attribute_of_four_gigabytes(content):
    content[content.index(b"backend") + 43] = 0xFF


@pytest.mark.timeout(20, method="thread")
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (loop_in_a_groups_tree, "do not form a tree"),
        (loop_in_a_tree_of_chunks, "do not form a tree"),
        (loop_in_a_heap_of_names, "heap of names"),
        (chunks_of_another_rank, "do not fit its shape"),
        (tiny_chunks_of_a_huge_shape, "limit of 1032"),
        (attribute_of_four_gigabytes, "longer than the file"),
    ],
)
def test_damage_that_hdf5_cannot_survive_is_refused_first(tmp_path, damage, cause):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file.create_dataset("w", data=np.ones((5, 9), "f4"), chunks=(3, 7))
        file.attrs["backend"] = "jax"
    damage(content := bytearray(path.read_bytes()))
    path.write_bytes(content)
    with pytest.raises(errors.TffsError, match=cause):
        checkpoint.load(path)


def test_a_process_exits_cleanly_after_a_read_fails_while_hdf5_opens_a_file(tmp_path):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file.attrs["backend"] = "jax"
    attribute_of_four_gigabytes(content := bytearray(path.read_bytes()))
    path.write_bytes(content)
    program = f"from tffs import checkpoint; checkpoint.load({str(path)!r})"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode == 1 and "longer than the file" in ended.stderr


def test_trees_of_several_levels_are_sound(tmp_path):
    tensors = {f"w{n}": noise(1, seed=n) for n in range(600)}
    with h5py.File(path := write_hdf5(tmp_path / "m.h5", tensors), "a") as file:
        for shape in (900,), (9, 10, 11):
            tensors[name := str(shape)] = noise(*shape)
            file.create_dataset(name, data=tensors[name], chunks=(2,) * len(shape))
    assert_identical(checkpoint.load(path), tensors)


def test_an_archive_is_verified_in_one_pass(tmp_path, reads):
    tensors = {name: noise(600, 1000, seed=n) for n, name in enumerate("abc")} | {"d": noise(2)}
    path = write_archive(tmp_path / "m.keras", tensors)
    assert_identical(checkpoint.load(f"counted://{path}"), tensors)
    assert sum(reads) < 1.05 * path.stat().st_size
    flip_byte(path, path.stat().st_size // 2)
    with pytest.raises(errors.DataLossError, match="checksum"):
        checkpoint.load_variable(path, "d")
    assert len(checkpoint.load(path, verify=False)) == 4


def test_a_group_whose_index_has_a_filter_is_refused(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w", libver="latest") as file:
        file.update({f"w{n}": [n] for n in range(20)})  # Enough links to need an index.
    assert len(checkpoint.load(tmp_path / "m.h5")) == 20
    content = bytearray((tmp_path / "m.h5").read_bytes())
    content[content.index(b"FRHP") + 7] = 12  # The size of its list of filters.
    (tmp_path / "m.h5").write_bytes(content)
    with pytest.raises(errors.UnimplementedError, match="index is filtered"):
        checkpoint.load(tmp_path / "m.h5")


@pytest.mark.parametrize("magic", [b"FRHP", b"FHDB", b"BTHD", b"BTLF"])
def test_damage_in_a_groups_index_is_an_error_and_no_crash(tmp_path, magic):
    with h5py.File(tmp_path / "m.h5", "w", libver="latest") as file:
        file.update({f"w{n}": [n] for n in range(20)})
    content = bytearray((tmp_path / "m.h5").read_bytes())
    content[content.index(magic) + 14] ^= 1
    (tmp_path / "m.h5").write_bytes(content)
    with pytest.raises(errors.DataLossError):
        checkpoint.load(tmp_path / "m.h5")


def test_quantized_weights_that_differ_have_no_mean(tmp_path):
    for n in 1, 2:
        weights = np.full((4, 3), n, np.int8), noise(3), noise(3, seed=n)
        tensors = {f"layers/dense/vars/{at}": one for at, one in enumerate(weights)}
        write_archive(tmp_path / f"{n}.keras", tensors)
    with pytest.raises(errors.InvalidArgumentError, match="quantized"):
        checkpoint.average([tmp_path / "1.keras", tmp_path / "2.keras"], tmp_path / "mean")
