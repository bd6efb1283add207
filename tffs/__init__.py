"""Model checkpoints and files on any storage, without the framework that made them."""

import importlib
from typing import TYPE_CHECKING, Any

from tffs import errors
from tffs.registry import configure, register_filesystem, unregister_filesystem

if TYPE_CHECKING:
    from tffs.native import load_plugin
    from tffs.streams import open

__all__ = [
    "configure",
    "errors",
    "load_plugin",
    "open",
    "register_filesystem",
    "unregister_filesystem",
]
__version__ = "0.2.0"

_LAZY_FUNCTIONS = {"load_plugin": "tffs.native", "open": "tffs.streams"}


def __getattr__(name: str) -> Any:
    """Imports the heavier parts on first use, which keeps start-up short."""
    if name in ("checkpoint", "fsspec", "gfile"):
        return importlib.import_module(f"tffs.{name}")
    if name not in _LAZY_FUNCTIONS:
        raise AttributeError(f"module 'tffs' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY_FUNCTIONS[name]), name)
    return globals()[name]
