"""`edit` on a PyTorch model that has one weight under two names."""

import os

import numpy as np
import pytest

from tffs import checkpoint, errors

torch = pytest.importorskip("torch")

SAVERS = {
    "a.pt": lambda state: torch.save(state, "a.pt"),
    "a": lambda state: checkpoint.save("a", dict(state)),
    "tree": lambda state: checkpoint.save("tree", state),
    "background": lambda state: checkpoint.save_async("background", dict(state)).result(),
}


def tied(rows=4):
    names = "embed", "head", "target"
    model = torch.nn.ModuleDict({name: torch.nn.Embedding(rows, 64) for name in names})
    model.head.weight = model.embed.weight
    model.target.load_state_dict(model.embed.state_dict())  # Equal, but not tied.
    return model


def edited(source, **options):
    checkpoint.edit(source, "out.safetensors", overwrite=True, **options)
    return checkpoint.load("out.safetensors", framework="torch")


@pytest.mark.parametrize("rows", [4, 256])
@pytest.mark.parametrize("source", SAVERS)
def test_taking_a_tied_weight_takes_it_under_every_name(source, rows):
    ours, theirs, fresh = tied(rows), tied(rows), tied(rows)
    SAVERS[source](ours.state_dict())
    checkpoint.save("b.safetensors", {"embed.weight": theirs.embed.weight})
    state = edited(source, take="embed", take_from="b.safetensors")
    fresh.load_state_dict(state)
    assert torch.equal(fresh.embed.weight, theirs.embed.weight)
    assert torch.equal(fresh.target.weight, ours.target.weight)


@pytest.mark.parametrize("source", ["a.pt", "a"])
def test_a_function_must_answer_for_every_name(source):
    ours, fresh = tied(), tied()
    SAVERS[source](ours.state_dict())

    def doubled(_, array):
        return array * 2

    for transform in {"embed": doubled}, lambda name, a: a * 2 if "embed" in name else None:
        with pytest.raises(errors.InvalidArgumentError, match=r"tied to 'head\.weight'"):
            edited(source, transform=transform)
    fresh.load_state_dict(edited(source, transform={"embed|head": doubled}))
    assert torch.equal(fresh.embed.weight, ours.embed.weight * 2)
    for options in (
        {"transform": {"embed": doubled, "head": lambda _, array: array.copy()}},
        {"transform": {"embed": lambda _, array: array.T}},
    ):
        assert torch.equal(edited(source, **options)["head.weight"], ours.head.weight)
    assert "head.weight" not in edited(source, transform={"embed": doubled}, drop="head")


def test_a_cast_applies_to_every_name():
    torch.save(tied().state_dict(), "a.pt")
    half, full = torch.float16, torch.float32
    for cast, expected in [
        ({"embed": "float16"}, [half, half, full]),
        ({"": "float16", "head": "float32"}, [full, full, half]),
    ]:
        assert [one.dtype for _, one in sorted(edited("a.pt", cast=cast).items())] == expected


def test_a_moving_average_applies_to_every_name():
    weight, average = torch.zeros(3), torch.ones(3)
    checkpoint.save("a", {"w": weight, "tied": weight, "w/ExponentialMovingAverage": average})
    assert torch.equal(edited("a", use_moving_averages=True)["tied"], average)


def save_copies(path, state):
    if path == "dcp":
        pytest.importorskip("torch.distributed.checkpoint").save(state, checkpoint_id=path)
    elif path.endswith(".pt"):
        torch.save({name: value.clone() for name, value in state.items()}, path)
    else:
        checkpoint.save(path, {name: value.numpy().copy() for name, value in state.items()})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("source", ["copy", "copy.safetensors", "copy.npz", "copy.pt", "dcp"])
def test_a_copy_that_may_be_tied_is_not_left_stale(source):
    state, theirs, fresh = (
        tied().state_dict() | {"target.weight": torch.rand(4, 64)},
        tied(),
        tied(),
    )
    save_copies(source, state)
    checkpoint.save("b", dict(theirs.state_dict()))
    taken = {"take": "embed", "take_from": "b"}
    for options in taken, {"transform": {"embed": lambda _, array: array * 2}}:
        with pytest.raises(errors.InvalidArgumentError, match=r"'head\.weight' has the same"):
            edited(source, **options)
    assert not os.path.exists("out.safetensors")
    for options in taken | {"take": "embed|head"}, taken | {"drop": "head"}:
        fresh.load_state_dict(edited(source, **options), strict=False)
        assert torch.equal(fresh.head.weight, theirs.embed.weight)
    untied = edited(source, **taken, transform={"head": lambda _, array: array.copy()})
    assert torch.equal(untied["head.weight"], state["head.weight"])


@pytest.mark.parametrize("source", ["copy", "copy.npz"])
def test_only_a_real_change_to_a_real_copy_is_refused(source):
    state = dict.fromkeys(["bias", "decoder.bias", "h0.mask", "h1.mask"], torch.rand(300))
    state |= dict.fromkeys(["h0.zeros", "h1.zeros"], torch.zeros(3, 3))
    state |= dict.fromkeys(["h0.scale", "h1.scale"], torch.tensor(2.0))
    state |= {f"h{n}.padded": torch.cat([torch.rand(3), torch.zeros(300)]) for n in range(2)}
    save_copies(source, state)
    found = edited(source, transform={"h0": lambda name, a: a + ("mask" not in name)})
    assert found["h0.zeros"].all() and not found["h1.zeros"].any()
    with pytest.raises(errors.InvalidArgumentError, match="may tie them"):
        edited(source, transform={"^bias": lambda _, array: array + 1})


@pytest.mark.parametrize("max_shard_size", [None, 50_000])
def test_a_bundle_from_the_tools_still_shows_the_tie(tf, max_shard_size):
    ours, theirs, fresh = tied(256), tied(256), tied(256)
    torch.save(ours.state_dict(), "a.pt")
    checkpoint.save("b", {"embed.weight": theirs.embed.weight})
    checkpoint.convert("a.pt", "converted", max_shard_size=max_shard_size)
    checkpoint.edit("converted", "cast", cast="float64", max_shard_size=max_shard_size)
    checkpoint.edit("cast", "taken", take="embed", take_from="b", rename={"head": "top"})
    assert np.array_equal(tf.train.load_variable("cast", "head.weight"), ours.head.weight.detach())
    with pytest.raises(errors.InvalidArgumentError, match=r"tied to 'top\.weight'"):
        edited("taken", transform={"embed": lambda _, array: array * 2})
    fresh.load_state_dict(edited("taken", rename={"top": "head"}))
    assert torch.equal(fresh.embed.weight, theirs.embed.weight)
    assert torch.equal(fresh.target.weight, ours.target.weight)


def test_tensorflow_reads_small_ties_and_equal_jax_arrays_are_none(tf):
    zeros, weight = pytest.importorskip("jax.numpy").zeros(3), torch.rand(3)
    checkpoint.save("a", {"w": weight, "x": zeros, "y": zeros, "z": weight})
    assert np.array_equal(tf.train.load_variable("a", "z"), weight)
    assert not edited("a", transform={"x": lambda _, array: array + 1})["y"].any()
