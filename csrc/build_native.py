"""The cffi modules that host C plugins, and that plug tffs into TensorFlow."""

import re
from pathlib import Path

from cffi import FFI

PLUGIN_HEADER = "tffs/native/tffs_plugin.h"


def builder(module: str, name: str, declarations: str = "", **options: list[str]) -> FFI:
    """Compiles csrc/<name>.c, and shows Python the plugin types and csrc/<name>.h."""
    types = re.findall(r"/\* Types\..*/\* Functions\. \*/", Path(PLUGIN_HEADER).read_text(), re.S)
    header = Path(f"csrc/{name}.h")
    ffi = FFI()
    ffi.cdef(types[0] + re.sub(r"#include.*", "", header.read_text()) + declarations)
    ffi.set_source(
        module,
        f'#include "{header.name}"',
        sources=[f"csrc/{name}.c"],
        depends=[PLUGIN_HEADER, str(header)],
        include_dirs=["csrc", "tffs/native"],
        libraries=["dl", "pthread"],
        **options,
    )
    return ffi


# A plugin that is linked to TensorFlow finds the host under this name instead.
host = builder("tffs.native._host", "host", extra_link_args=["-Wl,-soname,libtffs_host.so"])
bridge = builder(
    "tffs.tensorflow._bridge", "bridge", 'extern "Python+C" TF_Code bridge_serve(Call *);'
)
