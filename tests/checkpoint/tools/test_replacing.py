"""`edit` with moving averages, a second checkpoint and a function."""

import os
import tracemalloc

import numpy as np
import pytest

from tests.support.tools import assert_identical, error, keras_model, noise, run, tf_load
from tffs import checkpoint, errors


def test_tf1_moving_averages_give_what_variables_to_restore_gives(tf):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.get_variable("net/w", initializer=noise(3000))
        plain = v1.get_variable("net/plain", initializer=noise(2))
        ema = v1.train.ExponentialMovingAverage(0.5)
        with v1.variable_scope("train"):
            update = ema.apply([w])
        session.run(v1.global_variables_initializer())
        session.run(w.assign_add(noise(3000, seed=1)))
        session.run(update)
        v1.train.Saver().save(session, "run/model")
        expected = {"net/w": session.run(ema.average(w)), "net/plain": session.run(plain)}
        assert not np.array_equal(expected["net/w"], session.run(w))
    shown = run("edit", "run", "out", "--use-moving-averages", "--drop", "MovingAverage").stdout
    assert "1 set to their moving averages" in shown
    assert_identical(tf_load(tf, "out"), expected)
    assert "no weight has a moving average" in error("edit", "out", "x", "--use-moving-averages")


def test_keras_moving_averages_give_what_finalizing_gives(tf):
    optimizer = tf.keras.optimizers.RMSprop(0.1, centered=True, use_ema=True, ema_momentum=0.5)
    model = keras_model(tf, 1, optimizer)
    weights = model.trainable_weights
    optimizer.apply([tf.ones_like(w) for w in weights], weights)
    tf.train.Checkpoint(model=model, optimizer=optimizer).write("ckpt")
    checkpoint.edit("ckpt", "out", use_moving_averages=True, strip_optimizer=True)
    last = model.get_weights()
    optimizer.finalize_variable_values(weights)
    fresh = keras_model(tf, 2)
    tf.train.Checkpoint(model=fresh).read("out").assert_consumed()
    for found, expected, old in zip(fresh.get_weights(), model.get_weights(), last, strict=True):
        assert np.array_equal(found, expected) and not np.array_equal(found, old)


def test_of_two_averages_the_one_that_stays_counts():
    average = "w/ExponentialMovingAverage"
    checkpoint.save("m", {"w": 1.0, average: 2.0, f"{average}_1": 3.0, f"{average}/biased": 4.0})
    assert "several moving averages" in error("edit", "m", "out", "--use-moving-averages")
    checkpoint.edit("m", "out", use_moving_averages=True, drop="Average$")
    assert checkpoint.load("out")["w"] == 3


def test_taken_weights_are_paired_by_their_place_in_the_model(tf, keras_checkpoint):
    prefix, weights = keras_checkpoint
    donor = keras_model(tf, 2)
    tf.train.Checkpoint(model=donor).write("donor")
    run("edit", prefix, "out", "--take", "head", "--from", "donor", "--strip-optimizer")
    fresh = keras_model(tf, 3)
    tf.train.Checkpoint(model=fresh).read("out").assert_consumed()
    expected = weights[:2] + donor.get_weights()[2:]
    assert all(map(np.array_equal, fresh.get_weights(), expected))


@pytest.mark.parametrize("out", ["out", "out.safetensors"])
def test_taking_replaces_and_adds_across_formats(out):
    base = {"a": noise(9000), "head/w": noise(4, 2), "head/w/Adam": noise(4, 2), "z": noise(9000)}
    donor = {"a": noise(9000, seed=1), "head/w": noise(4, 9000), "head/b": noise(3)}
    checkpoint.save("base", base)
    os.chmod(checkpoint.save("donor.npz", donor), 0o600)
    taking = "edit", "base", out, "--from", "donor.npz", "--take"
    assert "strip or drop those" in error(*taking, "head")
    assert "no such tensor to take" in error(*taking, "z")
    assert "matches no tensor" in error(*taking, "nothing")
    assert "go together" in error("edit", "base", out, "--take", "a")
    assert "2 taken" in run(*taking, "head", "--strip-optimizer").stdout
    assert_identical(checkpoint.load(out), donor | {"a": base["a"], "z": base["z"]})
    assert not any(os.stat(f).st_mode & 0o77 for f in os.listdir() if f.startswith("out"))


def test_a_function_is_called_once_a_tensor_and_may_change_its_type(saved, tensors):
    seen = []

    def function(name, array):
        seen.append(name)
        return array > 0 if name == "step" else {"embedding": array.T, "mask": array}.get(name)

    edited = checkpoint.edit(saved, "out", transform=function, cast={"embedding": "float16"})
    changed = {"embedding": tensors["embedding"].T.astype(np.float16), "step": np.array(True)}
    assert_identical(checkpoint.load("out"), tensors | changed)
    assert sorted(seen) == sorted(tensors)
    assert [one.readable_name for one in edited.changes] == ["embedding", "step"]


def test_a_function_that_fails_publishes_nothing(saved):
    with pytest.raises(ValueError, match=r"(?s)read-only.*'embedding'"):
        checkpoint.edit(saved, "out", transform={"embedding": lambda _, array: array.fill(0)})
    with pytest.raises(errors.InvalidArgumentError, match="no tensor"):
        checkpoint.edit(saved, "out", transform=lambda _name, _array: object())
    assert os.listdir() == ["run"]


def test_a_function_needs_memory_for_one_tensor_at_a_time():
    size = 1 << 20
    checkpoint.save("m", {f"w{number}": noise(size // 4) for number in range(24)})
    peaks = []

    def double(_name, array):
        peaks.append(tracemalloc.get_traced_memory()[0])
        return array * 2

    tracemalloc.start()
    try:
        checkpoint.edit("m", "out", transform=double)
    finally:
        tracemalloc.stop()
    assert max(peaks) - min(peaks) < 6 * size
    assert np.array_equal(checkpoint.load("out")["w23"], noise(size // 4) * 2)


def test_before_its_first_step_a_keras_weight_is_its_own_average(tf):
    optimizer = tf.keras.optimizers.Adam(use_ema=True)
    model = keras_model(tf, 1)
    optimizer.build(model.trainable_weights)
    tf.train.Checkpoint(model=model, optimizer=optimizer).write("ckpt")
    checkpoint.edit("ckpt", "out", use_moving_averages=True, strip_optimizer=True)
    fresh = keras_model(tf, 2)
    tf.train.Checkpoint(model=fresh).read("out").assert_consumed()
    assert all(map(np.array_equal, fresh.get_weights(), model.get_weights()))


def test_a_pattern_takes_by_the_sources_names_where_keras_renumbered(tf):
    def saved(name, first):
        layers = [tf.keras.layers.Dense(4, name=f"dense_{first + n}") for n in range(3)]
        tf.keras.Sequential([tf.keras.Input((4,)), *layers]).save(name)
        return [layer.kernel.numpy() for layer in layers]

    ours, theirs = saved("a.keras", 1), saved("b.keras", 2)
    for pattern, expected in {
        "dense_2/": [ours[0], theirs[1], ours[2]],
        "dense_4/": [ours[0], ours[1], theirs[2]],
    }.items():
        checkpoint.edit("a.keras", "out", take=pattern, take_from="b.keras", overwrite=True)
        found = checkpoint.load("out")
        assert np.array_equal([found[f"dense_{n}/kernel"] for n in (1, 2, 3)], expected)


def test_a_keras_files_slots_are_not_taken_from_shifted_positions(tf):
    for name, frozen in ("a.keras", 0), ("b.keras", 1):
        layers = [tf.keras.layers.Dense(4, name=f"l{n}", trainable=n != frozen) for n in range(2)]
        model = tf.keras.Sequential([tf.keras.Input((4,)), *layers])
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_weights)
        model.save(name)
    for a, b in ("a.keras", "b.keras"), ("b.keras", "a.keras"):
        assert "positions do not pair" in error("edit", a, "out", "--take", ".", "--from", b)
    run("edit", "a.keras", "out", "--take", ".", "--from", "b.keras", "--strip-optimizer")
    assert np.array_equal(checkpoint.load("out")["l0/kernel"], layers[0].kernel)


def test_a_plain_value_that_matches_is_named_as_not_taken():
    torch = pytest.importorskip("torch")
    for epoch in 1, 2:
        torch.save({"epoch": epoch, "model": {"w": torch.full([2], epoch)}}, f"{epoch}.pt")
    shown = run("edit", "1.pt", "out", "--take", "model/w|epoch", "--from", "2.pt").output
    assert "only tensors are taken, so not 'epoch'" in shown
    assert not checkpoint.edit("1.pt", "quiet", take="model/w", take_from="2.pt").written.notes
