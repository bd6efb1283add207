"""How a C plugin's slots are called: arguments, statuses, ownership, threads and exit."""

import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tffs
from tests.native.building import run_python, variation
from tffs import errors, registry, uri

FS = "const TF_Filesystem *fs"
READ = "const TF_RandomAccessFile *file, uint64_t offset, size_t n, char *buffer, TF_Status *status"
USE_MY_READ = "ops->random_access_file_ops->read = my_read;"

TRACE_CLEANUPS = (
    """
    fs->cleanup = my_cleanup;
    ops->random_access_file_ops->cleanup = my_reader_cleanup;
    ops->writable_file_ops->cleanup = my_writer_cleanup;
    ops->read_only_memory_region_ops->cleanup = my_region_cleanup;
    """,
    """
    static void my_cleanup(TF_Filesystem *fs) { SAY("filesystem "); }
    static void my_reader_cleanup(TF_RandomAccessFile *f) { SAY("reader "); reader_cleanup(f); }
    static void my_writer_cleanup(TF_WritableFile *f) { SAY("writer "); writer_cleanup(f); }
    static void my_region_cleanup(TF_ReadOnlyMemoryRegion *r) { SAY("region "); region_cleanup(r); }
    """,
)


def local(url):
    return Path(uri.parse(url)[2])


def test_every_status_code_becomes_its_error(hosted):
    fs, url = hosted(
        "fs->create_dir = fail;",
        f"""static void fail({FS}, const char *path, TF_Status *status) {{
              TF_SetStatus(status, atoi(strrchr(path, '/') + 1), "at https://me:secret@host/\\xff");
              TF_SetStatus(status, TF_GetCode(status), TF_Message(status));
            }}""",
    )
    for code in [*range(1, 17), 99]:
        with pytest.raises(errors.TffsError, match=f"{url}/{code}: at https://") as caught:
            fs.create_dir(f"{url}/{code}")
        assert caught.value.error_code == (code if code < 17 else errors.Code.UNKNOWN)
        assert "secret" not in str(caught.value)


def test_a_null_character_does_not_name_another_file(hosted):
    fs, url = hosted()
    (local(url) / "a").touch()
    with pytest.raises(errors.InvalidArgumentError, match="null"):
        fs.delete_file(f"{url}/a\0b")
    assert fs.get_children(url) == ["a"]


def test_the_default_translation_is_tensorflows(hosted):
    fs, _ = hosted("fs->translate_name = NULL;")
    paths = {"": "/", "host": "/", "//": "/", "host/a//b/./../c/": "/a/c", "/../a": "/a"}
    assert {path: fs.translate_name(f"{fs.scheme}://{path}") for path in paths} == paths


def test_a_listing_leaves_out_the_directorys_own_marker(hosted):
    fs, url = hosted(
        "fs->get_children = list;",
        f"""static int list({FS}, const char *path, char ***entries, TF_Status *s) {{
          char *names[] = {{strdup(""), strdup("a/"), strdup("a")}};
          *entries = copy_of(names, sizeof names);
          return 3;
        }}""",
    )
    assert fs.get_children(url) == ["a"]


def test_the_optional_slots_are_used(hosted, capfd):
    fs, url = hosted(
        """fs->recursively_create_dir = make_all; fs->copy_file = fs->rename_file = pair;
        fs->paths_exist = exist; fs->is_directory = is_dir; fs->get_file_size = size;
        fs->get_matching_paths = match; fs->flush_caches = forget; fs->delete_recursively = leave;
        ops->writable_file_ops->flush = flush;""",
        f"""
        #define PATH {FS}, const char *path
        static void make_all(PATH, TF_Status *s) {{ SAY("make "); }}
        static void pair(PATH, const char *to, TF_Status *s) {{ SAY("%s ", strrchr(to, '/')); }}
        static void forget({FS}) {{ SAY("forget "); }}
        static void flush(const TF_WritableFile *file, TF_Status *s) {{ SAY("flush "); }}
        static int64_t size(PATH, TF_Status *s) {{ return 5LL << 32; }}
        static void leave(PATH, uint64_t *f, uint64_t *d, TF_Status *s) {{ *f = 3, *d = 2; }}
        static bool exist({FS}, char **paths, int count, TF_Status **s) {{
          bool all = true;
          while (count--) path_exists(fs, paths[count], s[count]), all &= !TF_GetCode(s[count]);
          return all;
        }}
        static bool is_dir(PATH, TF_Status *s) {{
          if (strstr(path, "/strict")) TF_SetStatus(s, TF_FAILED_PRECONDITION, "");
          return !strstr(path, "/strict") && !strstr(path, "/lenient");
        }}
        static int match(PATH, char ***entries, TF_Status *s) {{
          *entries = NEW(char *, strdup(path));
          return 1;
        }}""",
    )
    fs.recursively_create_dir(f"{url}/a/b")
    fs.copy_file(url, f"{url}/copy")
    fs.rename_file(url, f"{url}/moved")
    fs.flush_caches()
    with fs.new_writable_file(f"{url}/strict") as file:
        file.flush()
    fs.copy_file(f"{url}/strict", f"{url}/strict")  # These two must not reach the plugin.
    fs.rename_file(f"{url}/strict", f"{url}/strict")
    assert capfd.readouterr().out == "make /copy /moved forget flush "
    assert fs.get_file_size(url) == 5 << 32
    assert fs.get_matching_paths(f"{url}/*") == [f"{url}/*"]
    assert fs.paths_exist([f"{url}/none", url]) == [False, True]
    assert fs.paths_exist([]) == []
    assert [fs.is_directory(url + name) for name in ("", "/strict", "/lenient")] == [1, 0, 0]
    for beneath_a_file in (fs.is_directory, lambda path: fs.paths_exist([path])):
        with pytest.raises(errors.FailedPreconditionError):
            beneath_a_file(f"{url}/strict/x")
    with pytest.raises(errors.UnknownError, match="3 files and 2 directories"):
        fs.delete_recursively(url)


def test_impossible_answers_are_errors(hosted):
    fs, url = hosted(
        USE_MY_READ + "fs->get_children = list; fs->translate_name = name;",
        f"""
        static int64_t my_read({READ}) {{
          if (offset == 2) TF_SetStatus(status, TF_OUT_OF_RANGE, "not the end");
          return offset ? -1 : (int64_t)n + 1;
        }}
        static int list({FS}, const char *path, char ***entries, TF_Status *s) {{ return 3; }}
        static char *name({FS}, const char *url) {{
          return strstr(url, "/null") ? NULL : translate_name(fs, url);
        }}""",
    )
    (local(url) / "a").write_bytes(b"abcdef")
    file = fs.new_random_access_file(f"{url}/a")
    for call in (
        lambda: file.read(0, 2),
        lambda: file.read(1, 2),
        lambda: fs.get_children(url),
        lambda: fs.stat(f"{url}/null"),
    ):
        with pytest.raises(errors.InternalError, match="plugin"):
            call()
    with pytest.raises(errors.OutOfRangeError):
        file.read(2, 2)


def test_short_reads_are_continued(hosted):
    fs, url = hosted(
        USE_MY_READ,
        f"""static int64_t my_read({READ}) {{
              return reader_read(file, offset, n < 7 ? n : 7, buffer, status);
            }}""",
    )
    data = os.urandom(1000)
    (local(url) / "a").write_bytes(data)
    assert fs.new_random_access_file(f"{url}/a").read(3, 2000) == data[3:]


def test_reads_get_the_callers_buffer_and_64_bit_numbers(hosted):
    fs, url = hosted(
        USE_MY_READ,
        f"""static int64_t my_read({READ}) {{
              memcpy(buffer + n - 24, (uint64_t[]){{offset, n, (uintptr_t)buffer}}, 24);
              return n;
            }}""",
    )
    (local(url) / "a").touch()
    buffer = np.empty((2 << 30) + 64, np.uint8)  # Only its last page is touched.
    assert fs.new_random_access_file(f"{url}/a").read_into(5 << 30, buffer.data) == buffer.size
    assert list(buffer[-24:].view(np.uint64)) == [5 << 30, buffer.size, buffer.ctypes.data]


def test_reads_release_the_gil(hosted):
    fs, url = hosted(
        USE_MY_READ,
        f"""static _Atomic int inside;
        static int64_t my_read({READ}) {{
          inside++;
          for (int tries = 0; inside < 4 && tries < 5000; tries++) usleep(1000);
          *buffer = inside;
          return 1;
        }}""",
    )
    (local(url) / "a").touch()
    file, seen = fs.new_random_access_file(f"{url}/a"), bytearray()
    threads = [threading.Thread(target=lambda: seen.extend(file.read(0, 1))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(seen) == [4, 4, 4, 4]


def test_the_plugins_memory_goes_back_to_the_plugin(hosted, capfd):
    fs, url = hosted(
        "info->plugin_memory_free = my_free;", 'static void my_free(void *p) { SAY("."); free(p); }'
    )
    assert len(capfd.readouterr().out) == 6  # The scheme, four tables and the array.
    for name in "abc":
        (local(url) / name).touch()
    assert sorted(fs.get_children(url)) == ["a", "b", "c"]
    assert len(capfd.readouterr().out) == 5  # The path, three names and their array.
    with pytest.raises(errors.NotFoundError):
        fs.get_children(f"{url}/none")
    assert len(capfd.readouterr().out) == 1


def test_each_cleanup_runs_once_and_the_filesystems_last(hosted, capfd):
    fs, url = hosted(*TRACE_CLEANUPS)
    for opener in (fs.new_random_access_file, fs.new_writable_file):
        with pytest.raises(errors.NotFoundError):
            opener(f"{url}/none/a")
    with fs.new_writable_file(f"{url}/a") as writer:
        writer.append(b"abc")
    reader = fs.new_random_access_file(f"{url}/a")
    region = fs.new_read_only_memory_region_from_file(f"{url}/a")[1:]
    registry.unregister_filesystem(fs.scheme)
    del fs, opener, writer
    assert reader.read(0, 9) == b"abc"
    del reader
    assert region == b"bc"
    assert capfd.readouterr().out == "writer reader "
    del region
    assert capfd.readouterr().out == "region filesystem "


def test_exit_cleans_up_and_refuses_late_calls(tmp_path):
    scheme, library = variation(tmp_path, *TRACE_CLEANUPS)
    script = """
        import atexit, sys

        @atexit.register
        def after_tffs():
            for call in (lambda: reader.read(0, 1), lambda: fs.stat(url)):
                try:
                    call()
                except Exception as error:
                    print(type(error).__name__)
            print(bytes(region[1:4]))

        import tffs.registry
        url = sys.argv[1]
        fs = tffs.registry.filesystem_for(url)
        reader = fs.new_random_access_file(url)
        region = fs.new_read_only_memory_region_from_file(url)
    """
    output = run_python(script, f"{scheme}://{library}", TFFS_PLUGINS=str(library))
    assert output.split() == ["reader", "filesystem", "CancelledError", "CancelledError", "b'ELF'"]


def test_exit_does_not_clean_up_under_a_read(tmp_path):
    edit, definitions = TRACE_CLEANUPS
    blocked = f'static int64_t my_read({READ}) {{ SAY("reading "); *buffer = 1; return pause(); }}'
    scheme, library = variation(tmp_path, edit + USE_MY_READ, definitions + blocked)
    script = """
        import sys, threading, time, tffs.registry
        reader = tffs.registry.filesystem_for(sys.argv[1]).new_random_access_file(sys.argv[1])
        buffer = memoryview(bytearray(1))
        threading.Thread(target=reader.read_into, args=(0, buffer), daemon=True).start()
        while not buffer[0]:
            time.sleep(0.001)
    """
    assert run_python(script, f"{scheme}://{library}", TFFS_PLUGINS=str(library)) == "reading "


def test_a_failed_init_gets_no_cleanup(hosted, capfd):
    edit, definitions = TRACE_CLEANUPS
    failing = 'static void fail(TF_Filesystem *fs, TF_Status *s) { TF_SetStatus(s, 14, "down"); }'
    with pytest.raises(errors.UnavailableError, match="down"):
        hosted(edit + "fs->init = fail;", definitions + failing)
    assert capfd.readouterr().out == ""


def test_options_reach_the_plugin(hosted, capfd):
    fs, url = hosted(
        "fs->set_filesystem_configuration = set;",
        f"""static void set({FS}, const TF_Filesystem_Option *o, int count, TF_Status *status) {{
              for (; count--; o++) {{
                TF_Filesystem_Option_Value_Union *v = o->value->values + o->value->num_values - 1;
                if (o->value->type_tag == 0) SAY("%s=%ld ", o->name, v->int_val);
                if (o->value->type_tag == 1) SAY("%s=%g ", o->name, v->real_val);
                if (o->value->type_tag == 2)
                  SAY("%s=%.*s ", o->name, v->buffer_val.buf_length, v->buffer_val.buf);
              }}
            }}""",
    )
    tffs.configure(fs.scheme, size=1 << 40, rate=[1, 2.5], free="né", atomic_rename=True)
    assert registry.filesystem_for(url).capabilities.atomic_rename
    assert capfd.readouterr().out == f"size={1 << 40} rate=2.5 free=né "
    tffs.configure(fs.scheme, size={})
    with pytest.raises(errors.InvalidArgumentError, match="option size"):
        registry.filesystem_for(url)


def test_options_that_the_plugin_cannot_take_are_refused(hosted):
    fs, url = hosted()
    with pytest.raises(errors.InvalidArgumentError, match="endpoint"):
        tffs.configure(fs.scheme, endpoint="x")
        registry.filesystem_for(url)


def test_the_hosts_threads_clock_logs_and_temporary_files(hosted, capfd, monkeypatch):
    monkeypatch.setenv("TMPDIR", tempfile.gettempdir())
    hosted(
        """TF_ThreadOptions options;
        TF_DefaultThreadOptions(&options);
        TF_JoinThread(TF_StartThread(&options, "worker", work, ".ext"));""",
        """void TF_Log(int, const char *, ...);
        static void work(void *extension) {
          usleep(20000);
          SAY("%lu %lu %s", TF_NowSeconds(), TF_NowMicros(), TF_GetTempFileName(extension));
          TF_Log(0, "chatter");
          TF_Log(2, "error %d", 5);
        }""",
    )
    output = capfd.readouterr()
    seconds, micros, name = output.out.split()
    assert [int(seconds), int(micros) / 1e6] == pytest.approx([time.time()] * 2, abs=60)
    assert name.endswith(".ext") and os.stat(name).st_mode & 0o777 == 0o600
    os.remove(name)
    assert output.err == "error 5\n"
