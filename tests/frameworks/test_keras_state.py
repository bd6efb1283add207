"""Keras 3 on each back end. A process has only one, so each runs this file as a program."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tffs import checkpoint, errors


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras_resumes_bit_for_bit(tmp_path, backend):
    pytest.importorskip(backend)
    environment = {**os.environ, "KERAS_BACKEND": backend}
    subprocess.run([sys.executable, __file__, tmp_path], check=True, env=environment)


def main(folder):
    import keras

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [keras.layers.Dense(4), keras.layers.BatchNormalization()]
            self.rest = keras.Sequential([keras.layers.Dropout(0.5, seed=1), keras.layers.Dense(4)])
            self.scale = keras.layers.Normalization()

        def call(self, x, training=False):
            x = self.scale(x)
            return self.rest(
                self.blocks[1](self.blocks[0](x), training=training), training=training
            )

    def build(seed, optimizer=None):
        keras.utils.set_random_seed(seed)
        model = Net()
        model.scale.adapt(batch * seed)
        model(batch)
        if optimizer:
            model.compile(optimizer, "mse", run_eagerly=keras.backend.backend() != "jax")
        return model

    def train(model):
        model.train_on_batch(batch, batch)
        return values_of(model.variables + model.optimizer.variables)

    def values_of(variables):
        return [one.numpy().tolist() for one in variables]

    batch = np.arange(16, dtype="f").reshape(4, 4)
    manager, model = checkpoint.CheckpointManager(folder), build(1, "adam")
    saved = train(model)
    manager.save_async(1, {"model": model})
    manager.save(2, {"optimizer": model.optimizer, "model": model})
    weights, expected = values_of(model.variables), train(model)

    manager.restore(1, into={"model": (fresh := build(2, "adam"))})
    assert train(fresh) == expected
    fresh, optimizer = build(3), keras.optimizers.Adam()
    manager.restore(into={"optimizer": optimizer, "model": fresh})
    assert values_of(fresh.variables + optimizer.variables) == saved
    with pytest.raises(errors.InvalidArgumentError, match=r"optimizer\.build"):
        manager.restore(into={"optimizer": keras.optimizers.Adam()}, partial=True)
    with pytest.raises(
        errors.InvalidArgumentError, match=r"'model/blocks\.0' is only in the checkpoint"
    ):
        manager.restore(1, into={"model": Net()})

    def save_midway(step, logs):
        checkpoint.save(f"{folder}/out/midway", {"model": model})

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=save_midway)
    model.fit(batch, batch, callbacks=[callback], verbose=0)
    checkpoint.load_tree(f"{folder}/out/midway", into={"model": fresh})
    assert values_of(fresh.variables) == values_of(model.variables)

    checkpoint.edit(f"{folder}/ckpt-1", f"{folder}/out/m", strip_optimizer=True)
    assert "model/rest/dense/kernel" in checkpoint.load_checkpoint(f"{folder}/out/m")
    assert len(checkpoint.list_variables(f"{folder}/out/m")) == len(weights) + 1
    checkpoint.load_tree(f"{folder}/out/m", into={"model": (fresh := build(4))})
    assert values_of(fresh.variables) == weights

    class Heads(keras.Model):
        def __init__(self, order, frozen="", optimizer="adam"):
            super().__init__()
            self.heads = {name: keras.layers.Dense(4) for name in order}
            self(batch)
            for name in frozen:
                self.heads[name].trainable = False
            self.compile(optimizer, "mse", run_eagerly=keras.backend.backend() != "jax")

        def call(self, x):
            return self.heads["a"](self.heads["b"](x))

    def train_heads(model):
        model.train_on_batch(batch, batch)
        return values_of(model.heads["a"].variables + model.heads["b"].variables)

    train_heads(model := Heads("ab"))
    prefix = checkpoint.save(f"{folder}/out/heads", model)
    checkpoint.load_tree(prefix, into=(fresh := Heads("ba")))
    assert train_heads(fresh) == train_heads(model)
    with pytest.raises(errors.InvalidArgumentError, match=r"heads\.a\.kernel\.norm' is missing"):
        checkpoint.load_tree(prefix, into=Heads("ab", optimizer="adamax"))
    train_heads(model := Heads("ab", frozen="a"))
    checkpoint.save(prefix, model)
    with pytest.raises(errors.InvalidArgumentError, match=r"heads\.a\.bias\.momentum' is missing"):
        checkpoint.load_tree(prefix, into=Heads("ab", frozen="b"))

    def beside(order, frozen=""):
        keras.backend.clear_session(free_memory=False)  # As in a new process.
        return {"model": Heads(order, frozen), "optimizer": keras.optimizers.Adafactor()}

    def step(model, optimizer):
        weights = [one for name in "ab" for one in model.heads[name].trainable_variables]
        optimizer.apply([one * one + 1 for one in weights], weights)
        return values_of(weights)

    def built(state):
        state["optimizer"].build(state["model"].trainable_variables)
        return state

    step(**(state := built(beside("ab"))))
    checkpoint.save(prefix, state)
    checkpoint.load_tree(prefix, into=(reordered := beside("ba")))
    with pytest.raises(errors.InvalidArgumentError, match="beside its model"):
        checkpoint.load_tree(prefix, into={"optimizer": state["optimizer"]}, partial=True)
    alone = checkpoint.load_tree(checkpoint.save(prefix, state["optimizer"]))
    checkpoint.save(prefix, state | {"optimizer": alone})
    checkpoint.load_tree(prefix, into=(apart := built(beside("ab"))))
    assert step(**reordered) == step(**apart) == step(**state)
    step(**(state := beside("ab", frozen="a")))
    checkpoint.save(prefix, state)
    with pytest.raises(errors.InvalidArgumentError, match=r"heads\.a\.kernel\.rows' is missing"):
        checkpoint.load_tree(prefix, into=beside("ab", frozen="b"))

    def adam(weights, fill=False):
        (optimizer := keras.optimizers.Adam()).build(weights)
        for number, slot in enumerate(optimizer._momentums if fill else (), 1):
            slot.assign(np.full(slot.shape, number, "f"))
        return optimizer

    def moments(optimizer):
        return [slot.numpy().mean() for slot in optimizer._momentums]

    def kernels(names):
        heads = beside("ab")["model"].heads
        return [heads[name].kernel for name in names]

    checkpoint.save(prefix, adam(kernels("ab"), fill=True))
    assert moments(checkpoint.load_tree(prefix, into=adam(kernels("ba")))) == [2, 1]
    assert moments(checkpoint.load_tree(prefix, into=adam(kernels("b")), partial=True)) == [2]
    checkpoint.save(prefix, adam(kernels("a"), fill=True))
    with pytest.raises(errors.InvalidArgumentError, match="beside its model"):
        checkpoint.load_tree(prefix, into=(other := adam(kernels("b"))))
    assert moments(other) == [0]

    loose = [keras.Variable(np.ones(2, "f"), name="w") for _ in range(2)]
    checkpoint.save(prefix, {"weights": loose, "optimizer": adam(loose, fill=True)})
    checkpoint.load_tree(prefix, into={"weights": loose, "optimizer": (other := adam(loose[::-1]))})
    assert moments(other) == [2, 1]
    with pytest.raises(errors.InvalidArgumentError, match="cannot be told apart"):
        checkpoint.load_tree(checkpoint.save(prefix, adam(loose)), into=other)

    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        loose = [tf.Variable(np.ones(2, "f")) for _ in range(2)]
        checkpoint.save(prefix, {"weights": loose, "optimizer": adam(loose, fill=True)})
        other = adam(loose[::-1])
        checkpoint.load_tree(prefix, into={"weights": loose, "optimizer": other})
        assert moments(other) == [2, 1]

    if keras.backend.backend() == "torch":
        import torch

        class Wrapping(keras.Model):
            def __init__(self):
                super().__init__()
                self.inner = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

            def call(self, x, training=False):
                return self.inner(x, training=training)

        (model := Wrapping())(batch, training=True)
        (fresh := Wrapping())(batch)
        checkpoint.load_tree(checkpoint.save(prefix, model), into=fresh)
        assert torch.equal(fresh(batch), model(batch))
        assert fresh.inner.module[1].num_batches_tracked == 1

    checkpoint.save(prefix, dict(zip("ab", kernels("ab"), strict=True)))
    with pytest.raises(errors.InvalidArgumentError, match="saved unequal"):
        checkpoint.load_tree(prefix, into=dict(zip("ab", kernels("aa"), strict=True)))


if __name__ == "__main__":
    main(sys.argv[1])
