"""Writes docs/reference.md from the docstrings. It reads the source, and imports none of it."""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "reference.md"

# A module's public names are its `__all__`, or else its classes.
MODULES = [
    "tffs.checkpoint",
    "tffs",
    "tffs.gfile",
    "tffs.errors",
    "tffs.torch",
    "tffs.tensorflow",
    "tffs.fsspec",
    "tffs.ops",
    "tffs.registry",
    "tffs.native",
    "tffs.testing",
]
# What no module exports, and yet a user meets in the results of public functions.
RESULTS = {
    "Filesystem.cache_statistics": "tffs.vfs.filesystem.Filesystem.cache_statistics",
    "Found": "tffs.checkpoint.training.finding.Found",
    "LoadError": "tffs.registry.table.LoadError",
    "RankWriter": "tffs.checkpoint.writing.ranks.RankWriter",
    "Reason": "tffs.checkpoint.training.retention.Reason",
    "Rule": "tffs.checkpoint.training.retention.Rule",
    "TensorSlicer": "tffs.checkpoint.reading.reader.TensorSlicer",
    "cache.Statistics": "tffs.vfs.cache.Statistics",
}
# Members that serve tffs's other modules. They have no underscore, and may change all the same.
INTERNAL = {
    "CheckpointReader": (
        "are_known_to_differ count_reads names nest places plan_boxes read_boxes reporting store "
        "sweep"
    ),
    "FilesystemConformance": "payload",
    "ObjectGraph": "attributes edges paths_avoiding",
    "RankWriter": "reuse",
    "Receipt": "boxes entries save_id shard_ids sliced whole",
    "Restored": "copy origin",
    "Retention": "judge ranked reason",
    "SavedCheckpoint": "source stamp",
    "ShardedSave": "adopt",
}
# The methods of these classes are another library's interface, and are documented there.
ADAPTERS = {"StorageReader", "StorageWriter", "TffsFileSystem"}

INTRODUCTION = """\
<!-- `make reference` writes this page from the docstrings. Edit those instead. -->
# API reference

Every public name. The [other pages](../README.md#manual) give examples and rules.
A path is a `str`, a `PathLike` or a URL, and `progress` is called with the bytes done and in all.
"""


def public_names(package: griffe.Module) -> dict[str, dict[str, griffe.Object]]:
    """Returns each section's objects by name. One that two modules export is in the first."""
    sections, seen = {}, set()
    for path in MODULES:
        module = package.modules_collection[path]
        own = (member for member in module.members.values() if not member.is_alias)
        sections[path] = {}
        for name in module.exports or [member.name for member in own if member.is_class]:
            found = resolve(module[name])
            if not found.is_module and (found.path, name) not in seen:
                seen.add((found.path, name))
                sections[path][name] = found
    sections["Other results"] = {name: find(package, path) for name, path in RESULTS.items()}
    return sections


def find(package: griffe.Module, path: str) -> griffe.Object:
    owner, _, name = path.rpartition(".")
    return resolve(package.modules_collection[owner].all_members[name])


def resolve(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if member.is_alias else member


def members_of(owner: griffe.Object) -> list[griffe.Object]:
    """Returns a class's public members, with those that it inherits from an unlisted class."""
    if not owner.is_class or owner.name in ADAPTERS:
        return []
    return [
        member
        for member in map(resolve, owner.all_members.values())
        if not member.name.startswith(("_", "test_"))
        and member.name not in INTERNAL.get(owner.name, "").split()
        and (member.parent is owner or member.module.path not in MODULES)
        and (not is_field(member) or member.annotation or member.docstring or member.name.isupper())
    ]


def is_field(member: griffe.Object) -> bool:
    return member.is_attribute and member.parent.is_class and "property" not in member.labels


def undocumented(package: griffe.Module) -> list[str]:
    """Returns the public names, methods and properties that have no docstring."""
    names = [found for section in public_names(package).values() for found in section.values()]
    members = [member for found in names for member in members_of(found) if not is_field(member)]
    return sorted({found.path for found in names + members if not found.has_docstring})


def parameters_of(function: griffe.Function | griffe.Class) -> Iterator[str]:
    kinds, is_after_star = griffe.ParameterKind, False
    for parameter in function.parameters:
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        if parameter.kind is kinds.keyword_only and not is_after_star:
            yield "*"
        is_after_star |= parameter.kind in (kinds.keyword_only, kinds.var_positional)
        default = f"={parameter.default}" if parameter.default and not stars else ""
        yield f"{stars}{parameter.name}{default}"


def type_name(annotation: object) -> str:
    """Drops the names of modules, which are those of the source's own imports."""
    return re.sub(r"\b[a-z_]+\.(?=[A-Z])", "", str(annotation))


def signature(name: str, found: griffe.Object) -> str:
    if found.is_attribute:
        has_default = "dataclass" in found.parent.labels and str(found.value) != "None"
        default = f" = {found.value}" if has_default and "field(" not in str(found.value) else ""
        return f"{name}: {type_name(found.annotation)}{default}" if found.annotation else name
    if found.is_class and ("__init__" not in found.members or "dataclass" in found.labels):
        return name  # Its fields are listed, or its base's constructor is.
    call = f"{name}({', '.join(parameters_of(found))})"
    return call if found.is_class else f"{call} -> {type_name(found.returns)}"


def docstring(found: griffe.Object) -> str:
    return found.docstring.value if found.docstring else ""


def render_member(member: griffe.Object) -> str:
    lines = [f"- `{signature(member.name, member)}`", *docstring(member).splitlines()]
    if len(lines) > 1:
        lines[0] += "<br>"
    return re.sub(r"(?m) +$", "", "\n  ".join(lines))


def render_name(name: str, found: griffe.Object) -> Iterator[str]:
    yield f"### {name}"
    if (text := signature(name, found)) != name:
        yield f"`{text}`"
    if found.is_class and found.bases and found.module.path in MODULES:
        yield "Derives from " + " and ".join(f"`{base}`" for base in found.bases) + "."
    yield docstring(found)
    yield "\n".join(map(render_member, members_of(found)))


def anchor(heading: str) -> str:
    """Returns a heading's anchor, as GitHub spells it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def render(package: griffe.Module) -> str:
    sections = public_names(package)
    parts = [INTRODUCTION.strip(), ",\n".join(f"[{title}](#{anchor(title)})" for title in sections)]
    for title, names in sections.items():
        parts.append(f"## {title}")
        if title in MODULES:
            parts.append(docstring(package.modules_collection[title]))
        for name in sorted(names, key=str.lower):
            parts += render_name(name, names[name])
    return "\n\n".join(filter(None, parts)) + "\n"


def load() -> griffe.Module:
    griffe.stdlib_decorators["tffs.runtime.caching.cached_property"] = {"property", "cached"}
    return griffe.load("tffs", search_paths=[ROOT], allow_inspection=False)


if __name__ == "__main__":
    PAGE.write_text(render(load()))
