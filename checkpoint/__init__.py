"""Saving, loading and inspecting checkpoints, and managing a training run's."""

import importlib
from typing import TYPE_CHECKING, Any

from tffs.checkpoint.formats.store import TensorInfo
from tffs.checkpoint.objects.graph import ObjectGraph
from tffs.checkpoint.objects.placeholder import Placeholder
from tffs.checkpoint.reading.loading import (
    NewCheckpointReader,
    checkpoints_iterator,
    get_checkpoint_state,
    latest_checkpoint,
    list_variables,
    load,
    load_checkpoint,
    load_variable,
)
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors.dtypes import DType
from tffs.checkpoint.tensors.values import Chunked
from tffs.checkpoint.tensors.variant import Variant

if TYPE_CHECKING:
    from tffs.checkpoint.objects.tree import flatten_tree
    from tffs.checkpoint.reading.loading import open_any
    from tffs.checkpoint.reading.trees import load_tree
    from tffs.checkpoint.tools.averaging import average
    from tffs.checkpoint.tools.comparing import Comparison, Difference, diff
    from tffs.checkpoint.tools.converting import convert
    from tffs.checkpoint.tools.copying.checkpoints import copy
    from tffs.checkpoint.tools.copying.trees import Copied, copy_run, copy_tree
    from tffs.checkpoint.tools.describing import Branch, Description, Totals, describe
    from tffs.checkpoint.tools.editing import Change, Edited, edit
    from tffs.checkpoint.tools.previewing import preview
    from tffs.checkpoint.tools.run_statistics import RunStatistics, StepStats, run_stats
    from tffs.checkpoint.tools.saving import Written
    from tffs.checkpoint.tools.statistics import Histogram, Statistics, TensorStats, stats
    from tffs.checkpoint.training.catalog import SavedCheckpoint
    from tffs.checkpoint.training.deleting import delete_checkpoint
    from tffs.checkpoint.training.finding import find_checkpoints
    from tffs.checkpoint.training.folder import list_checkpoints
    from tffs.checkpoint.training.manager import CheckpointManager
    from tffs.checkpoint.training.pruning import prune
    from tffs.checkpoint.training.restoring import Restored
    from tffs.checkpoint.training.retention import Retention, Verdict
    from tffs.checkpoint.training.verifying import verify, verify_each
    from tffs.checkpoint.writing.background import save_async
    from tffs.checkpoint.writing.dask_arrays import load_dask
    from tffs.checkpoint.writing.ranks import Receipt, ShardedSave
    from tffs.checkpoint.writing.saving import save
    from tffs.checkpoint.writing.writer import Writer

__all__ = [
    "Branch",
    "Change",
    "CheckpointManager",
    "CheckpointReader",
    "Chunked",
    "Comparison",
    "Copied",
    "DType",
    "Description",
    "Difference",
    "Edited",
    "Histogram",
    "NewCheckpointReader",
    "ObjectGraph",
    "Placeholder",
    "Receipt",
    "Restored",
    "Retention",
    "RunStatistics",
    "SavedCheckpoint",
    "ShardedSave",
    "Statistics",
    "StepStats",
    "TensorInfo",
    "TensorStats",
    "Totals",
    "Variant",
    "Verdict",
    "Writer",
    "Written",
    "average",
    "checkpoints_iterator",
    "convert",
    "copy",
    "copy_run",
    "copy_tree",
    "delete_checkpoint",
    "describe",
    "diff",
    "edit",
    "find_checkpoints",
    "flatten_tree",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_checkpoints",
    "list_variables",
    "load",
    "load_checkpoint",
    "load_dask",
    "load_tree",
    "load_variable",
    "open_any",
    "preview",
    "prune",
    "run_stats",
    "save",
    "save_async",
    "stats",
    "verify",
    "verify_each",
]

_MODULE_BY_LAZY_NAME = {
    "Branch": "tools.describing",
    "Change": "tools.editing",
    "CheckpointManager": "training.manager",
    "Comparison": "tools.comparing",
    "Copied": "tools.copying.trees",
    "Description": "tools.describing",
    "Difference": "tools.comparing",
    "Edited": "tools.editing",
    "Histogram": "tools.statistics",
    "Receipt": "writing.ranks",
    "Restored": "training.restoring",
    "Retention": "training.retention",
    "RunStatistics": "tools.run_statistics",
    "SavedCheckpoint": "training.catalog",
    "ShardedSave": "writing.ranks",
    "Statistics": "tools.statistics",
    "StepStats": "tools.run_statistics",
    "TensorStats": "tools.statistics",
    "Totals": "tools.describing",
    "Verdict": "training.retention",
    "Writer": "writing.writer",
    "Written": "tools.saving",
    "average": "tools.averaging",
    "convert": "tools.converting",
    "copy": "tools.copying.checkpoints",
    "copy_run": "tools.copying.trees",
    "copy_tree": "tools.copying.trees",
    "delete_checkpoint": "training.deleting",
    "describe": "tools.describing",
    "diff": "tools.comparing",
    "edit": "tools.editing",
    "find_checkpoints": "training.finding",
    "flatten_tree": "objects.tree",
    "list_checkpoints": "training.folder",
    "load_dask": "writing.dask_arrays",
    "load_tree": "reading.trees",
    "open_any": "reading.loading",
    "preview": "tools.previewing",
    "prune": "training.pruning",
    "run_stats": "tools.run_statistics",
    "save": "writing.saving",
    "save_async": "writing.background",
    "stats": "tools.statistics",
    "verify": "training.verifying",
    "verify_each": "training.verifying",
}


def __getattr__(name: str) -> Any:
    """Imports what a reader does not need on first use, which keeps start-up short."""
    if name not in _MODULE_BY_LAZY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULE_BY_LAZY_NAME[name]}")
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
