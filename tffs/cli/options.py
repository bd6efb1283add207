"""Options and argument types that several commands share."""

from typing import Any

import click

from tffs import errors, registry

_VARIABLES = "tffs.variables"

PATH = click.Path(readable=False)
"""A local path or a URL. It checks nothing, and lets the shell complete file names."""


def _parse_size(_context: click.Context, _parameter: Any, text: str | None) -> int | None:
    if text is None:
        return None
    size = registry.parse_option("size", text)
    if type(size) is not int or size < 1:
        raise click.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB")
    return size


def _configure(context: click.Context, _parameter: Any, settings: tuple[str, ...]) -> None:
    for setting in settings:
        key, has_value, text = setting.partition("=")
        scheme, _, name = key.rpartition(".")
        if not (scheme and name and has_value):  # The message omits the setting: it may be secret.
            raise click.BadParameter("write it as in s3.endpoint_url=http://localhost:9000")
        name = name.replace("-", "_")
        try:
            registry.configure(scheme, **{name: registry.parse_option(name, text)})
        except errors.TffsError as error:
            raise click.BadParameter(str(error)) from None
        context.meta.setdefault(_VARIABLES, {})[registry.option_variable(scheme, name)] = text


def settings_as_variables(context: click.Context) -> dict[str, str]:
    """Returns the environment variables that pass each `--set` on to another process."""
    return dict(context.meta.get(_VARIABLES, {}))


def examples(*lines: str) -> str:
    """An epilog that click does not wrap."""
    return "\b\nExamples:\n" + "\n".join(f"  tffs {line}" for line in lines)


storage_settings = click.Option(
    ["--set"],
    multiple=True,
    metavar="SCHEME.OPTION=VALUE",
    callback=_configure,
    expose_value=False,
    help="Set a storage option, such as s3.anon=true. Repeatable.",
)
select = click.option(
    "-s", "--select", multiple=True, metavar="REGEX", help="Only tensors that match. Repeatable."
)
exclude = click.option(
    "-x", "--exclude", multiple=True, metavar="REGEX", help="Not tensors that match. Repeatable."
)
keys = click.option("--keys", is_flag=True, help="Show stored keys, not readable names.")
force = click.option(
    "-f", "--force", "overwrite", is_flag=True, help="Replace the destination if it exists."
)
dry_run = click.option("-n", "--dry-run", is_flag=True, help="Only say what would happen.")
max_shard_size = click.option(
    "--max-shard-size",
    metavar="SIZE",
    callback=_parse_size,
    help="Split the result into files of this size, such as 2GB.",
)
