"""`tffs.fsspec`, under fsspec's own abstract tests and under the libraries that use fsspec."""

import contextlib
import importlib
import itertools
import pickle

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.tests import abstract

import tffs
from tests.support.servers import s3
from tffs import errors, gfile


@pytest.fixture(autouse=True)
def restores_fsspec():
    registry = importlib.import_module("fsspec.registry")._registry
    before = dict(registry)
    yield
    registry.clear()
    registry.update(before)


def registered(scheme, **options):
    tffs.fsspec.register(scheme)
    return fsspec.filesystem(scheme, **options)


class Suite(
    abstract.AbstractFixtures,
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
):
    @pytest.fixture
    def fs(self, url):
        return registered(url.partition(":")[0])

    @pytest.fixture
    def fs_path(self, url):
        return url.partition("://")[2]


class TestOnRam(Suite):
    @pytest.fixture
    def url(self, ram_url):
        return ram_url


class TestOnS3(Suite):
    # These cases test fsspec's own matching, and take half a minute on a server.
    test_copy_glob_edge_cases = test_get_glob_edge_cases = test_put_glob_edge_cases = None

    @pytest.fixture
    def url(self, s3_url):
        return s3_url


@pytest.fixture(params=["ram_url", "s3_url"])
def url(request):
    url = request.getfixturevalue(request.param)
    tffs.fsspec.register(url.partition(":")[0])
    return url


def test_pandas_and_pyarrow_write_and_read(url):
    import pandas as pd
    import pyarrow.parquet as pq

    fs, path = fsspec.url_to_fs(url)
    frame = pd.DataFrame({"step": [1, 2, 3], "part": ["a", "b", "a"]})
    frame.to_csv(f"{url}/logs/log.csv.gz", index=False)
    assert gfile.listdir(f"{url}/logs") == ["log.csv.gz"]
    assert pd.read_csv(f"{url}/logs/log.csv.gz").equals(frame)
    frame.to_parquet(f"{path}/table", partition_cols=["part"], filesystem=fs)
    table = pq.read_table(f"{path}/table", filesystem=fs, filters=[("part", "=", "a")])
    assert table["step"].to_pylist() == [1, 3]


def test_a_transaction_publishes_at_its_end_or_not_at_all(url):
    fs, path = fsspec.url_to_fs(f"{url}/last.ckpt")
    fs.pipe(path, b"old")
    with pytest.raises(KeyError), fs.transaction:
        fs.pipe(path, b"torn")
        raise KeyError
    with fs.transaction:
        with fs.open(path, "wb") as file:
            file.write(b"new")
        assert fs.cat(path) == b"old"
    assert fs.cat(path) == b"new"
    assert fs.ls(url, detail=False) == [path]


def test_ranges_moves_and_deletions(url):
    fs, root = fsspec.url_to_fs(url)
    fs.pipe({f"{root}/d/a": b"0123456789", f"{root}/d/e/b": b""})
    ranges = [(2, 4), (-3, None), (None, -8), (8, 99), (5, 2)]
    assert [fs.cat_file(f"{root}/d/a", *one) for one in ranges] == [
        b"23",
        b"789",
        b"01",
        b"89",
        b"",
    ]
    for same in (f"{url}/d/a", f"{root}/d/./a", f"{root}/d"):
        fs.mv(f"{root}/d/a", same)
    fs.mv(f"{root}/d/a", f"{root}/d/c")
    fs.mv(f"{root}/d", f"{root}/f", recursive=True)
    assert fs.find(root) == [f"{root}/f/c", f"{root}/f/e/b"]
    assert [(one["name"], one["size"]) for one in fs.ls(f"{root}/f/c")] == [(f"{root}/f/c", 10)]
    with pytest.raises(OSError):
        fs.rm(f"{root}/f")
    fs.rm(f"{root}/f", recursive=True, maxdepth=1)
    assert fs.find(root) == [f"{root}/f/e/b"]


@pytest.mark.parametrize(
    ("source", "target", "options", "places"),
    [
        ("d", "f", {"recursive": True, "maxdepth": 1}, "f/a d/b/a f/c"),
        ("d/*", "d/", {}, "d/a d/b/a d/c"),
        ("d/*", "d/", {"recursive": True}, "d/a d/b/a d/c"),
        ("d/", "f/", {"recursive": True}, "f/a f/b/a f/c"),
        ("d", "d", {"recursive": True}, "d/a d/b/a d/c"),
        (["d/a", "d/b/a"], ["d/a", "f"], {}, "d/a f d/c"),
        ("d", "d/b/in", {"recursive": True}, None),
        ("d", "f", {}, None),
        (["d"], ["f"], {"recursive": True}, None),
        (["d/a", "d/b/a"], "f/", {}, None),
        (["d/a", "d/b/a"], "d/", {}, None),
        (["d/a", "d/c"], ["d/c", "d/a"], {}, None),
    ],
)
def test_a_move_loses_no_file(url, source, target, options, places):
    fs, root = fsspec.url_to_fs(url)

    def full(path):
        return f"{root}/{path}" if isinstance(path, str) else list(map(full, path))

    def holding(names):
        return dict(zip(full(names.split()), (b"1", b"2", b"3"), strict=True))

    fs.pipe(before := holding("d/a d/b/a d/c"))
    with contextlib.nullcontext() if places else pytest.raises(errors.FailedPreconditionError):
        fs.mv(full(source), full(target), **options)
    assert fs.cat(fs.find(root)) == (holding(places) if places else before)


@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz"])
def test_a_writer_that_fails_leaves_the_old_object(s3_url, name):
    import pandas as pd

    class Unprintable:
        def __str__(self):
            raise KeyError

    fs, url = registered("s3"), f"{s3_url}/{name}"
    fs.pipe(url, b"old")
    with pytest.raises(KeyError):
        pd.DataFrame({"a": [1, 2, Unprintable()]}).to_csv(url, chunksize=1)
    assert fs.cat(url) == b"old"
    for opener, mode in itertools.product((fs.open, fsspec.open), "wa"):
        with pytest.raises(KeyError), opener(url, mode, compression="infer") as file:
            file.write("torn")
            raise KeyError
        assert fs.cat(url) == b"old"


@pytest.mark.parametrize("name", ["a.gz", "a.bz2", "a.xz", "a.zip", "a.zst", "a.txt"])
def test_closing_a_compressed_file_publishes_it(url, name):
    fs, path = fsspec.url_to_fs(f"{url}/{name}")
    for mode, content in ("b", b"bytes"), ("t", "text"):
        with fs.open(path, "w" + mode, compression="infer") as file:
            file.write(content)
        with fs.open(path, "r" + mode, compression="infer") as written:
            assert written.read() == content


def test_what_is_written_while_handling_an_error_is_published(s3_url):
    fs = registered("s3")
    log = fs.open(f"{s3_url}/log", "wb")
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(fs.pipe, f"{s3_url}/last", b"saved")
            raise KeyError
    except KeyError:
        log.write(b"failed")
        log.close()
    assert [fs.cat(f"{s3_url}/{name}") for name in ("last", "log")] == [b"saved", b"failed"]


def test_storage_options_apply_to_one_instance_and_survive_pickling(s3_server, s3_url):
    with s3.pointed_at("http://127.0.0.1:1"):
        fs = registered("s3", endpoint_url=s3_server.endpoint)
        pickle.loads(pickle.dumps(fs)).pipe(f"{s3_url}/a", b"a")
        assert fs.cat(f"{s3_url}/a") == b"a"
        down = registered("s3", retry_seconds=0)
        for call in (down.exists, down.isfile, down.isdir, down.find, down.glob):
            with pytest.raises(errors.UnavailableError):
                call(f"{s3_url}/*")
    with pytest.raises(errors.InvalidArgumentError, match="endpoint_ur"):
        registered("s3", endpoint_ur="x")


def test_a_scheme_that_fsspec_serves_does_not_recurse():
    registered("memory").pipe("memory://through/a", b"a")
    assert MemoryFileSystem().cat("/through/a") == b"a"
    try:
        tffs.unregister_filesystem("memory")  # tffs looks in fsspec's registry again.
        assert registered("memory").cat("memory://through/a") == b"a"
        tffs.register_filesystem("memory", fsspec.filesystem("memory"), replace=True)
        assert gfile.listdir("memory://through") == ["a"]
    finally:
        tffs.unregister_filesystem("memory")
        MemoryFileSystem().rm("/through", recursive=True)


def test_an_unknown_scheme_is_refused_and_local_files_are_left_alone():
    with pytest.raises(errors.UnimplementedError, match="no plugin serves nowhere://"):
        tffs.fsspec.register("nowhere")
    assert type(registered("file")).__name__ == "LocalFileSystem"
