"""Saving and restoring pytrees, and Flax's and optax's state."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tffs import checkpoint, errors

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
flax = pytest.importorskip("flax")
from flax import linen, nnx  # noqa: E402
from flax.training.train_state import TrainState  # noqa: E402

jnp = jax.numpy
MODEL, ADAN = linen.Dense(3, param_dtype=jnp.bfloat16), optax.adan(0.1)


def values_of(tree):
    def plain(leaf):
        is_key = jax.dtypes.issubdtype(jnp.asarray(leaf).dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tolist()

    return list(map(plain, jax.tree.leaves(tree)))


def linen_state(seed):
    key = jax.random.key(seed)
    params = flax.core.freeze(MODEL.init(key, jnp.ones(2)))
    return {"state": TrainState.create(apply_fn=MODEL.apply, params=params, tx=ADAN), "key": key}


@jax.jit
def linen_step(tree):
    (key, batch), state = jax.random.split(tree["key"]), tree["state"]
    loss = lambda params: (state.apply_fn(params, jax.random.normal(batch, (4, 2))) ** 2).mean()  # noqa: E731
    return {"state": state.apply_gradients(grads=jax.grad(loss)(state.params)), "key": key}


@pytest.mark.parametrize("how", ["like", "abstract", "into"])
def test_a_train_state_with_adan_resumes_bit_for_bit(tmp_path, how):
    manager, tree = checkpoint.CheckpointManager(tmp_path), linen_step(linen_step(linen_state(1)))
    manager.save_async(2, tree)
    if how == "into":
        manager.restore(into=(restored := linen_state(2)))
    else:
        like = linen_state(2) if how == "like" else jax.eval_shape(linen_state, 2)
        restored = dict(manager.restore(like=like))
    assert jax.tree.structure(restored) == jax.tree.structure(tree)
    assert values_of(linen_step(restored)) == values_of(linen_step(tree))


def test_a_train_state_alone_is_a_tree(ram_url):
    state = linen_state(1)["state"]
    prefix = checkpoint.save(f"{ram_url}/m", state)
    assert checkpoint.load_tree(prefix).keys() == {"step", "params", "opt_state"}
    like = linen_step(linen_state(2))["state"]  # Its step is an int32, and Python's was saved.
    assert values_of(checkpoint.load_tree(prefix, like=like)) == values_of(state)
    with pytest.raises(errors.InvalidArgumentError, match="pass it as `like`"):
        checkpoint.load_tree(prefix, into=like)


def test_a_key_of_another_implementation_does_not_fit(ram_url):
    key, other = (jax.random.key(1, impl=impl) for impl in ("rbg", "unsafe_rbg"))
    prefix = checkpoint.save(f"{ram_url}/m", {"key": key})
    for template in other, jax.eval_shape(lambda: other):
        with pytest.raises(errors.InvalidArgumentError, match=r"'unsafe_rbg', but .*'rbg'"):
            checkpoint.load_tree(prefix, like={"key": template})
    assert checkpoint.load_tree(prefix, like={"key": jax.eval_shape(lambda: key)})["key"] == key


def test_keys_come_back_typed_and_nothing_is_narrowed(ram_url):
    keys = jax.random.split(jax.random.key(1, impl="rbg"))
    prefix = checkpoint.save(
        f"{ram_url}/m", {"keys": keys, "wide": np.array(2**40), "w": jnp.ones(2)}
    )
    loaded = checkpoint.load_tree(prefix, framework="jax")
    assert loaded["keys"].dtype == keys.dtype and (loaded["keys"] == keys).all()
    assert isinstance(loaded["w"], jax.Array) and loaded["wide"] == 2**40
    with pytest.raises(errors.InvalidArgumentError, match="int32 cannot"):
        checkpoint.load_tree(prefix, like={"wide": jnp.int32(0)}, partial=True)


def test_an_array_without_values_is_refused_by_name(ram_url):
    (donated := jnp.ones(2)).delete()
    for value in (donated, jax.ShapeDtypeStruct((2,), "float32")):
        with pytest.raises(errors.InvalidArgumentError, match="'w'"):
            checkpoint.save(f"{ram_url}/m", {"w": value})
    with pytest.raises(errors.InvalidArgumentError, match="'w'"):
        jax.jit(lambda w: checkpoint.save(f"{ram_url}/m", {"w": w}))(1.0)


def test_places_that_share_an_array_in_the_template_get_their_own_values(ram_url):
    prefix = checkpoint.save(f"{ram_url}/m", {"a": {"w": jnp.ones(2)}, "b": {"w": jnp.zeros(2)}})
    shared = {"w": jnp.full(2, 7.0)}
    assert values_of(checkpoint.load_tree(prefix, into={"a": shared, "b": shared})) == [
        [1, 1],
        [0, 0],
    ]


class Net(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def nnx_state(seed):
    model = Net(nnx.Rngs(seed))
    return {"model": model, "optimizer": nnx.Optimizer(model, ADAN, wrt=nnx.Param)}


@nnx.jit
def nnx_step(model, optimizer):
    loss = lambda model: model.dropout(model.layers(jnp.eye(2))).max()  # noqa: E731
    optimizer.update(model, nnx.grad(loss)(model))


@pytest.mark.parametrize("how", ["like", "abstract", "into"])
def test_nnx_resumes_bit_for_bit(ram_url, how):
    nnx_step(**(state := nnx_state(1)))
    prefix, fresh = checkpoint.save(f"{ram_url}/m", state), nnx_state(2)
    if how == "into":
        checkpoint.load_tree(prefix, into=dict(fresh))
    else:
        like = fresh if how == "like" else nnx.eval_shape(lambda: nnx_state(2))
        before, fresh = values_of(fresh), checkpoint.load_tree(prefix, like=like)
        assert how == "abstract" or values_of(like) == before
    for one in (state, fresh):
        nnx_step(**one)
    assert values_of(fresh) == values_of(state)
    part = checkpoint.load_tree(
        prefix, like={"model": nnx.state(fresh["model"], nnx.Param)}, partial=True
    )
    assert type(part["model"]) is nnx.State


def test_a_variable_that_two_modules_share_stays_one(ram_url):
    def modules(*seeds):
        layers = {seed: nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in seeds}
        return {name: nnx.Sequential(layers[seed]) for name, seed in zip("ab", seeds, strict=True)}

    prefix = checkpoint.save(f"{ram_url}/m", saved := modules(1, 1))
    for like in modules(2, 2), nnx.eval_shape(lambda: modules(2, 2)):
        new = checkpoint.load_tree(prefix, like=like)
        assert new["a"].layers[0].kernel is new["b"].layers[0].kernel
        assert values_of(new) == values_of(saved)
    checkpoint.save(prefix, modules(1, 3))
    for how in "into", "like":
        with pytest.raises(errors.InvalidArgumentError, match="saved unequal"):
            checkpoint.load_tree(prefix, **{how: modules(2, 2)})


@pytest.mark.parametrize("how", ["like", "into"])
@pytest.mark.parametrize("ref", [False, True])
def test_a_variable_is_restored_as_it_is_stored_not_as_it_is_read(ram_url, how, ref):
    class Doubled(nnx.Param):
        def get_value(self, **options):
            return 2 * super().get_value(**options)

    def state(value):
        return {"m": nnx.Dict(w=Doubled(jnp.full(2, value), ref=ref))}

    prefix = checkpoint.save(f"{ram_url}/m", state(3.0))
    new = checkpoint.load_tree(prefix, **{how: state(0.0)})["m"].w
    assert new.get_value().tolist() == [6, 6]
    assert isinstance(new.get_raw_value(), jax.Ref) == ref


@pytest.mark.parametrize("shape", [(), (2,)])
def test_an_array_promotes_as_the_one_that_was_saved(ram_url, shape):
    weak, strong = jnp.full(shape, 0.1), jnp.full(shape, 0.1, "float32")
    templates = [weak, strong, jax.eval_shape(lambda: weak), None, [] if shape else 0.0]
    for saved in weak, strong:
        prefix = checkpoint.save(f"{ram_url}/m", {"params": {"w": saved}})
        trees = [checkpoint.load_tree(prefix, like={"params": {"w": one}}) for one in templates]
        for tree in (*trees, checkpoint.load_tree(prefix, framework="jax")):
            product = jnp.bfloat16(3) * tree["params"]["w"]
            assert values_of(product) == values_of(jnp.bfloat16(3) * saved)
        assert type(checkpoint.load_tree(prefix)["params"]["w"]) is np.ndarray


SHARDED = """
import sys, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from tffs import checkpoint
from tffs.checkpoint.tensors.frameworks import jax as adapter

mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
values = np.arange(65536.0).reshape(256, 256)
on = lambda *axes: NamedSharding(mesh, P(*axes))
keys = jax.random.split(jax.random.key(0))
tree = {"w": jax.device_put(values, on("x", "y")), "keys": jax.device_put(keys, on("x"))}
prefix = checkpoint.save_async(sys.argv[1], tree).result()
assert tree["w"]._npy_value is None
for is_host in (True, False):
    adapter._default_is_host = lambda: is_host
    for sharding in (on(None, "x"), on(), jax.sharding.SingleDeviceSharding(jax.devices()[3])):
        like = tree | {"w": jax.ShapeDtypeStruct(values.shape, "float32", sharding=sharding)}
        new = checkpoint.load_tree(prefix, like=like)
        assert new["w"].sharding == sharding and new["keys"].sharding.is_equivalent_to(on("x"), 1)
        doubled = jax.jit(lambda w: 2 * w, donate_argnums=0)(new["w"])
        assert all((one.data == 2 * values[one.index]).all() for one in doubled.addressable_shards)
        assert (new["keys"] == keys).all()

prefix = checkpoint.save(sys.argv[1], {"a": {"w": jax.numpy.full(4, 0.5)}})
for sharding in (on("x"), on(), on("y").with_memory_kind("pinned_host")):
    like = {"a": {"w": jax.ShapeDtypeStruct((4,), "float32", sharding=sharding)}}
    new = checkpoint.load_tree(prefix, like=like)["a"]["w"]
    assert new.weak_type and new.sharding == sharding and new.tolist() == [0.5] * 4
"""


def test_like_restores_onto_the_templates_shardings(tmp_path):
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", SHARDED, tmp_path / "m"], check=True, env=environment)
