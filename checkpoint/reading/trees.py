"""Reading a checkpoint as nested values: as it was saved, or as a template says."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from tffs import errors, uri
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.objects import outlines
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY
from tffs.checkpoint.objects.nesting import nest
from tffs.checkpoint.objects.python_types import ARRAY_TYPES
from tffs.checkpoint.objects.templates import Match
from tffs.checkpoint.reading.assembly import BoxPlan
from tffs.checkpoint.reading.loading import with_reader
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors import frameworks
from tffs.checkpoint.tensors.frameworks.adapter import Saved
from tffs.checkpoint.tensors.targets import Part, Target
from tffs.runtime.garbage import uncollected

_Targets = list[tuple[str, Target]]
_Nest = Callable[[dict[str, Any]], Any]

_STAGING_BUDGET = 96 << 20
"""Bytes that wait in host memory, at a time, to be copied to a device or into a variable."""


def load_tree(
    path: uri.PathLike,
    *,
    into: Any = None,
    like: Any = None,
    partial: bool = False,
    framework: str | None = None,
    mmap: bool = False,
    verify: bool = True,
    progress: Progress | None = None,
) -> Any:
    """Reads all the tensors, nested as they were saved. Without an object graph, they stay flat.

    `into` is filled in place and returned. `like` gives new values with its classes, dtypes,
    devices and shardings. Either must match the checkpoint, or with `partial` a part of it.
    """
    request = TreeRequest(into, like, partial, framework, mmap, progress)
    with request.explaining_failure():
        return with_reader(path, request.read, verify)


@dataclass
class TreeRequest:
    """A restore's arguments. `read` may run again, as when a damaged checkpoint is passed over.

    Every read that succeeds overwrites all of `into`, so nothing of an earlier one remains.
    """

    into: Any = None
    like: Any = None
    partial: bool = False
    framework: str | None = None
    mmap: bool = False
    progress: Progress | None = None
    elsewhere: Set[str] = frozenset()
    """Top-level names that other ranks restore, and that this one's template may therefore lack."""
    has_written: bool = field(default=False, init=False)
    """Whether a read has begun to overwrite `into`."""

    def __post_init__(self) -> None:
        self._convert = frameworks.converter(self.framework)
        self._template = self.like if self.into is None else self.into
        if self.into is not None and self.like is not None:
            raise errors.InvalidArgumentError("give `into` or `like`, not both")
        if self.partial and self._template is None:
            raise errors.InvalidArgumentError("`partial` needs `into` or `like` to name the part")

    @property
    def top_names(self) -> set[str]:
        return set(map(str, self._template)) if isinstance(self._template, Mapping) else set()

    def read(self, reader: CheckpointReader) -> Any:
        with errors.at(reader.prefix):
            return self._read_all(reader) if self._template is None else self._read_template(reader)

    @contextlib.contextmanager
    def explaining_failure(self) -> Iterator[None]:
        """Makes any failure say so if it leaves `into` neither as it was nor restored."""
        try:
            yield
        except BaseException as error:
            warning = "`into` is now partly overwritten: restore it again, or make it anew"
            if self.has_written and isinstance(error, errors.TffsError):
                error.cause += f"; {warning}"
            elif self.has_written:
                error.add_note(warning)
            raise

    def _read_all(self, reader: CheckpointReader) -> Any:
        nested = nester(reader)
        with reader.reporting(self.progress, reader.size_of):
            return self._as_saved(reader, nested, reader.get_tensors(mmap=self.mmap))

    @uncollected()
    def _as_saved(self, reader: CheckpointReader, nested: _Nest, tensors: dict[str, Any]) -> Any:
        if self._convert:
            nested(placeholders := placeholders_of(reader))  # Gives each its Python type.
            for key, saved in placeholders.items():
                if saved.python_type in ARRAY_TYPES and saved.dtype and saved.dtype.size:
                    tensors[key] = self._convert(tensors[key])
        return nested(tensors)

    def _read_template(self, reader: CheckpointReader) -> Any:
        match = Match(self.partial, self._convert, reader.places)
        build = self._start(match, reader)
        filling = Filling(reader, match.targets, sorted(match.whole))
        with reader.reporting(self.progress, lambda: _size_of(reader, match)):
            self.has_written |= any(target.memory is not None for _, target in match.targets)
            match.arrays |= filling.run(self.mmap)
            if self.into is None:
                with uncollected():
                    return build()
            self.has_written = True
            return build()  # A `load_state_dict` may take long, as when a loader skips batches.

    @uncollected()
    def _start(self, match: Match, reader: CheckpointReader) -> Callable[[], Any]:
        nested, in_place = nester(reader), self.into is not None
        try:
            saved = outlines.outline(nested(placeholders_of(reader)))
            for name in self.elsewhere - self.top_names:
                saved.members.pop(name, None)
            return match.start(self._template, saved, in_place, reader.are_known_to_differ)
        except RecursionError:
            cause = "it or the template is nested too deeply; does the template contain itself?"
            raise errors.InvalidArgumentError(cause) from None


def _size_of(reader: CheckpointReader, match: Match) -> int:
    return reader.size_of(match.whole) + sum(
        reader.info(key).dtype.size * sum(part.box.volume for part in target.parts)
        for key, target in match.targets
    )


class Filling:
    """The reads that fill targets. Making one checks the files that they need, and changes nothing.

    It looks at no other file, since a rank needs few among many.
    """

    def __init__(self, reader: CheckpointReader, targets: _Targets, whole: list[str]) -> None:
        self._reader, self._whole = reader, whole
        wanted = [
            (key, None if part.box.shape == target.shape else part.box)
            for key, target in targets
            for part in target.parts
        ]
        plans = iter(reader.plan_boxes([*wanted, *((key, None) for key in whole)]))
        self._batches: list[list[tuple[BoxPlan, Part]]] = [[]]
        staged = 0
        for _, target in targets:
            for part in target.parts:
                size = part.box.volume * target.dtype.size if part.deliver else 0
                if size and staged and staged + size > _STAGING_BUDGET:
                    self._batches.append([])
                    staged = 0
                self._batches[-1 if size else 0].append((next(plans), part))
                staged += size

    def run(self, mmap: bool) -> dict[str, Any]:
        """Fills the targets, in one batch unless much is staged. Returns the tensors `whole`."""
        arrays: dict[str, Any] = {}
        for number, batch in enumerate(self._batches):
            reads = [(plan, part.buffer()) for plan, part in batch]
            arrays |= self._reader.read_boxes(reads, () if number else self._whole, mmap=mmap)
            for _, part in reversed(batch):
                values = reads.pop()[1]
                if part.deliver:
                    part.deliver(values)
        return arrays


def placeholders_of(reader: CheckpointReader) -> dict[str, Any]:
    return {i.name: Saved("", key=i.name, dtype=i.dtype, shape=i.shape) for i in reader.infos()}


def nester(reader: CheckpointReader) -> _Nest:
    """Returns a function that nests the checkpoint's arrays, or placeholders, given by key."""
    graph = reader.object_graph()
    if graph is None or not graph.nodes:
        return reader.nest
    return lambda tensors: nest(graph, {k: v for k, v in tensors.items() if k != OBJECT_GRAPH_KEY})
