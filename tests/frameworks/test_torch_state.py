"""Saving and restoring PyTorch's objects as they are."""

import logging
import random
from pathlib import Path

import numpy as np
import pytest

from tffs import checkpoint, errors

torch = pytest.importorskip("torch")
from tffs.checkpoint.reading import trees  # noqa: E402
from tffs.checkpoint.tensors.frameworks import torch as adapter  # noqa: E402

nn, schedules = torch.nn, torch.optim.lr_scheduler


def build(seed, dtype=torch.float32, kind=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(200, 200), nn.BatchNorm1d(200), nn.Dropout()).to(dtype)
    optimizer = kind(model.parameters(), lr=0.01)
    stages = [
        schedules.LinearLR(optimizer, total_iters=3),
        schedules.MultiStepLR(optimizer, [2, 3]),
    ]
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedules.SequentialLR(optimizer, stages, [3]),
        "dropout": torch.default_generator,
        "data": np.random.default_rng(seed),
        "python": random.Random(seed),
        "losses": [],
    }


def train(state, steps):
    for _ in range(steps):
        batch = torch.from_numpy(state["data"].random((8, 200)) + state["python"].gauss(0, 1))
        state["optimizer"].zero_grad()
        loss = state["model"](batch.to(state["model"][0].weight.dtype)).abs().mean()
        loss.backward()
        state["optimizer"].step()
        state["schedule"].step()
        state["losses"].append(loss.item())
    return state["losses"], [value.tolist() for value in state["model"].state_dict().values()]


def data_size(prefix):
    return sum(
        file.stat().st_size for file in Path(prefix).parent.glob(Path(prefix).name + ".data*")
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.Adagrad])
def test_training_resumes_bit_for_bit_in_fresh_objects(tmp_path, dtype, kind):
    manager, state = checkpoint.CheckpointManager(tmp_path), build(1, dtype, kind)
    assert manager.restore(into=state) is None
    train(state, 2)
    manager.save_async(2, state)
    expected = train(state, 6)

    state = build(2, dtype, kind)
    weight, losses = state["model"][0].weight.data_ptr(), state["losses"]
    assert manager.restore(into=state).step == 2
    assert state["model"][0].weight.data_ptr() == weight and state["losses"] is losses
    assert train(state, 6) == expected
    moments = [
        value.data_ptr() for one in state["optimizer"].state.values() for value in one.values()
    ]
    manager.restore(into=state)
    assert train(state, 6) == expected
    if kind is torch.optim.AdamW:
        assert next(iter(state["optimizer"].state.values()))["exp_avg"].data_ptr() in moments


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loaded_tree_goes_into_load_state_dict(tmp_path, dtype):
    names, state = ("model", "optimizer", "schedule"), build(1, dtype)
    train(state, 2)
    prefix = checkpoint.save(tmp_path / "m", state)
    expected = train(state, 6)
    state, tree = build(2, dtype), checkpoint.load_tree(prefix, framework="torch")
    for name in names:
        state[name].load_state_dict(tree[name])
    checkpoint.load_tree(prefix, into={n: state[n] for n in state.keys() - names}, partial=True)
    state["losses"] = tree["losses"]
    assert train(state, 6) == expected


def test_an_optimizer_that_was_saved_as_arrays_is_restored(tmp_path):
    train(state := build(1), 2)
    arrays = checkpoint.load_tree(checkpoint.save(tmp_path / "m", state))
    assert type(arrays["optimizer"]["state"][0]["step"]) is np.ndarray
    expected = train(state, 2)
    state = checkpoint.load_tree(checkpoint.save(tmp_path / "m", arrays), into=build(2))
    assert train(state, 2) == expected


def test_an_object_saved_alone_gets_its_python_values_back(ram_url):
    def schedule():
        return schedules.StepLR(torch.optim.SGD(nn.Linear(1, 1).parameters()), 2)

    (saved := schedule()).last_epoch = 5
    for value in (saved, saved.state_dict()):
        fresh = checkpoint.load_tree(checkpoint.save(f"{ram_url}/m", value), into=schedule())
        assert repr(fresh.state_dict()) == repr(saved.state_dict())


def test_the_tools_take_a_whole_training_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = build(1) | {"tied": tied(1), "dtype": torch.float16}
    for name in ("first", "second"):
        train(state, 1)
        checkpoint.save(name, state)
    checkpoint.average(["first", "second"], "mean")
    checkpoint.copy("mean", "copy")
    checkpoint.edit("copy", "edited", rename=[("^tied/", "both/")])
    state["both"] = state.pop("tied")
    expected = state["data"].random()
    assert checkpoint.load_tree("edited", into=state)["data"].random() == expected
    assert len(state["losses"]) == 2


def test_torchs_small_values_keep_their_types(ram_url):
    values = {"dtype": torch.bfloat16, "device": torch.device("cuda:1"), "size": torch.Size([2])}
    loaded = checkpoint.load_tree(checkpoint.save(f"{ram_url}/m", values))
    assert loaded == values and type(loaded["size"]) is torch.Size


def test_like_gives_the_templates_classes_and_leaves_it_alone(ram_url):
    prefix = checkpoint.save(f"{ram_url}/m", nn.Linear(2, 3))
    assert list(flat := checkpoint.load(prefix, framework="torch")) == ["bias", "weight"]
    like = {"weight": nn.Parameter(torch.zeros(3, 2).half()), "bias": torch.empty(3, device="meta")}
    new = checkpoint.load_tree(prefix, like=like)
    assert type(new["weight"]) is nn.Parameter and not like["weight"].any()
    assert new["weight"].equal(flat["weight"].half()) and new["bias"].equal(flat["bias"])


def test_an_optimizer_that_does_not_fit_is_reported_before_any_change(ram_url):
    train(state := build(1), 1)
    prefix = checkpoint.save(f"{ram_url}/m", {name: state[name] for name in ("model", "optimizer")})
    model = build(2)["model"]
    before, parameters = model[0].weight.clone(), list(model.parameters())
    for optimizer, reason in [
        (torch.optim.AdamW(parameters[:2]), r"groups have \[2\] parameters, but \[4\]"),
        (torch.optim.AdamW(parameters[::-1]), r"state/0/exp_avg': it has shape \[200\]"),
        (torch.optim.SGD(parameters), "another kind"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=reason):
            checkpoint.load_tree(prefix, into={"model": model, "optimizer": optimizer})
        assert model[0].weight.equal(before) and not optimizer.state


def test_named_parameters_in_another_order_never_swap_their_state(ram_url):
    named = list(nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False)).named_parameters())
    prefix = checkpoint.save(f"{ram_url}/m", {"optimizer": torch.optim.Adagrad(named)})
    with pytest.raises(errors.InvalidArgumentError, match=r"'1.weight' where '0.weight' was"):
        checkpoint.load_tree(prefix, into={"optimizer": torch.optim.Adagrad(named[::-1])})
    wrapped = torch.optim.Adagrad([(f"module.{name}", one) for name, one in named], lr=7)
    checkpoint.load_tree(prefix, into={"optimizer": wrapped})
    assert wrapped.param_groups[0]["lr"] == 0.01


def tied(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(1000, 100), nn.Linear(100, 1000, bias=False))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("shard_size", [None, 150_000])
@pytest.mark.parametrize(
    "save", [checkpoint.save, lambda *a, **k: checkpoint.save_async(*a, **k).result()]
)
def test_tied_weights_are_stored_once_and_tensorflow_reads_both(tf, tmp_path, save, shard_size):
    model = tied(1)
    prefix = save(tmp_path / "m", {"model": model}, max_shard_size=shard_size)
    assert 400_000 < data_size(prefix) < 420_000 and not checkpoint.verify(prefix)
    variables = {f"{number}.weight": tf.Variable(tf.zeros((1000, 100))) for number in (0, 1)}
    tf.train.Checkpoint(model=variables).read(prefix).assert_consumed()
    assert all(one.numpy().tolist() == model[0].weight.tolist() for one in variables.values())
    fresh = checkpoint.load_tree(prefix, into={"model": tied(2)})["model"]
    assert fresh[1].weight is fresh[0].weight and fresh[0].weight.equal(model[0].weight)


def test_a_tied_template_takes_one_name_but_not_two_values(tmp_path):
    weight = torch.rand(1000, 100)
    prefix = checkpoint.save(tmp_path / "m.safetensors", {"1.weight": weight})
    assert checkpoint.load_tree(prefix, into=tied(1))[0].weight.equal(weight)
    prefix = checkpoint.save(tmp_path / "m", {"0.weight": weight, "1.weight": weight + 1})
    with pytest.raises(
        errors.InvalidArgumentError, match=r"'1\.weight': it is tied to '0\.weight'"
    ):
        checkpoint.load_tree(prefix, into=tied(1))


@pytest.mark.parametrize("write", [checkpoint.save, lambda path, state: torch.save(state, path)])
def test_like_keeps_a_tie_that_the_template_and_the_file_both_have(tmp_path, write):
    weight, blank = torch.rand(4), torch.zeros(4)
    state = {"a": weight, "b": weight, "c": weight, "equal": weight.clone(), "other": weight + 1}
    write(tmp_path / "m", state)
    template = dict.fromkeys(state, blank) | {"c": torch.zeros(4)}
    loaded = checkpoint.load_tree(tmp_path / "m", like=template)
    assert all(loaded[name].equal(value) for name, value in state.items()) and not blank.any()
    assert loaded["a"] is loaded["b"] and len({one.data_ptr() for one in loaded.values()}) == 4


def test_views_and_many_ties_keep_their_own_values(tmp_path):
    square = torch.rand(600, 600)
    values = {"a": square, "b": square.T, "c": square[:300], "d": square[300:]}
    values |= dict.fromkeys("ef", torch.rand(16384)) | dict.fromkeys("gh", torch.rand(16383))
    values |= {f"same{number}": square for number in range(160)}
    prefix = checkpoint.save(tmp_path / "m", values)
    assert data_size(prefix) < 6 * square.nbytes and not checkpoint.verify(prefix)
    loaded = checkpoint.load(prefix, [*"abcdefgh", "same159"], framework="torch")
    assert all(value.equal(values[name]) for name, value in loaded.items())


def test_the_tools_stay_right_on_a_tied_model(tmp_path, monkeypatch, caplog):
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.ERROR)
    config = transformers.GPT2Config(vocab_size=600, n_embd=32, n_layer=1, n_head=2)
    first, second = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
    for name, model in (("first", first), ("second", second)):
        checkpoint.save(name, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())})
    assert not checkpoint.diff("first", "first").differences
    checkpoint.average(["first", "second"], "mean")
    with torch.no_grad():
        for ours, theirs in zip(first.parameters(), second.parameters(), strict=True):
            ours.add_(theirs).div_(2)
    config.save_pretrained("export")
    checkpoint.edit(
        "mean", "export/model.safetensors", strip_optimizer=True, rename=[("^model/", "")]
    )
    loaded, report = type(first).from_pretrained("export", output_loading_info=True)
    assert not any(report.values()) and loaded.lm_head.weight is loaded.transformer.wte.weight
    words = torch.arange(8)[None]
    torch.testing.assert_close(loaded(words).logits, first(words).logits)


def test_tensors_off_the_host_pass_through_small_buffers(tmp_path, monkeypatch):
    """CPU tensors stand in for an accelerator's, and take the same path."""
    sizes, allocate = [], adapter._transfer_buffer

    def counted(tensor, shape):
        sizes.append((buffer := allocate(tensor, shape)).nbytes)
        return buffer

    monkeypatch.setattr(adapter, "_is_on_host", lambda tensor: False)
    monkeypatch.setattr(adapter, "_transfer_buffer", counted)
    monkeypatch.setattr(adapter, "_TRANSFER_SIZE", 10_000)
    monkeypatch.setattr(trees, "_STAGING_BUDGET", 30_000)
    manager, state = checkpoint.CheckpointManager(tmp_path), build(1, torch.bfloat16)
    train(state, 2)
    manager.save(1, state)
    manager.save_async(2, state)
    expected = train(state, 2)
    for step in (1, 2):
        manager.restore(step, into=(state := build(2, torch.bfloat16)))
        assert train(state, 2) == expected
    assert max(sizes) <= 10_000 and sum(sizes) > 4 * 3 * 80_000
    like = {"model": {"0.weight": torch.zeros(200, 200).T}}
    new = manager.restore(like=like, partial=True)["model"]["0.weight"]
    assert new.equal(manager.restore(framework="torch")["model"]["0.weight"].float())


def test_a_dtensor_is_restored_and_its_save_names_the_way(tmp_path, monkeypatch):
    from torch.distributed import tensor as sharded

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        mesh = sharded.init_device_mesh("cpu", (1,))
        weight = sharded.distribute_tensor(torch.zeros(300, 300), mesh, [sharded.Shard(1)])
        for save in (checkpoint.save, checkpoint.save_async):
            with pytest.raises(errors.InvalidArgumentError, match=r"'w'.*distributed=True"):
                save(tmp_path / "m", {"w": weight})
        prefix = checkpoint.save(tmp_path / "m", {"w": (values := torch.rand(300, 300))})
        new = checkpoint.load_tree(prefix, like={"w": weight})["w"]
        assert new.placements == weight.placements and new.to_local().equal(values)
        assert not weight.to_local().any()
        checkpoint.load_tree(prefix, into={"w": weight})
        assert weight.to_local().equal(values)
    finally:
        torch.distributed.destroy_process_group()
