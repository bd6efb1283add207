"""A save that lands while a tool works is a conflict, and is never overwritten."""

import pytest

from tests.support.tools import assert_identical, noise
from tffs import checkpoint, errors, gfile
from tffs.checkpoint.reading.reader import CheckpointReader

THEIRS = {"theirs": noise(3)}
TOOLS = {
    "edit": lambda source, target, **more: checkpoint.edit(source, target, drop="x", **more),
    "average": lambda source, target, **more: checkpoint.average([source] * 2, target, **more),
    "convert": checkpoint.convert,
    "copy": checkpoint.copy,
}


@pytest.fixture(params=["local", "s3"])
def folder(request):
    checkpoint.save("ours", {"w": noise(5), "x": noise(5)})
    checkpoint.save("theirs", THEIRS)
    return "out" if request.param == "local" else request.getfixturevalue("s3_url")


def after_opening_a_source(monkeypatch, action):
    infos, pending = CheckpointReader.infos, [action]

    def interrupted(reader):
        if pending:
            pending.pop()()
        return infos(reader)

    monkeypatch.setattr(CheckpointReader, "infos", interrupted)


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("place", ["new", "forced", "in place"])
def test_a_checkpoint_is_not_overwritten(folder, monkeypatch, tool, place):
    target = f"{folder}/m"
    if place != "new":
        checkpoint.copy("ours", target)
    after_opening_a_source(monkeypatch, lambda: checkpoint.save(target, THEIRS))
    with pytest.raises(errors.ConflictError):
        TOOLS[tool](target if place == "in place" else "ours", target, overwrite=place != "new")
    assert_identical(checkpoint.load(target), THEIRS)
    assert len(gfile.listdir(folder)) == 2


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("name", "our_limit", "their_limit"),
    [("m.npz", None, None)] + [("m.safetensors", a, b) for a in (None, 20) for b in (None, 20)],
)
def test_an_export_is_not_overwritten(folder, monkeypatch, name, our_limit, their_limit, overwrite):
    target = f"{folder}/{name}"
    if overwrite:
        checkpoint.convert("ours", target, max_shard_size=our_limit)
    after_opening_a_source(
        monkeypatch,
        lambda: checkpoint.convert("theirs", target, max_shard_size=their_limit, overwrite=True),
    )
    with pytest.raises(errors.ConflictError):
        checkpoint.convert("ours", target, max_shard_size=our_limit, overwrite=overwrite)
    with checkpoint.open_any(target) as reader:
        assert_identical(reader.get_tensors(), THEIRS)
        assert len(gfile.listdir(folder)) == len(reader.files())


@pytest.mark.parametrize("folder", ["s3"], indirect=True)
def test_a_rival_that_rewrites_the_stored_bytes_goes_unseen_on_s3(folder, monkeypatch):
    target = f"{folder}/m.safetensors"
    checkpoint.convert("theirs", target)
    rivals = []
    after_opening_a_source(
        monkeypatch, lambda: rivals.append(checkpoint.convert("theirs", target, overwrite=True))
    )
    checkpoint.convert("ours", target, overwrite=True)
    assert rivals
    assert_identical(checkpoint.load(target), checkpoint.load("ours"))
