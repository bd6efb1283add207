"""Plans obey a back end's settings, and read any strided view of stored bytes."""

import dataclasses
import threading
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tffs
from tests.support.strategies import seeded
from tests.support.tools import flip_byte
from tffs import checkpoint, errors
from tffs.checkpoint.formats import planner
from tffs.checkpoint.formats.crc import ZIP_CRC32
from tffs.checkpoint.formats.flat import FlatCheckpoint, Note, Stored
from tffs.checkpoint.formats.store import Extent, TensorInfo, View
from tffs.checkpoint.tensors import dtypes
from tffs.plugins import local
from tffs.registry import filesystem_for
from tffs.vfs.open_files import OpenFiles

STORAGE = np.arange(6 * 7 * 8, dtype=np.int32)


class ViewOfStorage(FlatCheckpoint):
    """A whole read-only format: one tensor that is a view of a checksummed file."""

    format, algorithm = "view", ZIP_CRC32

    def __init__(self, url, array):
        self.url, self.open_files = url, OpenFiles(filesystem_for(url))
        view = View(array.ctypes.data - STORAGE.ctypes.data, array.strides)
        extent = Extent(url, 0, STORAGE.nbytes, zlib.crc32(STORAGE), view=view)
        info = TensorInfo("w", dtypes.as_dtype("int32"), array.shape, array.nbytes, 0)
        super().__init__(Stored.of([(info, extent)]), Note.decode(None), {})

    def files(self):
        return [self.url]


@seeded(60)
@given(data=st.data(), axes=st.permutations(range(3)), steps=st.tuples(*[st.integers(1, 3)] * 3))
def test_strided_views(tmp_path, request_size, data, axes, steps):
    array = STORAGE.reshape(6, 7, 8)[tuple(slice(step - 1, None, step) for step in steps)]
    array, path = array.transpose(axes), str(tmp_path / "storage")
    if data.draw(st.booleans()):
        array = np.broadcast_to(array, (2, *array.shape))
    STORAGE.tofile(path)
    reader = checkpoint.CheckpointReader((ViewOfStorage(path, array), path))
    index = data.draw(basic_indices(array.shape))
    assert np.array_equal(reader.get_slice("w")[index], array[index])
    assert np.array_equal(reader.get_tensors()["w"], array)
    flip_byte(path, 0)
    with pytest.raises(errors.DataLossError):
        checkpoint.CheckpointReader((ViewOfStorage(path, array), path)).get_tensors()


@pytest.fixture
def remote_reads():
    """The size and the thread of each read of `far://`, a disk that declares itself remote."""
    seen, table = [], local.plugin.random_access_file

    def read(file, offset, buffer):
        seen.append((len(buffer), threading.get_ident()))
        return table.read(file, offset, buffer)

    watched = dataclasses.replace(table, read=read)
    tffs.register_filesystem("far", dataclasses.replace(local.plugin, random_access_file=watched))
    yield seen
    tffs.registry.unregister_filesystem("far")


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.npz"])
@pytest.mark.parametrize("size", [2 << 20, 20 << 20])
def test_request_size_and_concurrency_are_obeyed(tmp_path, remote_reads, name, size):
    url = "far://" + checkpoint.save(tmp_path / name, {"w": np.zeros(6 << 20, np.float32)})
    tffs.configure("far", remote=True, request_size=size, concurrency=1)
    for read in checkpoint.load, checkpoint.verify, lambda url: checkpoint.load(url, dtype="f2"):
        remote_reads.clear()
        read(url)
        sizes, threads = zip(*remote_reads, strict=True)
        assert max(sizes) == size and len(set(threads)) == 1


@pytest.mark.parametrize(
    ("size", "remote", "counts"),
    [(1000, False, range(60, 90)), (1000, True, range(4, 8)), (80_000, False, range(550, 650))],
)
def test_a_gather_of_tiny_results_is_small_unless_requests_are_slow(size, remote, counts):
    settings = {"request_size": 8 << 20, "merge_gap": 1 << 20} if remote else {}
    capabilities = dataclasses.replace(local.plugin.capabilities, remote=remote, **settings)
    sizes = np.full(30_000, size)
    limits = planner.Limits.of(capabilities).for_result(sizes)
    gathers = planner.plan_gathers(np.zeros_like(sizes), sizes.cumsum() - size, sizes, limits)
    assert len(list(gathers)) in counts
