"""`edit` on a PyTorch model that has one weight under two names."""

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


@pytest.mark.parametrize("source", ["copy", "copy.safetensors", "copy.npz"])
def test_a_copy_that_may_be_tied_is_named(source):
    state = tied().state_dict() | {"target.weight": torch.rand(4, 64)}
    checkpoint.save(source, {name: value.numpy().copy() for name, value in state.items()})
    checkpoint.save("b", dict(tied().state_dict()))
    [note] = checkpoint.edit(source, "out", take="embed", take_from="b").written.notes
    assert note.startswith("'head.weight' stays, and seems to be a copy of 'embed.weight'")
    assert not checkpoint.edit(source, "both", take="embed|head", take_from="b").written.notes


def test_tensorflow_reads_small_ties_and_equal_jax_arrays_are_none(tf):
    zeros, weight = pytest.importorskip("jax.numpy").zeros(3), torch.rand(3)
    checkpoint.save("a", {"w": weight, "x": zeros, "y": zeros, "z": weight})
    assert np.array_equal(tf.train.load_variable("a", "z"), weight)
    assert not edited("a", transform={"x": lambda _, array: array + 1})["y"].any()
