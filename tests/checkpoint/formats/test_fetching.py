"""Reads that are made many to a call while the GIL is contended."""

import os

import numpy as np
import pytest

from tffs import checkpoint, errors
from tffs.plugins.local import files
from tffs.runtime import gil

FORMATS = ["m", "m.safetensors", "m.npz"]


@pytest.fixture(scope="module")
def tensors():
    sizes = [0, 3, 1000, 20_000, 80_001, 300_000] * 20 + [5 << 20, 9 << 20] * 4
    return {f"t{n:03}": np.frombuffer(os.urandom(size), np.uint8) for n, size in enumerate(sizes)}


@pytest.fixture
def calls(monkeypatch):
    """The bytes of each call that reads spans."""
    seen, read_spans = [], files.Reader.read_spans

    def counted(file, spans):
        seen.append(sum(len(buffer) for _, buffer in spans))
        return read_spans(file, spans)

    monkeypatch.setattr(files.Reader, "read_spans", counted)
    return seen


@pytest.mark.parametrize("name", FORMATS)
def test_a_contended_load_is_the_same_in_fewer_calls(tmp_path, monkeypatch, tensors, calls, name):
    path, counts = checkpoint.save(tmp_path / name, tensors), []
    for is_contended in (False, True):
        monkeypatch.setattr(gil, "is_contended", lambda answer=is_contended: answer)
        calls.clear()
        loaded = checkpoint.load(path)
        assert all(np.array_equal(loaded[key], tensors[key]) for key in tensors)
        counts.append(sum(size > 1 << 20 for size in calls))
    assert 4 <= counts[1] <= counts[0] / 2


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("key", ["t002", "t003", "t004", "t005", "t127"])
def test_a_contended_load_finds_damage(tmp_path, monkeypatch, tensors, name, key):
    chosen = *list(tensors)[:12], "t127"
    path = checkpoint.save(tmp_path / name, {k: tensors[k] for k in chosen})
    with checkpoint.load_checkpoint(path) as reader:
        url, offset, size = reader.store.pieces(key)[0].location[:3]
    with open(url, "r+b") as file:
        file.seek(offset + size - 1)
        file.write(bytes([tensors[key][-1] ^ 1]))
    monkeypatch.setattr(gil, "is_contended", lambda: True)
    with pytest.raises(errors.DataLossError, match="checksum mismatch") as raised:
        checkpoint.load(path)
    assert raised.value.tensor == key


def test_a_file_that_shrinks_under_a_batch_is_an_error(tmp_path, monkeypatch, tensors):
    monkeypatch.setattr(gil, "is_contended", lambda: True)
    with checkpoint.load_checkpoint(checkpoint.save(tmp_path / "m", tensors), verify=False) as one:
        one.get_tensor("t002")
        os.truncate(one.files()[0], 30 << 20)
        with pytest.raises(errors.ReplacedError, match="shrank"):
            one.get_tensors()
