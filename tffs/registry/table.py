"""The table from scheme to plugin, options and initialised filesystem.

An installed plugin is imported, checked and initialised on its scheme's first use. A plugin that
fails affects only its own scheme, and its failure is repeated whenever that scheme is used.
"""

import os
import threading
import warnings
import weakref
from typing import Any, NamedTuple

from tffs import errors
from tffs.ops import Plugin
from tffs.registry import discovery, settings, urls, validation
from tffs.registry.discovery import Offer
from tffs.vfs.disk_cache import CacheFolder
from tffs.vfs.filesystem import Filesystem

# Other names for a scheme. Each shares its filesystem and options, unless a plugin claims the name.
_ALIASES = {
    **dict.fromkeys(("s3a", "s3n"), "s3"),
    **dict.fromkeys(("abfs", "abfss", "wasb", "wasbs"), "az"),
    "gcs": "gs",
    "ssh": "sftp",
}


class LoadError(NamedTuple):
    """Why a plugin is not in use. A library that did not open has no scheme."""

    scheme: str | None
    origin: str
    error: errors.TffsError


class Registration(NamedTuple):
    """The plugin that serves a scheme, and where it came from."""

    scheme: str
    origin: str
    plugin: Plugin


_offers: dict[str, Offer] = {"file": discovery.local_offer()}
_registrations: dict[str, Registration] = {}
_options: dict[str, dict[str, Any]] = {}
_filesystems: dict[str, Filesystem] = {}
_load_errors: dict[tuple[str | None, str], errors.TffsError] = {}
_mounts: "weakref.WeakValueDictionary[str, Filesystem]" = weakref.WeakValueDictionary()
_discovered = False

# One lock a scheme, so that a slow `init` holds up no other; the key `None` guards discovery.
_locks: dict[str | None, "threading.RLock"] = {}
os.register_at_fork(after_in_child=_locks.clear)


def filesystem_for(url: str) -> Filesystem:
    """The filesystem that serves a URL or a local path."""
    if _mounts and (mounted := mounted_at(url)):
        return mounted
    scheme = _without_alias(urls.scheme_of(url, _usable_schemes))
    return _filesystems.get(scheme) or _initialise(scheme, url)


def new_filesystem(scheme: str, options: dict[str, Any]) -> Filesystem:
    """Returns a separate filesystem for a scheme, whose options override the scheme's own."""
    scheme, _, plugin = registration(scheme)
    settings.check(scheme, plugin, options, "")
    return Filesystem(scheme, plugin, _options_for(scheme, plugin) | options)


def mount(file_url: str, fs: Filesystem) -> None:
    """Makes `fs` serve the paths beneath a file, such as an archive, until `fs` is dropped."""
    _mounts[file_url] = fs


def mounted_at(url: str) -> Filesystem | None:
    """Returns the filesystem that `mount` put above a URL, if any."""
    end = len(url)
    while (end := url.rfind("/", 0, end)) > 0:
        if fs := _mounts.get(url[:end]):
            return fs
    return None


def register_filesystem(
    scheme: str, plugin: object, *, replace: bool = False, origin: str | None = None
) -> None:
    """Makes `scheme://` URLs use a `tffs.ops.Plugin` or an fsspec filesystem.

    A scheme that is registered, or that an installed plugin claims, is taken unless `replace` is
    set. Files that are open keep the old plugin. `origin` says where the plugin came from.
    """
    scheme, origin = validation.scheme_name(scheme), origin or "register_filesystem"
    _discover()
    tables = discovery.as_plugin(plugin)
    try:
        validation.check(scheme, tables)
    except errors.TffsError as error:
        if scheme not in _offers:
            _record_load_error(error, origin, scheme)
        raise error.at(f"{scheme}://")
    with _lock(scheme):
        if scheme in _offers and not replace:
            raise _taken_error(scheme, "pass replace=True to replace it")
        if scheme in _offers or scheme in _registrations:
            _options.pop(scheme, None)  # They were another plugin's, and may hold credentials.
        _forget(scheme)
        _offers[scheme] = Offer(scheme, origin, lambda: tables)
        _registrations[scheme] = Registration(scheme, origin, tables)


def unregister_filesystem(scheme: str) -> None:
    """Frees a scheme and drops its options. Files that are open keep working."""
    scheme = validation.scheme_name(scheme)
    _discover()
    with _lock(scheme):
        _forget(scheme)
        _options.pop(scheme, None)


def configure(scheme: str, **options: Any) -> None:
    """Sets a scheme's options, for its aliases too. `None` removes a setting.

    They override the environment's. Open files keep their settings.
    """
    found = registration(validation.scheme_name(scheme))
    scheme = found.scheme
    given = {name: value for name, value in options.items() if value is not None}
    settings.check(scheme, found.plugin, given, "")
    with _lock(scheme):
        kept = {name: v for name, v in _options.get(scheme, {}).items() if name not in options}
        _options[scheme] = kept | given
        _filesystems.pop(scheme, None)


def cache_folders(directory: str | None = None) -> list[CacheFolder]:
    """Returns the disk cache in a directory, or else each that a setting or a variable names."""
    named = [options.get("cache_dir") for options in _options.values()]
    named += settings.cache_directories()
    folders = map(CacheFolder, filter(None, named if directory is None else [directory]))
    return list({folder.path: folder for folder in folders}.values())


def schemes() -> list[str]:
    """The registered and installed schemes, with their aliases. It imports no Python plugin."""
    _discover()
    return sorted({*_offers, *(alias for alias, scheme in _ALIASES.items() if scheme in _offers)})


def registration(scheme: str) -> Registration:
    """A scheme's plugin, imported and checked but perhaps not initialised."""
    scheme = _without_alias(scheme)
    if scheme in _registrations:
        return _registrations[scheme]
    if scheme != "file":
        _discover()
    offer = _offers.get(scheme) or _fsspec_offer(scheme)
    try:  # Outside the lock: an import may wait for a thread that is registering.
        plugin = discovery.as_plugin(offer.load())
        validation.check(scheme, plugin)
    except (Exception, SystemExit) as error:
        raise _error_for(_record_load_error(error, offer.origin, scheme))
    with _lock(scheme):
        _load_errors.pop((scheme, offer.origin), None)
        return _registrations.setdefault(scheme, Registration(scheme, offer.origin, plugin))


def _record_load_error(error: BaseException, origin: str, scheme: str | None = None) -> LoadError:
    """Keeps a failure, to show in `tffs plugins` and to raise whenever the scheme is used.

    One without a scheme is mentioned whenever a scheme has no plugin.
    """
    if isinstance(error, errors.TffsError) and not isinstance(error, errors.NotFoundError):
        kept = type(error)(error.cause)
    else:
        kept = errors.FailedPreconditionError(f"{type(error).__name__}: {error}")
    kept.__cause__ = error
    scheme = None if scheme is None else scheme.lower() or "file"
    _load_errors[scheme, origin] = kept
    return LoadError(scheme, origin, kept)


def load_errors() -> list[LoadError]:
    """The failures so far. An installed plugin's shows only once its scheme has been tried."""
    return [LoadError(*key, error) for key, error in _load_errors.copy().items()]


def _usable_schemes() -> list[str]:
    return schemes() + discovery.adapted_schemes()


def _without_alias(scheme: str) -> str:
    if scheme not in _ALIASES:
        return scheme
    _discover()
    return scheme if scheme in _offers or _failures_of(scheme) else _ALIASES[scheme]


def _lock(scheme: str | None) -> "threading.RLock":
    return _locks.setdefault(scheme, threading.RLock())


def _forget(scheme: str) -> None:
    for table in (_offers, _registrations, _filesystems):
        table.pop(scheme, None)
    for failure in _failures_of(scheme):
        _load_errors.pop((scheme, failure.origin), None)


def _failures_of(scheme: str | None) -> list[LoadError]:
    return [failure for failure in load_errors() if failure.scheme == scheme]


def _discover() -> None:
    global _discovered
    with _lock(None):
        if _discovered:
            return
        for offer in discovery.installed_offers(_record_load_error):
            try:
                scheme = validation.scheme_name(offer.scheme)
                if _offers.setdefault(scheme, offer).origin != offer.origin:
                    raise _taken_error(
                        scheme, "to replace it, register the plugin with replace=True"
                    )
            except errors.TffsError as error:
                _record_load_error(error, offer.origin, offer.scheme)
        _discovered = True


def _taken_error(scheme: str, advice: str) -> errors.TffsError:
    return errors.AlreadyExistsError(f"{scheme}:// is taken by {_offers[scheme].origin}; {advice}")


def _error_for(failure: LoadError) -> errors.TffsError:
    error = type(failure.error)(_explanation(failure))
    error.__cause__ = failure.error.__cause__
    return error


def _explanation(failure: LoadError) -> str:
    subject = f"the {failure.scheme}:// plugin from " if failure.scheme else ""
    return f"{subject}{failure.origin} did not load: {failure.error.cause}"


def _fsspec_offer(scheme: str) -> Offer:
    """Returns fsspec's filesystem for an unclaimed scheme, or raises why nothing serves it."""
    if failures := _failures_of(scheme):
        raise _error_for(failures[-1])
    advice = "install its tffs plugin or fsspec package, or name a C plugin in TFFS_PLUGINS"
    try:
        if offer := discovery.adapted_offer(scheme):
            return offer
    except Exception as error:  # Usually an ImportError that names the package to install.
        advice = errors.translate(error).cause
    problem = f"no plugin serves {scheme}:// (known schemes: {', '.join(schemes())})"
    broken_libraries = map(_explanation, _failures_of(None))
    raise errors.UnimplementedError("; ".join([problem, advice, *broken_libraries]))


def _options_for(scheme: str, plugin: Plugin) -> dict[str, Any]:
    aliases = [one for one in _ALIASES if _ALIASES[one] == scheme and one not in _offers]
    return settings.from_environment(scheme, aliases, plugin) | _options.get(scheme, {})


def _initialise(scheme: str, url: str) -> Filesystem:
    with errors.at(url):
        found = registration(scheme)
    for failure in _failures_of(scheme):
        warnings.warn(_explanation(failure), validation.PluginWarning, stacklevel=3)
    with _lock(scheme):
        plugin = _registrations.get(scheme, found).plugin
        filesystem = _filesystems.get(scheme)
        if filesystem is None:
            options = _options_for(scheme, plugin)
            try:
                filesystem = _filesystems[scheme] = Filesystem(scheme, plugin, options)
            except errors.NotFoundError as error:  # A missing key file is no missing URL.
                cause = f"the {scheme}:// plugin did not start: {error.cause}; check its options"
                raise errors.FailedPreconditionError(cause, url) from error
        return filesystem
