"""`tffs list` and `tffs stats --run`, over folders in every format."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.runs import save_steps
from tests.support.tools import error, flip_byte, report, run
from tffs import checkpoint, errors

W = {"a": np.ones(100, np.float32), "b": np.ones(100, np.float32)}


@pytest.fixture(autouse=True)
def in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def size_of(pattern):
    return sum(path.stat().st_size for path in Path().glob(pattern) if path.is_file())


def test_every_format_is_found_with_its_step_and_size():
    import orbax.checkpoint as ocp
    import torch
    import torch.distributed.checkpoint as dcp

    save_steps(checkpoint.CheckpointManager("all/tf"), [9, 10])
    checkpoint.save("all/hf/checkpoint-500/model.safetensors", W, max_shard_size=400)
    checkpoint.save("all/seed-1/final.npz", W)
    Path("all/notes.bin").write_text("no checkpoint")
    torch.save({"w": torch.ones(2)}, "all/epoch=3-step=70.ckpt")
    dcp.save({"w": torch.ones(2)}, checkpoint_id="all/dcp/step_8", no_dist=True)
    with ocp.CheckpointManager(os.path.abspath("all/jax")) as manager:
        manager.save(6, args=ocp.args.StandardSave(W))
    os.symlink("tf", "all/latest")
    found = report("list", "all")["checkpoints"]
    assert [(one["format"], one["step"], one["bytes"], one["fault"]) for one in found] == [
        ("dcp", 8, size_of("all/dcp/*/*"), None),
        ("torch", 70, size_of("all/epoch*"), None),
        ("safetensors", 500, size_of("all/hf/*/*"), None),
        ("orbax", 6, size_of("all/jax/6/**/*"), None),
        ("npz", None, size_of("all/seed-1/*"), None),
        ("V2", 9, size_of("all/tf/ckpt-9.*"), None),
        ("V2", 10, size_of("all/tf/ckpt-10.*"), None),
    ]
    run("fs", "cp", "-r", "all", "copy")
    assert [step.fault for step in checkpoint.run_stats("copy")] == [None] * 9
    next(Path("all/hf/checkpoint-500").glob("*00002-of*")).unlink()
    assert "00002" in checkpoint.find_checkpoints("all/hf")[0].fault


def test_a_runs_subfolders_are_searched_only_on_request():
    save_steps(checkpoint.CheckpointManager("run"), [1])
    checkpoint.save("run/best/model", W)
    os.link("run/ckpt-1.index", "run/.tffs-0123456789abcdef.tmp")  # As a killed copy leaves it.
    assert [one["prefix"] for one in report("list", "run")["checkpoints"]] == ["run/ckpt-1"]
    assert "\nbest/model " in run("list", "-r", "run").stdout
    assert "missing" in error("list", "missing")


def test_requests_grow_with_checkpoints_not_with_files(store):
    save_steps(checkpoint.CheckpointManager("all/runs/a"), [1, 2])
    for number in range(12):
        Path(f"all/data/{number}").mkdir(parents=True)
        Path(f"all/data/{number}/part-00000-of-00001").write_text("records")
    checkpoint.copy_tree("all/.", store.url)
    store.proxy.requests.clear()
    found = checkpoint.find_checkpoints(store.url)
    assert [one.nbytes for one in found] == [size_of(f"all/runs/a/ckpt-{n}.*") for n in (1, 2)]
    assert len(store.proxy.requests) <= (8 if store.scheme == "s3" else 16)


def test_stats_says_where_nan_first_appears():
    manager = checkpoint.CheckpointManager("run")
    for step, a, b in [(8, 3, 4), (9, np.inf, 1), (10, 1, np.nan), (11, np.nan, np.nan)]:
        manager.save(step, {"a": np.float32([a, -a]), "b": np.float32([b, b]), "step": step})
    manager.rollback(8)
    found = report("stats", "--run", "run", status=1)
    assert (found["first_nan"], found["first_inf"]) == (["run/ckpt-10"], ["run/ckpt-9"])
    assert [(s["nans"], s["infs"]) for s in found["steps"]] == [(0, 0), (0, 2), (2, 0), (4, 0)]
    assert (found["steps"][0]["rms"], found["steps"][0]["max_abs"]) == pytest.approx((12.5**0.5, 4))
    assert "NaN first appears in ckpt-10:\n  b\n" in run("stats", "-r", "run", status=1).stdout
    assert report("stats", "-r", "run", "-s", "step")["ok"]
    assert "matches no tensor" in error("stats", "-r", "run", "-s", "nothing")
    flip_byte("run/ckpt-9.data-00000-of-00001", 0)
    assert "1 unreadable" in run("stats", "-r", "run", status=2).stdout


def test_an_infinity_that_was_always_there_does_not_hide_a_new_one():
    for step, w in enumerate([1, 1, np.inf, np.inf]):
        checkpoint.save(f"run/ckpt-{step}", {"mask": [0, -np.inf], "w": np.float32([w])})
    shown = run("stats", "--run", "run", status=1).stdout
    assert "in ckpt-0:\n  mask\nInf first appears in ckpt-2:\n  w\n4 checkpoints" in shown


def test_a_best_score_that_is_still_infinite_is_no_fault():
    torch = pytest.importorskip("torch")
    os.mkdir("run")
    callbacks = {"ModelCheckpoint{'monitor': None}": {"kth_value": torch.tensor(np.inf)}}
    state = {"state_dict": {"scale": torch.tensor(1.0)}, "callbacks": callbacks}
    for step in 1, 2:
        torch.save(state, f"run/epoch=0-step={step}.ckpt")
    assert report("stats", "--run", "run")["ok"]
    assert report("stats", "run/epoch=0-step=1.ckpt")["ok"]
    state["state_dict"]["scale"] /= 0
    torch.save(state, "run/epoch=0-step=3.ckpt")
    assert "step=3.ckpt:\n  state_dict/scale\n3 " in run("stats", "-r", "run", status=1).stdout


def test_each_series_has_its_own_first_nan():
    for name, step in [("x", 1), ("x", 2), ("y", 5)]:
        checkpoint.save(f"all/{name}/step_{step}/model.safetensors", {"w": np.float32([np.nan])})
    assert [one.saved.step for one in checkpoint.run_stats("all").first_nans()] == [1, 5]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_run_in_an_archive(kind):
    save_steps(checkpoint.CheckpointManager("all/run"), [1, 2])
    archive = os.path.basename(shutil.make_archive("all", kind, "all"))
    assert "\nrun/ckpt-2 " in run("list", archive).stdout
    assert [(s.saved.step, s.fault) for s in checkpoint.run_stats(archive)] == [
        (1, None),
        (2, None),
    ]


@pytest.mark.parametrize("command", ["list", "list -r", "stats --run", "fs du", "fs ls -R"])
@pytest.mark.parametrize("refused", ["scandir", "stat"])
def test_an_unreadable_subfolder_is_named_and_the_rest_is_shown(monkeypatch, command, refused):
    def refusing(path, *arguments, call=getattr(os, refused), **options):  # noqa: B008
        if "private" in str(path):  # Root may read any folder, whatever its mode.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        return call(path, *arguments, **options)

    for folder in ("first", "group/private", "group/second"):
        checkpoint.save(f"all/{folder}/ckpt-1", {"w": np.ones(2)})
    monkeypatch.setattr(os, refused, refusing)
    result = run(*command.split(), "all", *["-d", "2"] * ("du" in command), status=2)
    assert "first" in result.stdout and "group/second" in result.stdout
    assert result.stderr.count("\n") == 1 and "all/group/private" in result.stderr
    with pytest.raises(errors.PermissionDeniedError):
        checkpoint.find_checkpoints("all")
