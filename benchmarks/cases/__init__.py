"""What is compared with what. Importing this package registers every case."""

from benchmarks.cases import (
    bounds,
    cache,
    disk,
    foreign,
    other,
    ranks,
    remote,
    reuse,
    tools,
    training,
)

__all__ = [
    "bounds",
    "cache",
    "disk",
    "foreign",
    "other",
    "ranks",
    "remote",
    "reuse",
    "tools",
    "training",
]
