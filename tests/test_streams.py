import contextlib
import csv
import gc
import gzip
import io
import json
import os
import pickle
import random
import tarfile
import zipfile

import numpy as np
import pytest

import tffs
from tests.support import plugins
from tffs import errors, gfile


@pytest.fixture(params=["local", "ram", "short reads", "deferring", "s3"])
def url(request, mount):
    if request.param in ("ram", "s3"):
        return request.getfixturevalue(f"{request.param}_url") + "/file"
    root = mount("basic", most=1021) if request.param == "short reads" else mount(request.param)
    return f"{root}/file"


@pytest.fixture(params=["deferring", "s3"])
def whole_url(request, mount):
    """A file that holds "old", where files appear whole."""
    root = request.getfixturevalue("s3_url") if request.param == "s3" else mount("deferring")
    put(f"{root}/file", b"old")
    return f"{root}/file"


def put(url, data):
    with tffs.open(url, "wb") as file:
        file.write(data)


def get(url):
    with tffs.open(url, "rb") as file:
        return file.read()


def test_the_objects_are_pythons(url):
    for mode, kind in [
        ("w", io.TextIOWrapper),
        ("wb", io.BufferedWriter),
        ("rt", io.TextIOWrapper),
        ("rb", io.BufferedReader),
    ]:
        with tffs.open(url, mode) as file:
            assert isinstance(file, kind)
            assert (file.name, file.mode, file.readable()) == (url, mode, "r" in mode)
        assert file.closed
        with pytest.raises(ValueError):
            file.write(b"x" if "b" in mode else "x") if "w" in mode else file.read()


def test_numpy(url):
    array = np.arange(700_000, dtype=np.float32).reshape(700, -1)
    with tffs.open(url, "wb") as file:
        np.save(file, array)
    with tffs.open(url, "rb") as file:
        np.testing.assert_array_equal(np.load(file), array)
    with tffs.open(url, "wb") as file:
        np.savez(file, a=array, b=array.T)
    with tffs.open(url, "rb") as file, np.load(file) as archive:
        np.testing.assert_array_equal(archive["b"], array.T)


def test_pickle(url):
    values = [{"a": b"x" * 200_000}, np.asfortranarray(np.arange(90_000.0).reshape(300, -1))]
    with tffs.open(url, "wb") as file:
        for value in values:
            pickle.dump(value, file, protocol=5)
    with tffs.open(url, "rb") as file:
        np.testing.assert_equal([pickle.load(file), pickle.load(file)], values)


def test_json_and_csv(url):
    with tffs.open(url, "w") as file:
        json.dump({"模": 1}, file, ensure_ascii=False)
    assert get(url) == '{"模": 1}'.encode()
    with tffs.open(url) as file:
        assert json.load(file) == {"模": 1}
    with tffs.open(url, "w", "utf-16", newline="") as file:
        csv.writer(file).writerow(["a\r\nb", "é"])
    with tffs.open(url, encoding="utf-16", newline="") as file:
        assert list(csv.reader(file)) == [["a\r\nb", "é"]]


def test_archives(url):
    with tffs.open(url, "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", "one" * 50_000)
        archive.writestr("b", "two")
    with tffs.open(url, "rb") as file, zipfile.ZipFile(file) as archive:
        assert (archive.testzip(), archive.read("b")) == (None, b"two")
    with tffs.open(url, "wb") as file, tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("empty"))
    with tffs.open(url, "rb") as file, tarfile.open(fileobj=file) as archive:
        assert archive.getnames() == ["empty"]
    with tffs.open(url, "wb") as file, gzip.open(file, "wt") as text:
        text.write("line")
    assert gzip.decompress(get(url)) == b"line"
    put(url, b"tiny")
    with tffs.open(url, "rb") as file, pytest.raises(zipfile.BadZipFile):
        zipfile.ZipFile(file)


def test_random_reads_match_a_file_in_memory(url):
    draw = random.Random(0)
    model = io.BytesIO(draw.randbytes(2_500_000))
    put(url, model.getvalue())
    with tffs.open(url, "rb") as file:
        for _ in range(200):
            method, *arguments = draw.choice(
                [
                    ("read", draw.choice([0, 1, 5000, 100_000, 1_500_000, -1])),
                    ("readline",),
                    ("tell",),
                    ("seek", draw.randrange(2_600_000)),
                    ("seek", draw.randrange(1000), 1),
                    ("seek", -draw.randrange(100_000), 2),
                ]
            )
            same = getattr(file, method)(*arguments) == getattr(model, method)(*arguments)
            assert same, (method, arguments)


def test_a_missing_file_fails_at_open(url):
    with pytest.raises(errors.NotFoundError) as caught:
        tffs.open(url)
    assert caught.value.path == url


def test_a_file_that_is_replaced_as_it_opens_is_read_whole(mount, tmp_path):
    class Racing(plugins.DeferringDisk):
        def new_random_access_file(self, path):
            (tmp_path / "file").write_text("the old content")
            reader = super().new_random_access_file(path)
            os.unlink(path)
            (tmp_path / "file").write_text("new")
            return reader

    url = f"{mount(plugins.disk_plugin(Racing, atomic_write=True))}/file"
    gfile.copy(url, tmp_path / "copy")
    assert get(url) == get(tmp_path / "copy") == b"the old content"


def test_exclusive_creation(url):
    with tffs.open(url, "x") as file:
        file.write("first")
    with pytest.raises(FileExistsError):
        tffs.open(url, "x")
    assert get(url) == b"first"


@pytest.mark.parametrize(
    "options",
    [{"mode": mode} for mode in ("", "rw", "wbt", "wbb", "w++", "wU", "b")]
    + [{"mode": "wb", "encoding": "utf-8"}, {"mode": "w", "newline": "x"}]
    + [{"mode": "w", "encoding": "no-such-encoding"}],
)
def test_bad_arguments_truncate_nothing(tmp_path, options):
    put(tmp_path / "file", b"old")
    with pytest.raises((ValueError, LookupError)):
        tffs.open(tmp_path / "file", **options)
    assert get(tmp_path / "file") == b"old"


def test_appending_and_flushing(ram_url):
    put(f"{ram_url}/log", b"one ")
    with pytest.raises(KeyError), tffs.open(f"{ram_url}/log", "a") as file:
        assert file.tell() == 4
        file.write("two ")
        file.flush()
        assert get(f"{ram_url}/log") == b"one two "
        file.write("three")
        raise KeyError
    assert get(f"{ram_url}/log") == b"one two three"


def test_only_local_files_are_updated_in_place(tmp_path, ram_url):
    put(tmp_path / "file", b"abc")
    with tffs.open(tmp_path / "file", "r+b") as file:
        file.write(b"X")
        assert os.fstat(file.fileno()).st_size == 3
    assert get(tmp_path / "file") == b"Xbc"
    put(f"{ram_url}/file", b"abc")
    with pytest.raises(errors.UnimplementedError):
        tffs.open(f"{ram_url}/file", "w+b")
    assert get(f"{ram_url}/file") == b"abc"


@pytest.mark.parametrize(
    ("mode", "data"), [("w", "x"), ("wb", b"x" * 200_000)], ids=["text", "bytes"]
)
@pytest.mark.parametrize("exception", [KeyError, KeyboardInterrupt])
def test_an_exception_publishes_nothing(whole_url, mode, data, exception):
    with pytest.raises(exception), tffs.open(whole_url, mode) as file:
        file.write(data)
        file.flush()
        raise exception
    assert file.closed
    file.close()
    assert get(whole_url) == b"old"


@pytest.mark.parametrize("in_cycle", [False, True])
def test_a_dropped_file_publishes_nothing_and_says_so(whole_url, in_cycle):
    file = tffs.open(whole_url, "w")
    file.write("half")
    file.itself = file if in_cycle else None
    with pytest.warns(RuntimeWarning, match="never closed") as caught:
        del file
        gc.collect()
    assert sum("never closed" in str(warning.message) for warning in caught) == 1
    assert get(whole_url) == b"old"


def test_a_dropped_file_on_a_disk_keeps_what_it_got(mount):
    url = f"{mount('basic')}/file"
    file = tffs.open(url, "w")
    file.write("all")
    file.itself = file
    del file
    gc.collect()
    assert get(url) == b"all"


@pytest.mark.parametrize("opener", [tffs.open, gfile.GFile])
@pytest.mark.parametrize("size", [1, 20_000])
def test_a_file_with_a_lost_write_is_never_published(mount, opener, size):
    url = f"{mount('deferring')}/file"
    put(url, b"old")
    file = opener(url, "wb")
    with contextlib.suppress(errors.UnavailableError):
        file.write(b"refuse me" * size)
    file.write(b"more")
    with pytest.raises(errors.UnavailableError):
        file.close()
    assert get(url) == b"old"


def test_a_writable_file_repeats_its_failure_and_stays_unpublished(mount):
    url = f"{mount('deferring')}/file"
    put(url, b"old")
    file = tffs.registry.filesystem_for(url).new_writable_file(url)
    for call in (lambda: file.append(b"refuse me"), lambda: file.append(b"more"), file.close):
        with pytest.raises(errors.UnavailableError):
            call()
    assert file.closed and get(url) == b"old"
