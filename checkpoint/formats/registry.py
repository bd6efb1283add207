"""The table of formats. To add one, write its module and add its row.

A row has all that is needed to recognise a format, so a module is imported only to be used. The
module provides `open_source(source, verify) -> OpenCheckpoint`. The module of a format that tffs
exports to also provides what `flat.Exporter` lists.
"""

import importlib
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from tffs import errors, uri
from tffs.ops import Bytes


class Format(NamedTuple):
    name: str
    description: str
    """Completes "it is ...". For a format that tffs does not read, it may end in advice."""
    suffixes: tuple[str, ...] = ()
    magic: bytes | None = None
    """A regular expression for the first bytes of a file."""
    module: str | None = None
    """Its name within this package. None if tffs does not read the format."""
    folder_files: tuple[str, ...] = ()
    """A folder that holds a file of one of these names stands for that file."""
    is_folder: bool = False
    """Whether the checkpoint is that folder itself, which `step_folders` recognises."""
    part_name: str | None = None
    """A regular expression for the name of a file that is only a part of a checkpoint."""
    is_writable: bool = False
    extra: str | None = None
    """The extra that installs what its module imports."""
    zip_members: tuple[str, ...] = ()
    """A zip archive is of this format if each regular expression matches some member's name."""

    def load(self, url: str) -> Any:
        """Returns the format's module. `url` is the file to name if there is none."""
        if self.module is None:
            cause = f"tffs cannot read this format: it is {self.description}"
            raise errors.UnimplementedError(cause, url)
        try:
            return importlib.import_module(f"{__package__}.{self.module}")
        except ModuleNotFoundError as error:
            if self.extra is None:
                raise
            raise errors.UnimplementedError(
                f"it is {self.description}, which needs {error.name}: "
                f"pip install 'tffs[{self.extra}]'",
                url,
            ) from error


SHARD_INDEX_SUFFIX = ".index.json"
"""What the index of a sharded Hugging Face model adds to the model's name."""

_ZIP = rb"PK\x03\x04.{26}"  # The first member's name follows.

# TensorFlow's checkpoints have any name and end in their magic; `listing` finds them.
BUNDLE = Format("V2", "a TensorFlow checkpoint", module="bundle.store", is_writable=True)
V1 = Format("V1", "a TensorFlow V1 checkpoint", module="v1")

# An archive is a folder, which `archives` opens.
ZIP = Format("zip", "a zip archive", (".zip",), rb"PK(?:\x03\x04|\x05\x06)")
GZIP = Format("gzip", "gzip-compressed", (".gz", ".tgz"), rb"\x1f\x8b")
TAR = Format("tar", "a tar archive", (".tar",), rb".{257}ustar")
ARCHIVES = ZIP, GZIP, TAR

UNKNOWN_BIN = Format("bin", "not from torch.save, unless its first bytes are damaged")
"""Many programs name their files `.bin`."""

FORMATS = (
    TAR,  # It starts with a member's name, which may look like any magic number.
    BUNDLE,
    V1,
    Format(
        "safetensors",
        "a safetensors file",
        (".safetensors", ".safetensors.index.json", ".sft"),
        rb'.{4}\0{4}\{|\s*\{.*"weight_map".*\.safetensors"',
        module="safetensors.store",
        folder_files=("model.safetensors", "model.safetensors.index.json"),
        part_name=r"-[0-9]{5}-of-(?!00001)[0-9]{5}\.safetensors\Z",
        is_writable=True,
    ),
    KERAS := Format(
        "keras",
        "a Keras .keras model",
        (".keras",),
        module="keras.store",
        extra="keras",
        zip_members=(r"config\.json", r"model\.weights\.(?:h5|npz)"),
    ),
    Format(
        "torch",
        "a file that torch.save wrote",
        (".pt", ".pth", ".bin", ".bin.index.json"),
        _ZIP + rb"[^/\0]*/data\.pkl"
        rb"|\x80[\x02-\x05](?:\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
        rb'|\s*\{.*"weight_map".*\.bin"',
        module="pytorch.store",
        folder_files=("pytorch_model.bin", "pytorch_model.bin.index.json"),
        part_name=r"-[0-9]{5}-of-(?!00001)[0-9]{5}\.bin\Z",
        zip_members=(r"[^/]*/data\.pkl", r"[^/]*/(?:\.data/)?version"),
    ),
    Format(
        "dcp",
        "a torch.distributed.checkpoint folder",
        magic=rb"\x80[\x02-\x05].{1,16}torch\.distributed\.(?:_shard\.)?checkpoint\.metadata",
        module="pytorch.distributed",
        folder_files=(".metadata",),
        part_name=r"\.distcp\Z",
    ),
    Format(
        "npz",
        "a zip archive of NumPy arrays (.npz)",
        (".npz",),
        _ZIP + rb"[^\0]*\.npy",
        module="npz",
        is_writable=True,
    ),
    Format(
        "hdf5",
        "an HDF5 file",
        (".h5", ".hdf5", ".weights.json"),
        rb'\x89HDF\r\n|\s*\{.*"weight_map".*\.weights\.h5"',
        module="keras.store",
        extra="keras",
        folder_files=("model.weights.h5", "model.weights.json"),
        part_name=r"_[0-9]{5}\.weights\.h5\Z",
    ),
    Format("npy", "a NumPy .npy array", (".npy",), rb"\x93NUMPY"),
    Format("gguf", "a GGUF model", (".gguf",), rb"GGUF"),
    Format("tflite", "a TensorFlow Lite model", (".tflite",), rb".{4}TFL3"),
    Format(
        "compressed",
        "compressed with xz, bzip2, Zstandard or 7-Zip; unpack it first",
        magic=rb"\xfd7zXZ\0|BZh[1-9]1AY&SY|\x28\xb5\x2f\xfd|7z\xbc\xaf\x27\x1c",
    ),
    Format("onnx", "an ONNX model", (".onnx",)),
    Format("pickle", "a Python pickle", (".pkl", ".pickle", ".joblib"), rb"\x80[\x02-\x05]"),
    FLAX := Format(
        "flax",
        "a Flax MessagePack file",
        (".msgpack", ".mpack"),
        rb"(?:[\x81-\x8f]|\xde..)(?:[\xa1-\xbf]|\xd9.)[ -~]|(?:\xc7.|\xc8..|\xc9.{4})\x01\x93",
        module="flax",
    ),
    ORBAX := Format(
        "orbax",
        "an Orbax checkpoint",
        module="orbax.store",
        extra="orbax",
        folder_files=("_CHECKPOINT_METADATA", "_METADATA"),
        is_folder=True,
    ),
    ZIP,
    GZIP,
)
"""The first row that matches counts."""


def file_name(url: str) -> str:
    """Returns a URL's last component, without the query of a signed link."""
    return uri.split(url.partition("?")[0] if uri.has_query(url) else url)[1]


def by_name(url: str) -> Format | None:
    name = file_name(url).lower()
    return next((format for format in FORMATS if name.endswith(format.suffixes)), None)


def by_magic(head: Bytes) -> Format | None:
    matches = (one for one in FORMATS if one.magic and re.match(one.magic, head, re.DOTALL))
    return next(matches, None)


def by_zip_members(names: Collection[str]) -> Format | None:
    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in names)

    return next((f for f in FORMATS if f.zip_members and all(map(has, f.zip_members))), None)


def for_writing(url: str) -> Format:
    """Returns the format that a destination's name asks for. Any plain name is a V2 prefix."""
    format = by_name(url) or BUNDLE
    if not format.is_writable:
        suffixes = [one.suffixes[0] for one in FORMATS if one.is_writable and one.suffixes]
        raise errors.InvalidArgumentError(
            f"tffs cannot write this format; give {', '.join(suffixes)}, or a checkpoint's prefix",
            url,
        )
    return format
