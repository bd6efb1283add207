"""`copy` and `edit` within one store: the data stays there, and the result is right."""

import numpy as np
import pytest

from tests.checkpoint.writing.test_incremental import (
    assert_holds,
    assert_tensorflow_reads,
    model,
    size_of,
)
from tests.support.servers.proxy import error_reply, once
from tffs import checkpoint, errors


def moved(proxy):
    return sum(request.sent + request.received for request in proxy.requests)


def is_copy(request):
    names = ("x-amz-copy-source", "x-ms-copy-source")
    return any(name in request.headers for name in names) or "/rewriteTo/" in request.target


@pytest.mark.parametrize("shard_size", [None, 4 << 20])
def test_a_copy_moves_a_hundredth_through_the_client(store, shard_size):
    tensors, other = model(), store.server.new_bucket()
    source = checkpoint.save(f"{store.url}/a", tensors, max_shard_size=shard_size)
    store.proxy.requests.clear()
    checkpoint.copy(source, f"{other}/b")
    assert moved(store.proxy) < 0.01 * size_of(tensors)
    checkpoint.delete_checkpoint(source)
    assert_holds(f"{other}/b", tensors)


def test_a_copy_of_an_export_stays_in_the_store_too(store):
    tensors = {"w": np.arange(5 << 20)}
    source = checkpoint.save(f"{store.url}/a.safetensors", tensors)
    store.proxy.requests.clear()
    checkpoint.copy(source, f"{store.url}/b.safetensors")
    assert moved(store.proxy) < 0.01 * size_of(tensors)
    assert_holds(f"{store.url}/b.safetensors", tensors)


@pytest.mark.parametrize("changed", ["a", "b"])
def test_a_copy_holds_to_its_conditions(store, changed):
    """Just before the store copies, the source is replaced, or a rival takes the new name."""
    source, victim = f"{store.url}/a", f"{store.url}/{changed}.data-00000-of-00001"
    checkpoint.save(source, model(1))

    def interfere(request):
        if is_copy(request):
            store.server.put(victim, bytes(4 << 20))

    store.proxy.fault_for = interfere
    with pytest.raises(errors.ReplacedError if changed == "a" else errors.ConflictError):
        checkpoint.copy(source, f"{store.url}/b")
    assert store.server.get(victim) == bytes(4 << 20)
    assert "b.index" not in store.fs.children(store.url)


def test_a_copy_survives_a_lost_reply(store):
    tensors = model(1)
    source = checkpoint.save(f"{store.url}/a", tensors)
    store.proxy.fault_for = once("lost reply", is_copy)
    assert_holds(checkpoint.copy(source, f"{store.url}/b").path, tensors)


def test_a_source_that_is_cut_short_is_refused(s3_server, s3_url):
    source, data = checkpoint.save(f"{s3_url}/a", model(2)), f"{s3_url}/a.data-00000-of-00001"
    s3_server.put(data, s3_server.get(data)[:-1])
    with pytest.raises(errors.DataLossError):
        checkpoint.copy(source, f"{s3_url}/b")
    with pytest.raises(errors.DataLossError):
        checkpoint.edit(source, f"{s3_url}/b", rename={"kernel": "w"})


@pytest.mark.parametrize(
    ("suffix", "data_suffix"), [("", ".data-00000-of-00001"), (".safetensors", "")]
)
def test_a_damaged_source_never_replaces_a_checkpoint(s3_server, s3_url, suffix, data_suffix):
    source = checkpoint.save(f"{s3_url}/a{suffix}", {"w": np.arange(1 << 20)})
    kept = {"w": np.ones(3)}
    target = checkpoint.save(f"{s3_url}/b{suffix}", kept)
    data = bytearray(s3_server.get(source + data_suffix))
    data[len(data) // 2] ^= 1
    s3_server.put(source + data_suffix, bytes(data))
    with pytest.raises(errors.DataLossError):
        checkpoint.copy(source, target, overwrite=True)
    with pytest.raises(errors.DataLossError):
        checkpoint.edit(source, target, rename={"w": "v"}, overwrite=True)
    assert_holds(target, kept)


def test_a_store_that_will_not_copy_gets_the_bytes(store):
    tensors, denied = model(2), error_reply(403, "AccessDenied")
    source = checkpoint.save(f"{store.url}/a", tensors)
    store.proxy.fault_for = lambda request: denied if is_copy(request) else None
    assert_holds(checkpoint.copy(source, f"{store.url}/b").path, tensors)
    checkpoint.edit(source, f"{store.url}/c", rename={"kernel": "w"})
    assert_holds(f"{store.url}/c", {k.replace("kernel", "w"): v for k, v in tensors.items()})


@pytest.mark.parametrize("shard_size", [None, 2 << 20])
def test_a_renaming_leaves_the_data_in_the_store(tf, store, shard_size):
    tensors = model()
    source = checkpoint.save(f"{store.url}/a", tensors, max_shard_size=shard_size)
    store.proxy.requests.clear()
    checkpoint.edit(source, source, rename={"kernel": "w"}, overwrite=True)
    assert moved(store.proxy) < 0.01 * size_of(tensors)
    renamed = {name.replace("kernel", "w"): value for name, value in tensors.items()}
    assert_holds(source, renamed)
    assert_tensorflow_reads(tf, source, renamed)


@pytest.mark.parametrize("change", [{"rename": {"kernel": "w"}}, {"drop": "^1/"}])
def test_an_edit_reports_the_bytes_that_stay_in_the_store(s3_url, change):
    source, reports = checkpoint.save(f"{s3_url}/a", model(3)), []
    edited = checkpoint.edit(source, f"{s3_url}/b", **change, progress=lambda *r: reports.append(r))
    size = edited.written.nbytes
    assert reports == sorted(reports) and reports[-1] == (size, size)
    assert {total for _, total in reports} == {size}


def test_a_renamed_tree(store):
    tensors = model()
    source = checkpoint.save(
        f"{store.url}/a", {"old": {"w": tensors["0/kernel"], "v": tensors["1/kernel"]}}
    )
    store.proxy.requests.clear()
    checkpoint.edit(source, f"{store.url}/b", rename={"old": "new"})
    assert moved(store.proxy) < 200_000  # Opening a file on S3 brings its first 128 KiB.
    assert np.array_equal(checkpoint.load_tree(f"{store.url}/b")["new"]["v"], tensors["1/kernel"])


def test_a_selection_has_no_byte_of_what_it_drops(tf, store):
    tensors = model(8)
    source = checkpoint.save(f"{store.url}/a", tensors)
    store.proxy.requests.clear()
    checkpoint.edit(source, f"{store.url}/new/b", drop=["^[25]/", "note"])
    kept = {name: tensors[name] for name in tensors if name[0] not in "25n"}
    assert store.scheme != "s3" or moved(store.proxy) < 0.01 * size_of(tensors)
    assert_holds(f"{store.url}/new/b", kept)
    assert_tensorflow_reads(tf, f"{store.url}/new/b", kept)
    names = store.fs.children(f"{store.url}/new")
    stored = b"".join(store.server.get(f"{store.url}/new/{name}") for name in names)
    for name in ("2/kernel", "2/adapter", "5/kernel", "5/adapter"):
        data = tensors[name].tobytes()
        assert data[:16] not in stored and data[-16:] not in stored
