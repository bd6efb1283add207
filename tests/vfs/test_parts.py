"""Uploads in parts."""

import random
import time
from functools import partial

import numpy as np
import pytest

from tffs import errors
from tffs.runtime import memory, parallel
from tffs.vfs.parts import PartWriter


class RecordingUpload:
    def __init__(self, concurrency=3, failing_part=None):
        self.concurrency, self.failing_part = concurrency, failing_part
        self.parts, self.events, self.in_flight, self.peak = [], [], set(), 0

    def part_size(self, number):
        return 4096 * (1 + number % 2)

    def write_part(self, number, offset, data, last):
        self.in_flight.add(number)
        self.peak = max(self.peak, len(self.in_flight))
        time.sleep(0.002 * (number % 3))  # A buffer that is reused too early shows after this.
        aligned = not data or np.frombuffer(data, np.uint8).ctypes.data % 4096 == 0
        self.parts.append((number, offset, bytes(data), last, aligned))
        self.in_flight.remove(number)
        if number == self.failing_part:
            raise ConnectionError("the link dropped")

    def complete(self):
        self.events.append(("complete", len(self.in_flight)))

    def abort(self):
        self.events.append(("abort", len(self.in_flight)))


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize("size", [0, 1, 4096, 4097, 12_288, 100_000])
def test_parts_tile_the_file(concurrency, size):
    data, upload = random.Random(0).randbytes(size), RecordingUpload(concurrency)
    with PartWriter(upload, "u") as writer:
        for start in range(0, size, 5003):
            writer.write(data[start : start + 5003])
        assert writer.tell() == size
    in_order, end = sorted(upload.parts), 0
    for expected_number, (number, offset, piece, last, aligned) in enumerate(in_order):
        assert (number, offset, aligned) == (expected_number, end, True)
        assert last == (number == len(in_order) - 1)
        assert last or len(piece) == upload.part_size(number)
        end += len(piece)
    assert b"".join(part[2] for part in in_order) == data
    assert upload.peak <= concurrency
    assert concurrency > 1 or upload.parts == in_order
    assert upload.events == [("complete", 0)]


def test_the_memory_budget_limits_parts_in_flight(monkeypatch):
    monkeypatch.setattr(memory, "UPLOAD_BUDGET", 3 * 4096)
    upload = RecordingUpload(concurrency=50)
    with PartWriter(upload, "u") as writer:
        writer.write(bytes(200_000))
    assert upload.peak <= 3


def test_only_a_committed_file_leaves_its_buffers_to_the_next():
    def first_buffer_of_a_file(end):
        writer = PartWriter(RecordingUpload(), "u")
        mapping = writer.reserve(1).obj
        end(writer)
        writer.abort()
        return mapping

    kept = first_buffer_of_a_file(PartWriter.commit)
    assert first_buffer_of_a_file(PartWriter.abort) is kept
    assert first_buffer_of_a_file(PartWriter.commit) is not kept


def test_files_that_are_written_at_once_never_share_a_buffer():
    def write(seed):
        data, upload = random.Random(seed).randbytes(30_000), RecordingUpload()
        with PartWriter(upload, "u") as writer:
            writer.write(data)
        assert b"".join(part[2] for part in sorted(upload.parts)) == data

    parallel.run([partial(write, seed) for seed in range(100)], 8)


@pytest.mark.parametrize("failing_part", range(7))
def test_a_failed_part_aborts_after_the_others_end(failing_part):
    upload = RecordingUpload(failing_part=failing_part)
    with pytest.raises(errors.UnavailableError, match=r"^u: "), PartWriter(upload, "u") as writer:
        writer.write(bytes(40_000))
    assert upload.events == [("abort", 0)]


def test_an_aborted_upload_cannot_go_on():
    upload = RecordingUpload()
    with pytest.raises(KeyError), PartWriter(upload, "u") as writer:
        writer.write(bytes(20_000))
        raise KeyError
    with pytest.raises(errors.FailedPreconditionError):
        writer.commit()
    with pytest.raises(errors.FailedPreconditionError):
        writer.write(b"more")
    assert upload.events == [("abort", 0)]


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize(("head", "size"), [(10, 20), (4096, 4096), (5000, 6000), (5000, 60_000)])
def test_a_held_head_is_filled_in_last(concurrency, head, size):
    data, upload = random.Random(0).randbytes(size), RecordingUpload(concurrency)
    with PartWriter(upload, "u") as writer:
        writer.hold_head(head)
        writer.write(data[head:])
        writer.fill_head(data[:head])
    assert b"".join(part[2] for part in sorted(upload.parts)) == data
    assert concurrency > 1 or upload.parts == sorted(upload.parts)


def test_the_users_concurrency_limits_parts_in_flight():
    upload = RecordingUpload(concurrency=8)
    with PartWriter(upload, "u", max_in_flight=1) as writer:
        writer.write(bytes(100_000))
    assert upload.peak == 1
