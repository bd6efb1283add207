"""`into` and `like`, with NumPy and Python alone."""

import collections
import dataclasses
import enum
import logging
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tffs import checkpoint, errors
from tffs.checkpoint.formats.engine import Engine
from tffs.vfs.files import RandomAccessFile

Pair = collections.namedtuple("Pair", "z a")
Phase = enum.Enum("Phase", "WARM MAIN")


@dataclasses.dataclass
class Run:
    pair: Pair
    phase: Phase
    history: list
    step: int = 0


def run_of(value):
    phase = Phase.MAIN if value else Phase.WARM
    return Run(Pair(np.full(2, value, "f"), np.full(2, -value, "f")), phase, [0.5] * value, value)


def test_like_rebuilds_classes_and_into_fills_them(ram_url):
    prefix, old = checkpoint.save(f"{ram_url}/m", {"run": run_of(3)}), run_of(0)
    assert repr(checkpoint.load_tree(prefix, like={"run": old})) == repr({"run": run_of(3)})
    assert repr(old) == repr(run_of(0))
    array = old.pair.a
    assert checkpoint.load_tree(prefix, into={"run": old})["run"] is old
    assert repr(old) == repr(run_of(3)) and old.pair.a is array


def test_a_flat_checkpoint_takes_the_templates_python_types(ram_url):
    values = {"step": 3, "name": "é", "sizes": (1, 2)}
    prefix = checkpoint.save(f"{ram_url}/m", values)
    assert checkpoint.load_tree(prefix, like={"step": 0, "name": "", "sizes": ()}) == values
    with pytest.raises(errors.InvalidArgumentError, match=r"'sizes': a tensor of shape \[2\]"):
        checkpoint.load_tree(prefix, like={"sizes": 0}, partial=True)


def test_every_misfit_is_in_one_error_and_nothing_changes(ram_url):
    ones = {name: np.ones(2) for name in ("fine", "extra", "shape", "dtype", "leaf")}
    prefix = checkpoint.save(f"{ram_url}/m", {"net": ones, "step": 1})
    net = {name: np.zeros(2) for name in ("fine", "missing")}
    net |= {"shape": np.zeros(3), "dtype": np.zeros(2, int), "leaf": {"w": np.zeros(2)}}
    into = {"step": 0, "net": net}
    for partial, extra in ((False, ["extra"]), (True, [])):
        with pytest.raises(errors.InvalidArgumentError) as caught:
            checkpoint.load_tree(prefix, into=into, partial=partial)
        named = re.findall(r"\n  'net/(\w+)'", str(caught.value))
        assert named == ["missing", *extra, "shape", "dtype", "leaf"] and prefix in str(
            caught.value
        )
    assert into["step"] == 0 and not net["fine"].any()


def test_only_what_the_template_names_is_fetched_in_one_plan(tmp_path, monkeypatch):
    model = {f"w{number}": np.full(1 << 15, number, "f") for number in range(8)}
    prefix = checkpoint.save(tmp_path / "m", {"model": model, "rest": [np.ones(50 << 20, "u1")]})
    plans, fill, read = [], Engine.fill, RandomAccessFile.read_spans

    def planned(*arguments, **options):
        plans.append([])
        fill(*arguments, **options)

    def counted(file, spans):
        plans[-1].extend(len(buffer) for _, buffer in spans)
        read(file, spans)

    monkeypatch.setattr(Engine, "fill", planned)
    monkeypatch.setattr(RandomAccessFile, "read_spans", counted)
    into = {"model": {name: np.zeros_like(value) for name, value in model.items()}}
    np.testing.assert_equal(checkpoint.load_tree(prefix, into=into, partial=True), {"model": model})
    assert list(map(sum, plans[1:])) == [1 << 20]  # The first is the graph's.


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.npz"])
def test_small_tensors_fill_any_layout_and_dtype_beside_large_ones(tmp_path, name):
    saved = {f"w{n}": np.arange(6 * n, dtype="f").reshape(n, 6) for n in (0, 1, 5, 9, 3000, 70_000)}
    prefix = checkpoint.save(tmp_path / name, saved | {"scalar": np.float32(7), "step": 3})
    for dtype, order in ("f", "C"), ("f", "F"), ("d", "C"), (">f", "F"):
        into = {key: np.full(value.shape, -1, dtype, order) for key, value in saved.items()}
        scalar = np.zeros((), dtype)
        restored = checkpoint.load_tree(prefix, into=into | {"scalar": scalar, "step": 0})
        np.testing.assert_equal(into, saved)
        assert scalar == 7 and restored["step"] == 3


def test_small_tensors_are_checked_before_they_are_filled(tmp_path):
    prefix = checkpoint.save(tmp_path / "m", {"a": np.ones(8), "b": np.ones(8)})
    data, into = Path(f"{prefix}.data-00000-of-00001"), {"a": np.zeros(8), "b": np.zeros(8)}
    cut = data.read_bytes()[:-1]
    for content, cause in (cut, "cut short at [0-9]+; [^;]*$"), (cut + b"x", "checksum mismatch"):
        data.write_bytes(content)
        with pytest.raises(errors.DataLossError, match=cause):
            checkpoint.load_tree(prefix, into=into)
        assert not into["b"].any()


def test_into_makes_no_second_copy(tmp_path):
    prefix = checkpoint.save(tmp_path / "m", {"net": {"w": np.ones(32 << 20, "u1")}})
    into = {"net": {"w": np.zeros(32 << 20, "u1")}}
    tracemalloc.start()
    checkpoint.load_tree(prefix, into=into)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert into["net"]["w"].all() and peak < 8 << 20


def test_tensorflows_variables_are_assigned(tf, tmp_path):
    saved = tf.train.Checkpoint(net={"w": tf.Variable([1.0, 2.0]), "name": tf.Variable("a")})
    prefix, weight, name = saved.write(f"{tmp_path}/m"), tf.Variable([0.0, 0.0]), tf.Variable("")
    new = checkpoint.load_tree(prefix, like={"net": {"w": weight}}, partial=True)["net"]["w"]
    assert isinstance(new, tf.Variable) and new[1] == 2 and weight[1] == 0
    checkpoint.load_tree(prefix, into={"net": {"w": weight, "name": name}})
    assert weight[1] == 2 and name == "a"
    assert isinstance(checkpoint.load_tree(prefix, framework="tensorflow")["net"]["w"], tf.Tensor)


@pytest.mark.parametrize(
    "options", [{"into": {}, "like": {}}, {"partial": True}, {"framework": "os"}, {"into": (1,)}]
)
def test_a_senseless_request_is_refused(ram_url, options):
    with pytest.raises(errors.InvalidArgumentError):
        checkpoint.load_tree(checkpoint.save(f"{ram_url}/m", {"w": 1}), **options)


def state_of(value):
    return {"a": np.full(50_000, value), "b": np.full(50_000, value), "meta": {"step": value}}


@pytest.fixture
def manager(tmp_path):
    manager = checkpoint.CheckpointManager(tmp_path)
    for step in (1, 2):
        manager.save(step, state_of(step))
    return manager


def damage(manager, step):
    with open(f"{manager.directory}/ckpt-{step}.data-00000-of-00001", "r+b") as file:
        file.seek(500_000)
        file.write(b"damage")


def test_damage_says_that_into_is_overwritten_and_fallback_leaves_none_of_it(manager):
    damage(manager, 2)
    with pytest.raises(errors.DataLossError, match="partly overwritten"):
        manager.restore(into=(into := state_of(0)))
    assert into["meta"] == {"step": 0}
    assert manager.restore(into=into, fallback=True).step == 1
    np.testing.assert_equal(into, state_of(1))


def test_a_fallback_that_does_not_fit_says_that_into_is_overwritten(manager):
    checkpoint.save(f"{manager.directory}/ckpt-1", {"a": np.ones(50_000, int)})
    damage(manager, 2)
    with pytest.raises(
        errors.InvalidArgumentError, match=r"(?s)'b' is missing.*partly overwritten"
    ):
        manager.restore(into=state_of(0), fallback=True)


def test_a_cut_file_changes_nothing(manager):
    data = Path(manager.directory, "ckpt-2.data-00000-of-00001")
    data.write_bytes(data.read_bytes()[:500_000])
    with pytest.raises(errors.DataLossError) as caught:
        manager.restore(into=(into := state_of(0)))
    assert "overwritten" not in str(caught.value)
    np.testing.assert_equal(into, state_of(0))


def test_each_save_restore_and_deletion_logs_its_bytes_and_seconds(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tffs")
    manager = checkpoint.CheckpointManager(tmp_path, max_to_keep=1)
    manager.save(1, state_of(1))
    manager.save_async(2, state_of(2))
    manager.restore(like={"a": np.zeros(50_000, int)}, partial=True)
    checkpoint.load(checkpoint.save(tmp_path / "m.npz", {"a": np.ones(50_000)}))
    lines = re.findall(r"(\w+) \S*/([^/]+): (\d+) bytes in \d+\.\d+ s", caplog.text)
    assert [(verb, name, int(size) // 100_000) for verb, name, size in lines] == [
        ("Saved", "ckpt-1", 8),
        ("Saved", "ckpt-2", 8),
        ("checkpoint", "ckpt-1", 8),
        ("Restored", "ckpt-2", 4),
        ("Saved", "m.npz", 4),
        ("Restored", "m.npz", 4),
    ]


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_progress_rises_to_the_total(tmp_path, name):
    state = {"big": np.ones((40, 1 << 20), "u1"), "small": np.ones(3, "u1")}
    manager = checkpoint.CheckpointManager(tmp_path / "run")
    for call in (
        lambda **options: checkpoint.save(tmp_path / name, state, **options),
        lambda **options: checkpoint.save_async(tmp_path / name, state, **options).result(),
        lambda **options: manager.save_async(1, state, **options).result(),
        lambda **options: checkpoint.load(tmp_path / name, **options),
        lambda **options: checkpoint.load_tree(tmp_path / name, into=state, **options),
    ):
        told = []
        call(progress=lambda *counts, told=told: told.append(counts))
        total = (40 << 20) + 3
        assert told == sorted(told) and told[0] < (40 << 20, 0) and told[-1] == (total, total)
    assert state["big"].all()
