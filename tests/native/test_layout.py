"""Our header and status functions, held against those in TensorFlow's wheel."""

import ctypes
import errno
import subprocess

import tffs.native
from tests.native.building import package_folder
from tffs.errors import Code
from tffs.native import _host
from tffs.native._host import ffi, lib

TYPES = {name: ffi.typeof(name) for name in ffi.list_types()[0]}
STRUCTS = {
    name: dict(kind.fields)
    for name, kind in TYPES.items()
    if name not in ("TF_Status", "TF_Thread") and kind.kind != "enum"
}
CONSTANTS = [name for name in dir(lib) if name.startswith("TF_")]
FUNCTIONS = """InitPlugin NewStatus DeleteStatus SetStatus SetStatusFromIOError GetCode Message
    NowSeconds NowMicros NowNanos GetTempFileName DefaultThreadOptions StartThread JoinThread"""


def describe(folder, headers, include):
    """Each size, offset, type and constant, as a C++ compiler sees it in these headers."""
    facts = [f"sizeof({name})" for name in STRUCTS]
    for name, members in STRUCTS.items():
        facts += [f"offsetof({name}, {member})" for member in members]
        facts += [f"TYPE({name}::{member})" for member in members if member != "buffer_val"]
    facts += [f"(int){name}" for name in CONSTANTS]
    facts += [f"TYPE(TF_{name})" for name in FUNCTIONS.split()]
    facts += [f"ops.{name}" for name in STRUCTS["TF_FilesystemPluginOps"] if "_ops_" in name]
    lines = [f"#include <{header}>" for header in ["cxxabi.h", "iostream", "typeinfo", *headers]]
    lines += [
        "#define TYPE(x) abi::__cxa_demangle(typeid(decltype(x)).name(), 0, 0, 0)",
        "int main() { TF_FilesystemPluginOps ops; TF_SetFilesystemVersionMetadata(&ops);",
        *(f"std::cout << {fact} << '\\n';" for fact in facts),
        "}",
    ]
    (folder / "describe.cc").write_text("\n".join(lines))
    subprocess.run(["c++", "-I", include, "describe.cc", "-o", "describe"], cwd=folder, check=True)
    output = subprocess.check_output([folder / "describe"], text=True)
    return dict(zip(facts, output.replace("TSL_", "TF_").splitlines(), strict=True))


def test_header_and_cffi_have_tensorflows_layout(tmp_path):
    headers = ["tensorflow/c/experimental/filesystem/filesystem_interface.h", "tensorflow/c/env.h"]
    theirs = describe(tmp_path, headers, package_folder("tensorflow") / "include")
    assert describe(tmp_path, ["tffs_plugin.h"], tffs.native.get_include()) == theirs
    assert theirs["sizeof(TF_FilesystemOps)"] == "264"
    for name, members in STRUCTS.items():
        assert ffi.sizeof(name) == int(theirs[f"sizeof({name})"])
        for member, field in members.items():
            assert field.offset == int(theirs[f"offsetof({name}, {member})"])
    assert {code.name: str(code.value) for code in Code} == {
        code.name: theirs[f"(int)TF_{code.name}"] for code in Code
    }


def test_each_errno_gives_tensorflows_code_and_message(tf):
    def statuses(path, prefix):
        library = ctypes.CDLL(path)
        new, from_errno, code, message, delete = (
            library[prefix + name]
            for name in ("NewStatus", "SetStatusFromIOError", "GetCode", "Message", "DeleteStatus")
        )
        new.restype, message.restype = ctypes.c_void_p, ctypes.c_char_p
        status, found = ctypes.c_void_p(new()), {}
        for number, name in errno.errorcode.items():
            from_errno(status, number, b"100%s")
            found[name] = code(status), message(status)
        delete(status)
        return found

    assert statuses(_host.__file__, "Tf_") == statuses("libtensorflow_framework.so.2", "TF_")
