"""The conformance suite, for plugin authors to subclass. It needs pytest."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{module}" for module in ("capabilities", "contents", "paths"))
)

from tffs.testing.capabilities import CapabilityTests  # noqa: E402
from tffs.testing.contents import ContentTests  # noqa: E402
from tffs.testing.paths import PathTests  # noqa: E402

__all__ = ["FilesystemConformance"]


class FilesystemConformance(ContentTests, PathTests, CapabilityTests):
    """What tffs expects of a filesystem. Subclass it as `TestSomething`, with a `root` fixture.

    `root` is the URL of an empty directory, new for each test. A test is skipped only if the
    plugin lacks a slot or a capability that it needs; whatever a plugin declares is held to its
    contract. Override `seed` and `stored` to reach the storage without the plugin, so that a
    fault in reading cannot hide one in writing. A read-only plugin must override `seed`.
    """
