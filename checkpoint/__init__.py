"""Reading and writing TensorFlow checkpoints."""

import importlib
from typing import TYPE_CHECKING, Any

from tffs.checkpoint.dtypes import DType
from tffs.checkpoint.formats.objects import Variant
from tffs.checkpoint.graph import ObjectGraph
from tffs.checkpoint.loading import (
    NewCheckpointReader,
    checkpoints_iterator,
    get_checkpoint_state,
    latest_checkpoint,
    list_variables,
    load,
    load_checkpoint,
    load_variable,
    verify,
)
from tffs.checkpoint.reader import CheckpointReader
from tffs.checkpoint.store import TensorInfo
from tffs.checkpoint.values import Chunked

if TYPE_CHECKING:
    from tffs.checkpoint.writer import Writer, save

__all__ = [
    "CheckpointReader",
    "Chunked",
    "DType",
    "NewCheckpointReader",
    "ObjectGraph",
    "TensorInfo",
    "Variant",
    "Writer",
    "checkpoints_iterator",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_variables",
    "load",
    "load_checkpoint",
    "load_variable",
    "save",
    "verify",
]

_MODULE_BY_LAZY_NAME = {
    "CheckpointManager": "manager",
    "Writer": "writer",
    "load_tree": "tree",
    "flatten_tree": "tree",
    "save_async": "background",
    "ShardedSave": "ranks",
    "Receipt": "ranks",
    "load_dask": "dask_arrays",
    "delete_checkpoint": "folder",
    "list_checkpoints": "catalog",
    "save": "writer",
}


def __getattr__(name: str) -> Any:
    """Imports what a reader does not need on first use, which keeps start-up short."""
    if name not in _MODULE_BY_LAZY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULE_BY_LAZY_NAME[name]}")
    globals()[name] = getattr(module, name)
    return globals()[name]
