"""The API reference is whole and up to date."""

import re

import pytest

from docs import build_reference

# What the manual's examples call the objects of these classes.
VARIABLES = {
    "manager": "CheckpointManager",
    "reader": "CheckpointReader",
    "restored": "Restored",
    "save": "ShardedSave",
}


@pytest.fixture(scope="module")
def package():
    return build_reference.load()


def test_every_public_name_method_and_property_has_a_docstring(package):
    assert build_reference.undocumented(package) == []


def test_the_page_is_what_the_docstrings_give(package):
    is_current = build_reference.PAGE.read_text() == build_reference.render(package)
    assert is_current, "run `make reference`"


def test_it_has_every_name_that_the_manual_shows(package):
    sections = build_reference.public_names(package)
    known = {path.rpartition(".")[2]: set(names) for path, names in sections.items()}
    known["tffs"] |= known.keys()
    classes = sections["tffs.checkpoint"]
    for variable, name in VARIABLES.items():
        known[variable] = {member.name for member in build_reference.members_of(classes[name])}
    for library in ("fsspec", "tensorflow", "torch"):  # Alone, these name the other library.
        known[f"tffs.{library}"] = known.pop(library)

    docs = build_reference.PAGE.parent
    pages = set(docs.glob("*.md")) - {build_reference.PAGE, docs / "architecture.md"}
    text = "".join(page.read_text() for page in [docs.parent / "README.md", *pages])
    text = re.sub(r"\]\(.*?\)", "", text)  # The targets of links.
    shown = {
        (owner, name)
        for owner in known
        for name in re.findall(rf"(?:(?<![\w./\"-])|(?<=tffs\.)){re.escape(owner)}\.(\w+)", text)
    }
    missing = {f"{owner}.{name}" for owner, name in shown if name not in known[owner]}
    # A metadata key, an entry-point group and a logger.
    assert missing == {"tffs.crc32c", "tffs.plugins", "tffs.tensorflow.slots"}
