"""Where gfile is safer than TensorFlow's, and what it does on other schemes."""

import os
import resource
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support import plugins
from tffs import errors, gfile
from tffs.gfile import GFile
from tffs.ops import Plugin
from tffs.registry import filesystem_for

KINDS = ["local", "basic", "naive", "renaming", "deferring"]


@pytest.fixture
def original(tmp_path):
    (tmp_path / "dir").mkdir()
    (tmp_path / "dir/file").write_bytes(b"precious")
    (tmp_path / "dir/symbolic").symlink_to("file")
    (tmp_path / "dir/hard").hardlink_to(tmp_path / "dir/file")
    (tmp_path / "alias").symlink_to("dir")
    return tmp_path / "dir/file"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "name", ["dir/file", "dir/../dir/file", "dir/symbolic", "dir/hard", "alias/file"]
)
@pytest.mark.parametrize("across_schemes", [False, True])
def test_copying_a_file_onto_itself_keeps_it(mount, original, kind, name, across_schemes):
    root = mount(kind)
    source_root = mount("basic") if across_schemes else root
    gfile.copy(f"{source_root}/dir/file", f"{root}/{name}", overwrite=True)
    assert original.read_bytes() == GFile(f"{root}/{name}", "rb").read() == b"precious"
    assert sorted(os.listdir(original.parent)) == ["file", "hard", "symbolic"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["dir/file", "alias/file", "dir/hard"])
def test_renaming_a_file_onto_itself_keeps_it(mount, original, kind, name):
    root = mount(kind)
    gfile.rename(f"{root}/dir/file", f"{root}/{name}", overwrite=True)
    assert GFile(f"{root}/{name}", "rb").read() == b"precious"
    assert set(os.listdir(original.parent)) <= {"file", "hard", "symbolic"}


class FailingReader(plugins.Reader):
    def read(self, offset, buffer):
        if offset >= 9 << 20:
            raise ConnectionError("the link dropped")
        return super().read(offset, buffer)


class FailingDisk(plugins.BasicDisk):
    def new_random_access_file(self, path):
        return FailingReader(path, None)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("target", ["dir/file", "dir/new"])
def test_a_failed_copy_changes_nothing(mount, tmp_path, original, kind, target):
    (tmp_path / "large").write_bytes(bytes(10 << 20))
    failing = Plugin.from_classes(FailingDisk, FailingReader, plugins.Writer)
    with pytest.raises(errors.UnavailableError, match="large"):
        gfile.copy(f"{mount(failing)}/large", f"{mount(kind)}/{target}", overwrite=True)
    assert original.read_bytes() == b"precious"
    assert sorted(os.listdir(original.parent)) == ["file", "hard", "symbolic"]


def test_a_local_copy_that_runs_out_of_room_changes_nothing(tmp_path, original):
    (tmp_path / "large").write_bytes(bytes(2 << 20))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(errors.ResourceExhaustedError):
            gfile.copy(tmp_path / "large", original, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert original.read_bytes() == b"precious"
    assert sorted(os.listdir(original.parent)) == ["file", "hard", "symbolic"]


def test_copying_a_directory_keeps_the_target(tmp_path, original):
    with pytest.raises(errors.FailedPreconditionError):
        gfile.copy(tmp_path, original, overwrite=True)
    assert original.read_bytes() == b"precious"


@pytest.mark.parametrize("function", [gfile.copy, gfile.rename])
def test_a_bad_target_is_named(tmp_path, original, function):
    with pytest.raises(errors.NotFoundError, match="no-such-directory"):
        function(original, tmp_path / "no-such-directory/file")


def test_copy_keeps_modes_and_links(tmp_path, original, ram_url):
    original.chmod(0o600)
    gfile.copy(original, tmp_path / "new")
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o600
    for source in (f"{ram_url}/a", f"{tmp_path}/a"):
        GFile(source, "w").write(source)
        gfile.copy(source, tmp_path / "dir/symbolic", overwrite=True)
        assert original.read_text() == source
        assert stat.S_IMODE(original.stat().st_mode) == 0o600


def test_copy_writes_into_a_pipe_and_leaves_it_there(tmp_path, original):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=gfile.copy, args=(original, tmp_path / "pipe", True))
    writer.start()
    assert GFile(tmp_path / "pipe", "rb").read() == b"precious"
    writer.join()
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("source", ["/proc/version", "/sys/devices/system/cpu/online", "/dev/null"])
def test_a_file_with_a_nominal_size_is_copied_whole(tmp_path, ram_url, source):
    if not os.path.exists(source):
        pytest.skip(f"needs {source}")
    for target in (f"{tmp_path}/copy", f"{ram_url}/copy"):
        gfile.copy(source, target)
        assert GFile(target, "rb").read() == Path(source).read_bytes()


def copy_exclusively(source, target):
    """As `tffs fs cp` does."""
    filesystem_for(target).copy_from(filesystem_for(source), source, target, overwrite=False)


@pytest.mark.parametrize("copy", [gfile.copy, copy_exclusively])
def test_a_pipe_is_copied_to_its_end_and_stays_private(tmp_path, ram_url, copy):
    data, pipe = os.urandom((5 << 20) + 1), tmp_path / "pipe"
    os.mkfifo(pipe, 0o600)
    for target in (f"{tmp_path}/copy", f"{ram_url}/copy"):
        writer = threading.Thread(target=pipe.write_bytes, args=(data,), daemon=True)
        writer.start()
        copy(str(pipe), target)
        writer.join()
        assert memoryview(GFile(target, "rb").read()) == data
    assert stat.S_IMODE((tmp_path / "copy").stat().st_mode) == 0o600


@pytest.mark.parametrize("remote", [False, True])
def test_a_large_copy_between_schemes(mount, tmp_path, remote):
    data = os.urandom((9 << 20) + 5)
    (tmp_path / "a").write_bytes(data)
    gfile.copy(f"{mount('basic', remote=remote, most=70_000)}/a", tmp_path / "b")
    assert memoryview((tmp_path / "b").read_bytes()) == data


@pytest.fixture
def linked_tree(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/keep").write_text("keep")
    (tmp_path / "tree/sub").mkdir(parents=True)
    (tmp_path / "tree/sub/file").touch()
    (tmp_path / "tree/out").symlink_to("../outside")
    (tmp_path / "tree/sub/loop").symlink_to("..")
    (tmp_path / "tree/dangling").symlink_to("nowhere")


@pytest.mark.parametrize("kind", ["local", "basic"])
@pytest.mark.parametrize("name", ["tree", "tree/", "tree/out", "tree/out/"])
def test_rmtree_follows_no_link(mount, tmp_path, linked_tree, kind, name):
    gfile.rmtree(f"{mount(kind)}/{name}")
    assert not os.path.lexists(tmp_path / name)
    assert (tmp_path / "outside/keep").read_text() == "keep"


@pytest.mark.parametrize("topdown", [True, False])
def test_walk_enters_no_link(tmp_path, linked_tree, topdown):
    steps = gfile.walk(tmp_path / "tree", topdown)
    assert {top: (sorted(directories), files) for top, directories, files in steps} == {
        f"{tmp_path}/tree": (["out", "sub"], ["dangling"]),
        f"{tmp_path}/tree/sub": (["loop"], ["file"]),
    }


def test_walk_reports_a_missing_top(tmp_path):
    failures = []
    assert list(gfile.walk(tmp_path / "missing", onerror=failures.append)) == []
    assert [type(failure) for failure in failures] == [errors.NotFoundError]


def test_rmtree_refuses_a_bare_scheme():
    with pytest.raises(errors.InvalidArgumentError):
        gfile.rmtree("ram://")


@pytest.mark.parametrize("path", [".", "./", "dir/..", "dir/.", "dir/../"])
def test_rmtree_refuses_dots(original, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.InvalidArgumentError, match="own name"):
        gfile.rmtree(path)
    assert original.exists()


def test_an_empty_path_is_not_deleted_as_the_working_directory(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.InvalidArgumentError):
        filesystem_for("").delete_recursively("")
    assert original.exists()


@pytest.mark.parametrize("path", ["", "/", "//", "a/..", "localhost"])
def test_rmtree_refuses_a_root(path):
    deleted = []

    class Spy:
        def translate_name(self, url):
            return filesystem_for("/").translate_name(url)

        def delete_recursively(self, path):
            deleted.append(path)

    with plugins.registered(Plugin.from_classes(Spy)) as root:
        with pytest.raises(errors.InvalidArgumentError, match="own name"):
            gfile.rmtree(root + path)
        gfile.rmtree(root + "named")
    assert deleted == ["named"]


@pytest.mark.parametrize("kind", ["local", "basic"])
def test_a_circular_link_hides_no_neighbour(mount, tmp_path, kind):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    root = mount(kind)
    assert gfile.glob(f"{root}/*") == [f"{root}/file", f"{root}/loop"]
    assert [sorted(files) for _, _, files in gfile.walk(root)] == [["file", "loop"]]


def test_a_link_is_not_renamed_over_its_own_file(original):
    link, other = original.with_name("symbolic"), original.with_name("other")
    with pytest.raises(errors.FailedPreconditionError, match="link to the target"):
        gfile.rename(link, original, overwrite=True)
    other.symlink_to("file")
    gfile.rename(other, link, overwrite=True)
    assert original.read_bytes() == link.read_bytes() == b"precious"


def test_another_scheme_is_copied_into_a_pipe(ram_url, tmp_path):
    data, received = os.urandom(9 << 20), []
    GFile(f"{ram_url}/file", "wb").write(data)
    os.mkfifo(tmp_path / "pipe")
    reader = threading.Thread(target=lambda: received.append((tmp_path / "pipe").read_bytes()))
    reader.start()
    gfile.copy(f"{ram_url}/file", tmp_path / "pipe", overwrite=True)
    reader.join()
    assert received == [data]


def test_a_url_that_pathlib_shortened_is_no_local_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.InvalidArgumentError, match="pathlib") as caught:
        gfile.makedirs(Path("ram://me:secret@host/run"))
    assert "secret" not in str(caught.value)
    assert os.listdir() == []
    for local in ("./ram:/a", "unknown:/a"):
        gfile.makedirs(local)
    assert sorted(os.listdir()) == ["ram:", "unknown:"]


def test_rename_takes_both_spellings_of_a_local_path(tmp_path, original):
    gfile.rename(original, f"file://{tmp_path}/moved")
    assert (tmp_path / "moved").read_bytes() == b"precious"


def test_the_default_rename_moves_directories(mount, tmp_path):
    root = mount("basic")
    gfile.makedirs(f"{root}/a/empty")
    gfile.makedirs(f"{root}/full/x")
    GFile(f"{root}/a/file", "w").write("data")
    for target, error in [
        ("a/b", errors.InvalidArgumentError),
        ("full", errors.FailedPreconditionError),
    ]:
        with pytest.raises(error):
            gfile.rename(f"{root}/a", f"{root}/{target}", overwrite=True)
    gfile.rename(f"{root}/a", f"{root}/b")
    assert not gfile.exists(f"{root}/a")
    assert gfile.isdir(f"{root}/b/empty")
    assert (tmp_path / "b/file").read_text() == "data"


def test_the_default_rename_deletes_nothing_beyond_a_link(mount, tmp_path, original):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/link").symlink_to(original.parent)
    root = mount("basic")
    gfile.rename(f"{root}/a", f"{root}/b")
    assert not (tmp_path / "a").exists()
    assert original.read_bytes() == (tmp_path / "b/link/file").read_bytes() == b"precious"


def test_a_read_only_plugin_refuses_an_upload_at_once(mount, original):
    class ReadOnly(plugins.LeastDisk):
        new_writable_file = None

    url = f"{mount(plugins.disk_plugin(ReadOnly))}/dir/file"
    with pytest.raises(errors.UnimplementedError):
        filesystem_for(url).new_upload(url)


def test_the_default_rename_keeps_a_file_that_arrives_meanwhile(mount, tmp_path):
    class Busy(plugins.NaiveDisk):
        def copy_file(self, source, target):
            super().copy_file(source, target)
            (tmp_path / "a/late").write_text("late")

    (tmp_path / "a").mkdir()
    (tmp_path / "a/early").touch()
    root = mount(plugins.disk_plugin(Busy))
    with pytest.raises(errors.AbortedError):
        gfile.rename(f"{root}/a", f"{root}/b")
    assert sorted(os.listdir(tmp_path / "a")) == ["early", "late"]


def test_the_default_rmtree_goes_on_after_a_failure(mount, tmp_path):
    class Guarded(plugins.BasicDisk):
        def delete_file(self, path):
            if path.endswith("locked"):
                raise PermissionError("locked")
            super().delete_file(path)

    (tmp_path / "d/sub").mkdir(parents=True)
    for name in ("a", "locked", "z", "sub/b"):
        (tmp_path / "d" / name).touch()
    with pytest.raises(errors.PermissionDeniedError, match="d/locked"):
        gfile.rmtree(f"{mount(plugins.disk_plugin(Guarded))}/d")
    assert os.listdir(tmp_path / "d") == ["locked"]


@pytest.mark.parametrize("function", ["exists", "isdir", "listdir", "glob", "walk"])
@pytest.mark.parametrize("name", ["a", "a*"])
def test_an_outage_is_not_a_missing_path(mount, function, name):
    class Down(plugins.BasicDisk):
        def stat(self, path):
            raise ConnectionError("no route")

        get_children = stat

    with pytest.raises(errors.UnavailableError):
        list(getattr(gfile, function)(f"{mount(plugins.disk_plugin(Down))}/{name}") or ())


def test_an_overlong_name_does_not_exist():
    assert not gfile.exists("x" * 5000)


def test_a_pattern_of_many_stars_ends(tmp_path):
    (tmp_path / ("a" * 200)).touch()
    assert gfile.glob(tmp_path / ("*a" * 30 + "b")) == []
    assert gfile.glob(tmp_path / ("*a" * 30)) == [f"{tmp_path}/{'a' * 200}"]


@pytest.fixture(params=["local", "basic", "deferring"])
def url(request, mount, tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return f"{mount(request.param)}/file"


def test_lines_keep_carriage_returns(url):
    GFile(url, "wb").write(b"a\rb\r\nc\r")
    for use in (list, GFile.readlines):
        assert use(GFile(url, "rb")) == [b"a\rb\r\n", b"c\r"]
        assert use(GFile(url)) == ["a\rb\n", "c\r"]


def test_text_reads_end_on_whole_characters(url):
    GFile(url, "w").write("a模é😀")
    file = GFile(url)
    assert [(file.read(2), file.tell()) for _ in range(4)] == [
        ("a模", 4),
        ("é", 6),
        ("😀", 10),
        ("", 10),
    ]
    GFile(url, "wb").write("模".encode()[:2])
    with pytest.raises(UnicodeDecodeError):
        GFile(url).read(1)


def test_a_huge_read_allocates_only_the_file(url):
    assert GFile(url).read(1 << 50) == GFile(url).read(None) == "old"


def test_no_write_loses_old_content_by_surprise(url):
    with pytest.raises(errors.UnimplementedError), GFile(url, "r+") as file:
        file.write("x")
    with pytest.raises(TypeError), GFile(url, "w") as file:
        file.write(1)
    assert GFile(url).read() == "old"
    with GFile(url, "w") as file:
        file.write(memoryview(b"new"))
    with pytest.raises(errors.FailedPreconditionError):
        file.write("again")
    file.close()
    assert GFile(url).read() == "new"


def test_writing_nothing_leaves_an_empty_file(url):
    GFile(url, "w").close()
    assert gfile.stat(url).length == 0


def test_reading_while_writing(ram_url, tmp_path):
    for url in (f"{ram_url}/file", tmp_path / "file"):
        with GFile(url, "w+") as file:
            file.write("one")
            assert file.read() == "one"
            file.write("two")
            file.seek(-2, 2)
            assert file.read() == "wo"
            file.seek(1)
            with pytest.raises(errors.UnimplementedError):
                file.write("would land at the end")
        assert GFile(url).read() == "onetwo"


def test_an_unpublished_file_is_not_read(mount, tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(errors.UnimplementedError), GFile(f"{mount('deferring')}/file", "w+") as f:
        f.write("new")
        f.read()
    assert (tmp_path / "file").read_text() == "old"


def test_an_exception_publishes_nothing(mount, tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyError), GFile(f"{mount('deferring')}/file", "w") as file:
        file.write("half" * 100_000)
        raise KeyError
    del file
    assert (tmp_path / "file").read_text() == "old"


def test_an_unclosed_file_is_published_in_a_cycle_and_at_exit(tmp_path):
    script = """if True:
        import gc, sys, tffs
        from tests.support.plugins import PLUGINS
        kept = []
        for kind in ("file", "basic", "deferring"):
            if kind != "file":
                tffs.register_filesystem(kind, PLUGINS[kind])
            for name in ("cycle", "exit"):
                file = tffs.gfile.GFile(f"{kind}://{sys.argv[1]}/{kind}-{name}", "w")
                file.write("data")
                file.itself = file
            kept.append(file)
        gc.collect()
    """
    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["data"] * 6


@pytest.mark.parametrize("kind", ["local", "basic"])
def test_scan_lists_each_folder_once_and_reports_each_denial_once(
    mount, tmp_path, monkeypatch, kind
):
    for folder in ("a/b/closed/inner", "a/unsearchable/inner", "z"):
        (tmp_path / folder).mkdir(parents=True)
    listed, failures = [], []

    def refusing(call, *denied, log=None):
        def refuse(path, **options):
            name = os.path.relpath(path, tmp_path)
            if log is not None:
                log.append(name)
            if name in denied:
                raise PermissionError(13, "Permission denied")
            return call(path, **options)

        return refuse

    root, unreachable = mount(kind), "a/unsearchable/inner"
    with monkeypatch.context() as patch:
        for name in ("listdir", "scandir"):
            patch.setattr(
                os, name, refusing(getattr(os, name), "a/b/closed", unreachable, log=listed)
            )
        if kind == "local":  # Other listings need a `stat` of each entry.
            patch.setattr(os, "stat", refusing(os.stat, unreachable))
        entries = gfile.scan(root, recursive=True, onerror=failures.append)
        assert len(listed) == len(set(listed))
        with pytest.raises(errors.PermissionDeniedError):
            gfile.scan(root, recursive=True)
    assert entries.keys() - {unreachable} == {"a", "a/b", "a/b/closed", "a/unsearchable", "z"}
    assert sorted(f.path for f in failures) == [f"{root}/a/b/closed", f"{root}/{unreachable}"]
