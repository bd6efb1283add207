"""diff and average pair tensors by meaning, and count each checkpoint once."""

import glob
import os

import numpy as np
import pytest

from tests.support.tools import VALUE, error, module, noise, report, run
from tffs import checkpoint

INPUT = noise(2, 3)


def square_model(tf, seed=1):
    tf.keras.utils.set_random_seed(seed)
    layers = [tf.keras.layers.Dense(3, bias_initializer="normal", name=name) for name in "abc"]
    return tf.keras.Sequential([tf.keras.Input((3,)), *layers], name="net")


def write(tf, prefix, model, trained):
    optimizer = tf.keras.optimizers.SGD()
    optimizer.build(trained)
    return tf.train.Checkpoint(model=model, optimizer=optimizer).write(prefix)


def test_freezing_a_layer_or_reordering_the_optimizer_changes_nothing(tf):
    model = square_model(tf)
    write(tf, "plain", model, model.weights)
    write(tf, "frozen", model, model.weights[2:])
    write(tf, "reversed", model, model.weights[::-1])
    for other in ("frozen", "reversed"):
        assert report("diff", "plain", other)["equal"] == 8
        assert report("diff", "plain", other, "-s", "^net/b/")["equal"] == 2
        run("average", "plain", other, "-o", "mean", "--force")
        fresh = square_model(tf, 2)
        tf.train.Checkpoint(model=fresh).read("mean").expect_partial()
        assert np.array_equal(fresh(INPUT), model(INPUT))


def test_a_checkpoint_equals_its_own_saved_model(tf):
    model = square_model(tf)
    tf.train.Checkpoint(model=model).write("ckpt")
    tf.saved_model.save(model, "saved")
    model.export("exported", verbose=False)
    for other in ("saved", "exported"):
        assert report("diff", "ckpt", other)["equal"] == report("diff", other, "ckpt")["equal"] == 6
    model.layers[1].bias.assign_add(tf.ones(3))
    tf.train.Checkpoint(model=model).write("ckpt")
    for other in ("saved", "exported"):
        [found] = checkpoint.diff("ckpt", other).differences
        assert (found.readable_name, found.kind) == ("net/b/bias", "values")


def test_a_moved_model_is_another_model(tf):
    tf.train.Checkpoint(model=square_model(tf)).write("a")
    tf.train.Checkpoint(teacher=square_model(tf)).write("b")
    assert report("diff", "a", "b", status=1)["equal"] == 0


def test_weights_that_are_tied_in_only_one_do_not_pair(tf):
    one, other = tf.Variable(1.0), tf.Variable(2.0)
    tf.train.Checkpoint(x=one, y=one, z=other).write("a")
    tf.train.Checkpoint(x=one, y=other, z=other).write("b")
    run("diff", "a", "b", status=1)
    assert "lacks it" in error("average", "a", "b", "-o", "mean")


def test_pairing_by_position_is_a_last_resort_and_is_reported(tf):
    def save(prefix, numbers):
        weights = [tf.keras.Variable(np.ones(2, "f"), name=f"w_{n}") for n in numbers]
        optimizer = tf.keras.optimizers.Adam()
        optimizer.build(weights)
        tf.train.Checkpoint(optimizer=optimizer).write(prefix)

    for prefix, numbers in {"a-1": [1, 2], "a-2": [3, 4], "a-3": [4, 3], "b": [3, 4]}.items():
        save(prefix, numbers)
    assert "which layer" in error("average", "a-1", "a-2", "-o", "mean")
    assert "paired in the order" in run("diff", "a-1", "b").stderr
    assert "which layer" in error("average", "a-1", "b", "-o", "other")
    assert not report("diff", "a-2", "a-3")["notes"]
    assert "lacks it" in error("average", "a-1", "a-3", "-o", "other")


def listed_layers(tf, count, has_head, frozen, optimizer):
    """Returns a checkpoint of a model whose layers TensorFlow finds only through the optimizer."""

    class Net(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [tf.keras.layers.Dense(3) for _ in range(count)]
            self.head = tf.keras.layers.Dense(3) if has_head else tf.keras.layers.Identity()

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    (model := Net())(INPUT)
    model.blocks[frozen].trainable = False
    (optimizer := tf.keras.optimizers.get(optimizer)).build(model.trainable_weights)
    return tf.train.Checkpoint(model=model, optimizer=optimizer)


def test_listed_layers_pair_by_their_slots_when_keras_numbers_them_on(tf):
    for prefix, frozen in {"a": 0, "alike": 0, "other": 1}.items():
        listed_layers(tf, 2, True, frozen, "adam").write(prefix)
    run("average", "a", "alike", "-o", "mean")
    assert "lacks it" in error("average", "a", "other", "-o", "mixed")


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(("count", "has_head"), [(2, True), (2, False), (3, False)])
def test_listed_layers_are_not_mixed_up_when_two_steps_froze_others(tf, count, has_head, optimizer):
    for prefix, frozen in {"a/ckpt-1": 0, "a/ckpt-2": -1}.items():
        tf.keras.backend.clear_session(free_memory=False)  # As in a new process.
        listed_layers(tf, count, has_head, frozen, optimizer).write(prefix)
    error("average", "a/ckpt-1", "a/ckpt-2", "-o", "mixed")
    error("edit", "a/ckpt-1", "mixed", "--take", "trainable_variables", "--from", "a/ckpt-2")
    assert not glob.glob("mixed*")


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_listed_layers_average_by_their_slots_or_without_a_graph(tf, optimizer):
    saved = listed_layers(tf, 3, True, 0, optimizer)
    for step in (1, 3):
        for number, weight in enumerate(saved.model.trainable_weights):
            weight.assign(np.full(weight.shape, step * number))
        saved.write(f"run/ckpt-{step}")
    if optimizer == "sgd":
        assert "--drop _CHECK" in error("average", "run/ckpt-1", "run/ckpt-3", "-o", "mean")
        run("edit", "run/ckpt-1", "--in-place", "--drop", "_CHECKPOINTABLE_OBJECT_GRAPH")
    run("average", "run/ckpt-1", "run/ckpt-3", "-o", "mean")
    saved.read("mean").assert_consumed()
    assert [w.numpy().mean() for w in saved.model.trainable_weights] == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize(
    ("suffix", "frozen", "expected"), [("keras", 1, 4), ("h5", 1, 4), ("h5", 0, 3)]
)
def test_a_keras_files_slots_are_averaged_only_with_their_own_weights(tf, suffix, frozen, expected):
    for step, layer in (2, 0), (4, frozen):
        model = tf.keras.Sequential([tf.keras.Input((3,)), *map(tf.keras.layers.Dense, [3, 3])])
        model.layers[layer].trainable = False
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_weights)
        for variable in model.weights + model.optimizer.variables[2:]:
            variable.assign(np.full(variable.shape, step))
        model.save(f"step-{step}.{suffix}")
    run("average", f"step-2.{suffix}", f"step-4.{suffix}", "-o", "mean")
    found = [("optimizer" in k, v.mean()) for k, v in checkpoint.load("mean").items() if v.ndim]
    assert sorted(found) == [(False, 3)] * 4 + [(True, expected)] * 4


def new_table(tf, kind):
    if kind == "dense":
        return tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 0, -1, -2, 64)
    return tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0)


@pytest.mark.parametrize("kind", ["mutable", "dense"])
def test_tables_compare_and_average_by_key(tf, kind):
    def save(prefix, keys, scale):
        table = new_table(tf, kind)
        for key in keys:
            table.insert(np.int64([key]), np.float32([key * scale]))
        return tf.train.Checkpoint(table=table).write(prefix)

    keys = np.arange(1, 21) * 64
    save("a", keys, 1), save("same", keys[::-1], 1), save("b", keys[::-1], 3)
    stored = [checkpoint.load_variable(one, "table/table-keys") for one in ("a", "b")]
    assert not np.array_equal(*stored)
    run("diff", "a", "same")
    [found] = checkpoint.diff("a", "b").differences
    assert (found.readable_name, found.differing) == ("table/table-values", 20)
    run("average", "a", "b", "-o", "mean")
    tf.train.Checkpoint(table=(table := new_table(tf, kind))).read("mean").assert_consumed()
    assert np.array_equal(table.lookup(keys), keys * 2)
    assert "other keys" in error("average", "a", save("c", keys + 1, 1), "-o", "other")
    assert not glob.glob("other*")


def test_a_tf1_table_is_a_whole_too():
    checkpoint.save("a", {"t-keys": np.array([b"x", b"y"], object), "t-values": [1.0, 2.0]})
    checkpoint.save("b", {"t-keys": np.array([b"y", b"x"], object), "t-values": [4.0, 3.0]})
    run("average", "a", "b", "-o", "mean")
    assert checkpoint.load("mean")["t-values"].tolist() == [3, 2]
    assert "stay or go together" in error("edit", "a", "out", "--drop", "keys")


def test_each_step_counts_once_and_the_highest_comes_last():
    checkpoint.save("run/ckpt-9", {"w": np.zeros(9), "v": np.zeros(9), "step": 9})
    tensors = {"w": np.full(9, 10.0), "v": np.full(9, 10.0), "step": 10}
    checkpoint.save("run/ckpt-10", tensors, max_shard_size=80)
    files = sorted(glob.glob("run/ckpt-*"))
    assert len(files) > 4
    os.symlink("run", "link")
    run("average", *files, "link/ckpt-9", "-o", "mean")
    assert checkpoint.load("mean")["w"][0] == 5 and checkpoint.load("mean")["step"] == 10
    run("average", "run/ckpt-10", "run/ckpt-9", "-w", 4, "-w", 1, "-o", "mean", "-f")
    assert checkpoint.load("mean")["w"][0] == 8 and checkpoint.load("mean")["step"] == 10
    assert "named twice" in error("average", *files[:2], "-w", 1, "-w", 2, "-o", "other")


def test_quantized_weights_are_not_given_the_mean_of_their_scales():
    for number in (1, 2):
        kernel = np.full((2, 2), number, np.int8)
        checkpoint.save(f"m{number}", {"d/kernel": kernel, "d/kernel_scale": [number / 2]})
    assert "before quantizing" in error("average", "m1", "m2", "-o", "mean")


def test_a_plain_export_pairs_by_readable_name(tf):
    tf.train.Checkpoint(net=module(tf, w=INPUT)).write("ckpt")
    checkpoint.save("flat", {"net/w": INPUT})
    assert report("diff", "ckpt", "flat")["equal"] == 1
    checkpoint.save("flat", {"net/w": INPUT + 1})
    assert [one.name for one in checkpoint.diff("ckpt", "flat").differences] == ["net/w" + VALUE]
