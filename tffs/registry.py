"""Which plugin serves which scheme.

Installed plugins, ours included, are found through the `tffs.plugins` entry-point group, and each
is imported and initialised on its scheme's first use.
"""

import os
import threading
from typing import Any

from tffs import errors, uri
from tffs.filesystem import Filesystem
from tffs.ops import Plugin

_LOCAL_SCHEME = "file"

_lock = threading.RLock()
_plugins: dict[str, Plugin] = {}
_options: dict[str, dict[str, Any]] = {}
_filesystems: dict[str, Filesystem] = {}


def filesystem_for(url: str) -> Filesystem:
    """The filesystem that serves a URL or a local path."""
    scheme = uri.parse(url)[0] or _LOCAL_SCHEME
    return _filesystems.get(scheme) or _initialise(scheme, url)


def register_filesystem(scheme: str, plugin: Plugin, *, replace: bool = False) -> None:
    """Makes `scheme://` URLs use a plugin."""
    with _lock:
        if not replace and scheme in _plugins:
            raise errors.AlreadyExistsError(f"{scheme}:// is taken; pass replace=True to take it")
        _plugins[scheme] = plugin
        _filesystems.pop(scheme, None)


def configure(scheme: str, **options: Any) -> None:
    """Sets a scheme's options; `None` restores one's default. Open files keep their settings."""
    scheme = scheme or _LOCAL_SCHEME
    with _lock:
        merged = _options.get(scheme, {}) | options
        _options[scheme] = {name: value for name, value in merged.items() if value is not None}
        _filesystems.pop(scheme, None)


def _initialise(scheme: str, url: str) -> Filesystem:
    with _lock:
        if scheme not in _plugins:
            from importlib.metadata import entry_points

            found = entry_points(group="tffs.plugins", name=scheme)
            if not found:
                raise errors.UnimplementedError(f"no plugin serves {scheme}://", url)
            _plugins[scheme] = found[scheme].load()
        if scheme not in _filesystems:
            _filesystems[scheme] = Filesystem(scheme, _plugins[scheme], _options.get(scheme, {}))
        return _filesystems[scheme]


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)
