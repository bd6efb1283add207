"""Conformance: the extension slots and capabilities that a safe commit rests on."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tffs import errors, uri
from tffs.ops import Access, OpTable
from tffs.testing.base import ConformanceBase, noise
from tffs.vfs.filesystem import Filesystem


class _Interruption(Exception):
    pass


def _require_capability(fs: Filesystem, name: str) -> None:
    if not getattr(fs.capabilities, name):
        pytest.skip(f"the plugin does not declare {name}")


class CapabilityTests(ConformanceBase):
    @pytest.fixture(params=["small", "large"])
    def payload(self, request: pytest.FixtureRequest) -> memoryview:
        """A view, because pytest would print unequal bytes in full."""
        return memoryview(noise(self.large_size if request.param == "large" else 100))

    @pytest.mark.parametrize("size_is_known", [True, False])
    def test_an_upload_replaces_the_file(
        self, fs: Filesystem, root: str, url: str, payload: memoryview, size_is_known: bool
    ) -> None:
        self.require(fs, "new_upload")
        self.seed(url, b"old" * 100)
        with fs.new_upload(url, len(payload) if size_is_known else None) as upload:
            upload.write(payload)
        assert memoryview(self.stored(url)) == payload
        self._assert_only_children(fs, root, "file")

    def test_the_plugin_has_what_it_offers(self, fs: Filesystem, url: str) -> None:
        tables = [table for table in vars(fs.plugin).values() if isinstance(table, OpTable)]
        found = {slot for table in tables for slot in table.filled_slots()}
        found |= {name for name, value in vars(fs.capabilities).items() if value is True}
        self.seed(url, b"content")
        if fs.stat(url).version is not None:
            found.add("versions")
        assert sorted(set(self.offers) - found.difference(self.unimplemented)) == []

    def test_an_empty_upload_makes_an_empty_file(self, fs: Filesystem, url: str) -> None:
        self.require(fs, "new_upload")
        fs.new_upload(url, 0, exclusive=True).commit()
        assert self.stored(url) == b""

    def test_an_exclusive_upload_keeps_the_file(
        self, fs: Filesystem, url: str, payload: memoryview
    ) -> None:
        self.require(fs, "new_upload")
        self.seed(url, b"old")
        with pytest.raises(errors.AlreadyExistsError), fs.new_upload(url, None, True) as upload:
            upload.write(payload)
        assert self.stored(url) == b"old"

    def test_an_aborted_upload_leaves_nothing(
        self, fs: Filesystem, root: str, url: str, payload: memoryview
    ) -> None:
        self.require(fs, "new_upload", "delete_file")
        with pytest.raises(_Interruption), fs.new_upload(url) as upload:
            upload.write(payload)
            raise _Interruption
        assert not fs.exists(url)
        self._assert_only_children(fs, root)

    def test_an_aborted_upload_keeps_the_old_file(
        self, fs: Filesystem, root: str, url: str, payload: memoryview
    ) -> None:
        self.require(fs, "new_upload", "delete_file")
        self.seed(url, b"old")
        with pytest.raises(_Interruption), fs.new_upload(url) as upload:
            upload.write(payload)
            raise _Interruption
        assert self.stored(url) == b"old"
        self._assert_only_children(fs, root, "file")

    def test_atomic_write_publishes_only_at_close(
        self, fs: Filesystem, url: str, payload: memoryview
    ) -> None:
        _require_capability(fs, "atomic_write")
        self.seed(url, b"old")
        with pytest.raises(_Interruption), fs.new_writable_file(url) as file:
            file.append(payload)
            file.flush()
            assert self.stored(url) == b"old"
            raise _Interruption
        assert self.stored(url) == b"old"

    def test_atomic_rename_never_shows_a_gap(self, fs: Filesystem, root: str, url: str) -> None:
        _require_capability(fs, "atomic_rename")
        self.seed(url, bytes(50_000))

        def replace_often() -> None:
            for number in range(50):
                self.seed(uri.join(root, "next"), bytes([number]) * 50_000)
                fs.rename_file(uri.join(root, "next"), url)

        with ThreadPoolExecutor(1) as thread:
            writer = thread.submit(replace_often)
            while not writer.done():
                with contextlib.suppress(errors.ReplacedError):
                    data = self.stored(url)
                    assert (len(data), len(set(data))) == (50_000, 1)
        writer.result()

    def test_a_version_follows_the_content(self, fs: Filesystem, url: str) -> None:
        first = self._seed_versioned(fs, url, b"first")
        assert fs.stat(url).version == first
        with fs.new_random_access_file(url) as file:
            assert file.statistics.version in (first, None)
        self.seed(url, b"other")
        assert fs.stat(url).version not in (first, None)

    def test_an_open_file_shows_one_version(self, fs: Filesystem, url: str) -> None:
        self.require(fs, "stat_open_file")
        self._seed_versioned(fs, url, b"first")
        with fs.new_random_access_file(url) as file:
            assert file.read(0, 2, bulk=True) == b"fi"
            self.seed(url, b"a longer one")
            with contextlib.suppress(errors.ReplacedError):
                assert file.read(2, 100, bulk=True) == b"rst"

    def test_put_if_version(self, fs: Filesystem, url: str) -> None:
        self.require(fs, "put_if_version")
        fs.put_if_version(url, b"first", None)
        first = fs.stat(url).version
        assert first is not None
        fs.put_if_version(url, b"second", first)
        for stale in (None, first):
            with pytest.raises(errors.ConflictError):
                fs.put_if_version(url, b"third", stale)
        assert self.stored(url) == b"second"

    def test_put_if_version_has_one_winner(self, fs: Filesystem, url: str) -> None:
        self.require(fs, "put_if_version")
        if not fs.capabilities_at(url).exclusive_commits:
            pytest.skip("this server ignores conditions")
        self.seed(url, b"old")
        version = fs.stat(url).version
        start = threading.Barrier(4)

        def race(data: bytes) -> bytes | None:
            start.wait()
            with contextlib.suppress(errors.ConflictError):
                fs.put_if_version(url, data, version)
                return data
            return None

        with ThreadPoolExecutor(4) as threads:
            winners = list(filter(None, threads.map(race, [b"a", b"b", b"c", b"d"])))
        assert winners == [self.stored(url)]

    def test_an_upload_if_version_replaces_only_that_version(
        self, fs: Filesystem, url: str, payload: memoryview
    ) -> None:
        self.require(fs, "new_upload_if_version")
        first = self._seed_versioned(fs, url, b"first")
        with fs.new_upload_if_version(url, None, first) as upload:
            upload.write(b"second")
        with (
            pytest.raises(errors.ConflictError),
            fs.new_upload_if_version(url, None, first) as late,
        ):
            late.write(payload)
        assert self.stored(url) == b"second"

    def test_delete_if_version_deletes_only_that_version(self, fs: Filesystem, url: str) -> None:
        self.require(fs, "delete_if_version")
        first = self._seed_versioned(fs, url, b"first")
        second = self._seed_versioned(fs, url, b"second")
        with pytest.raises(errors.ConflictError):
            fs.delete_if_version(url, first)
        assert self.stored(url) == b"second"
        fs.delete_if_version(url, second)
        assert not fs.exists(url)

    def test_open_file_finds_files_only(self, fs: Filesystem, root: str, url: str) -> None:
        self.require(fs, "open_file")
        self.seed(url, b"content")
        with fs.open_file(url) as file:
            assert file.read(0, 100) == b"content"
        with pytest.raises(errors.NotFoundError):
            fs.open_file(uri.join(root, "fil"))

    def test_a_replaced_file_has_another_identity(self, fs: Filesystem, url: str) -> None:
        self.require(fs, "identify_open_file", "rename_file")
        self.seed(url, b"first")
        self.seed(f"{url}-next", b"other")
        with fs.new_random_access_file(url) as first, fs.new_random_access_file(url) as again:
            identity = fs.identify_open_file(first)
            assert fs.identify_open_file(again) == identity
        fs.rename_file(f"{url}-next", url)
        with fs.new_random_access_file(url) as other:
            assert fs.identify_open_file(other) != identity

    def test_spans_are_read_in_one_call(self, fs: Filesystem, url: str) -> None:
        self.require(fs, "read_spans")
        self.seed(url, b"content")
        spans = [(at, memoryview(bytearray(size))) for at, size in ((4, 3), (0, 0), (0, 5), (6, 2))]
        with fs.new_random_access_file(url) as file:
            if not file.reads_spans:
                pytest.skip("`read` is wrapped")
            assert file.call("read_spans", spans[:3]) == 8
            assert [bytes(buffer) for _, buffer in spans[:3]] == [b"ent", b"", b"conte"]
            assert file.call("read_spans", spans) < 10

    def test_a_map_is_private_and_outlives_its_file(self, fs: Filesystem, url: str) -> None:
        self.require(fs, "map_open_file")
        self.seed(url, b"content")
        with fs.new_random_access_file(url) as file:
            view = fs.map_open_file(file)
        view[:1] = b"C"
        assert (bytes(view), self.stored(url)) == (b"Content", b"content")

    def test_an_upload_has_the_access_that_it_was_given(self, fs: Filesystem, url: str) -> None:
        self.require(fs, "new_upload_with_access", "get_access")
        assert fs.get_access(url) is None
        with fs.new_upload(url, None, True, Access(0o600, -1, -1)) as upload:
            upload.write(b"private")
        access = fs.get_access(url)
        assert access is not None and access.mode & 0o777 == 0o600

    def test_lock_dir_excludes_others(self, fs: Filesystem, root: str) -> None:
        self.require(fs, "lock_dir")
        entered = threading.Event()

        def enter() -> None:
            with fs.lock_dir(root):
                entered.set()

        with ThreadPoolExecutor(1) as thread, fs.lock_dir(root):
            other = thread.submit(enter)
            assert not entered.wait(0.1)
        other.result()

    def test_a_linked_file_outlives_its_source(self, fs: Filesystem, root: str, url: str) -> None:
        self.require(fs, "link_file", "delete_file")
        self.seed(url, b"content")
        fs.link_file(url, uri.join(root, "link"))
        fs.sync_dir(root)
        fs.delete_file(url)
        assert self.stored(uri.join(root, "link")) == b"content"

    def _seed_versioned(self, fs: Filesystem, url: str, data: bytes) -> str:
        self.seed(url, data)
        return fs.stat(url).version or pytest.skip("the plugin reports no versions")

    def _assert_only_children(self, fs: Filesystem, root: str, *names: str) -> None:
        if self.has(fs, "get_children") and (names or fs.exists(root)):
            assert fs.get_children(root) == list(names)
